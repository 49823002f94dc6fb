// What the layer's files share. It includes no OpenCL header, since users need not have one.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))
#define MOST_DEVICES 256

typedef void *handle;
typedef unsigned long long word;

enum {  // as in the OpenCL specification, without CL_
    PLATFORM_NAME = 0x902,
    DEVICE_TYPE = 0x1000,
    DEVICE_MAX_COMPUTE_UNITS = 0x1002,
    DEVICE_NAME = 0x102B,
    DRIVER_VERSION = 0x102D,
    DEVICE_PLATFORM = 0x1031,
    CONTEXT_DEVICES = 0x1081,
    QUEUE_CONTEXT = 0x1090,
    QUEUE_DEVICE = 0x1091,
    QUEUE_PROPERTIES = 0x1093,
    MEM_TYPE = 0x1100,
    MEM_FLAGS = 0x1101,
    MEM_SIZE = 0x1102,
    MEM_HOST_PTR = 0x1103,
    MEM_CONTEXT = 0x1106,
    MEM_ASSOCIATED_MEMOBJECT = 0x1107,
    MEM_OFFSET = 0x1108,
    IMAGE_FORMAT = 0x1110,
    IMAGE_ELEMENT_SIZE = 0x1111,
    IMAGE_WIDTH = 0x1114,  // which the height, the depth and the array's size follow
    SAMPLER_NORMALIZED_COORDS = 0x1152,
    SAMPLER_ADDRESSING_MODE = 0x1153,
    SAMPLER_FILTER_MODE = 0x1154,
    PROGRAM_DEVICES = 0x1163,
    PROGRAM_SOURCE = 0x1164,
    PROGRAM_BINARY_SIZES = 0x1165,
    PROGRAM_BINARIES = 0x1166,
    PROGRAM_KERNEL_NAMES = 0x1168,
    PROGRAM_IL = 0x1169,
    PROGRAM_BUILD_OPTIONS = 0x1182,
    PROGRAM_BUILD_LOG = 0x1183,
    KERNEL_FUNCTION_NAME = 0x1190,
    KERNEL_NUM_ARGS = 0x1191,
    KERNEL_CONTEXT = 0x1193,
    EVENT_COMMAND_QUEUE = 0x11D0,
    EVENT_COMMAND_EXECUTION_STATUS = 0x11D3,
    PROFILING_COMMAND_QUEUED = 0x1280,
    PROFILING_COMMAND_END = 0x1283,
    LAYER_API_VERSION = 0x4240,
    LAYER_NAME = 0x4241,
    INVALID_VALUE = -30,
    COMPLETE = 0,
    QUEUED = 3,
    QUEUE_PROFILING_ENABLE = 2,
    QUEUE_ON_DEVICE = 4,
    MEM_READ_ONLY = 4,
    MEM_USE_HOST_PTR = 8,
    MEM_COPY_HOST_PTR = 32,
    MAP_READ = 1,
    MEM_HOST_WRITE_ONLY = 128,
    MEM_HOST_NO_ACCESS = 512,
};

enum slot {  // of the dispatch table, for the functions that the layer calls for itself
    GET_PLATFORM_INFO = 1,
    GET_DEVICE_IDS = 2,
    GET_DEVICE_INFO = 3,
    CREATE_CONTEXT_FROM_TYPE = 5,
    GET_CONTEXT_INFO = 8,
    GET_QUEUE_INFO = 12,
    CREATE_BUFFER = 14,
    RELEASE_MEM_OBJECT = 18,
    GET_MEM_OBJECT_INFO = 20,
    GET_IMAGE_INFO = 21,
    GET_SAMPLER_INFO = 25,
    CREATE_PROGRAM = 26,
    CREATE_PROGRAM_WITH_BINARY = 27,
    RELEASE_PROGRAM = 29,
    BUILD_PROGRAM = 30,
    GET_PROGRAM_INFO = 32,
    GET_PROGRAM_BUILD_INFO = 33,
    CREATE_KERNEL = 34,
    RELEASE_KERNEL = 37,
    SET_ARGUMENT = 38,
    GET_KERNEL_INFO = 39,
    GET_EVENT_INFO = 42,
    RETAIN_EVENT = 43,
    RELEASE_EVENT = 44,
    GET_EVENT_PROFILING_INFO = 45,
    FLUSH = 46,
    ENQUEUE_READ_BUFFER = 48,
    ENQUEUE_COPY_BUFFER = 50,
    ENQUEUE_READ_IMAGE = 51,
    ENQUEUE_COPY_IMAGE_TO_BUFFER = 54,
    ENQUEUE_KERNEL = 59,
    COMPILE_PROGRAM = 98,
    LINK_PROGRAM = 99,
    ENQUEUE_MARKER = 105,
    GET_EXTENSION = 107,
    ENQUEUE_SVM_MEMCPY = 129,
    SET_SVM_ARGUMENT = 134,
    CLONE_KERNEL = 137,
    CORE_SLOTS = 149,
    // Functions of extensions have no slots of their own. extensions.c gives them these.
    USM_HOST_ALLOC = CORE_SLOTS,
    USM_DEVICE_ALLOC,
    USM_SHARED_ALLOC,
    USM_FREE,
    USM_BLOCKING_FREE,
    USM_SET_ARGUMENT,
    USM_MEMCPY,
    USM_FILL,
    USM_MEMSET,
    CREATE_COMMAND_BUFFER,
    ENQUEUE_COMMAND_BUFFER,
    RETAIN_COMMAND_BUFFER,
    RELEASE_COMMAND_BUFFER,
    COMMAND_KERNEL,
    COMMAND_BARRIER,
    OTHER_COMMANDS,  // the rest are for any other function that changes a command buffer
    SLOTS = CORE_SLOTS + 48,
};

// layer.c

extern void *driver[SLOTS];  // what lies below this layer
extern void *table[SLOTS];   // what the program calls

// In the lab's own process the layer stands by, and records only during a capture. `log_number`
// counts those, and what was noted in one log must be noted again in the next.
extern volatile bool is_recording, profiles_queues;
extern volatile uint32_t log_number;
extern word snapshot_limit;         // it is 0 unless a capture with jobs is running
extern const char *wanted_kernels;  // a name on each line, or none for all

extern bool is_applying;  // then programs are noted, even if no commands are
extern word read_limit;   // for the data that the program reads back, if that is to be kept

// In the order in which their hooks are put on the driver's functions.
enum purpose { FOR_VARIANTS, FOR_TIMELINE, FOR_ARGUMENTS, FOR_JOBS, FOR_READS };
void add_hook(enum purpose purpose, int slot, void *function, void **next);

// Defines the stand-in for a slot. Its body passes the call on through next_<name>.
#define HOOK(slot, type, name, ...)                                   \
    static type name(__VA_ARGS__);                                    \
    static type (*next_##name)(__VA_ARGS__);                          \
    __attribute__((constructor)) static void register_##name(void)    \
    {                                                                 \
        add_hook(PURPOSE, slot, (void *)name, (void **)&next_##name); \
    }                                                                 \
    static type name(__VA_ARGS__)

// The last parameters of every enqueue, and those that give a rectangle.
#define EVENTS uint32_t waits, const handle *wait_list, handle *event
#define RECTANGLE                                                                       \
    const size_t *origin, const size_t *other_origin, const size_t *region, size_t row, \
        size_t slice, size_t other_row, size_t other_slice
#define THE_RECTANGLE origin, other_origin, region, row, slice, other_row, other_slice
#define RANGE uint32_t dimensions, const size_t *offset, const size_t *global, const size_t *local
#define THE_RANGE dimensions, offset, global, local

static inline int32_t ask(enum slot slot, handle object, uint32_t key, size_t room, void *answer,
                          size_t *size)
{
    typedef int32_t query(handle, uint32_t, size_t, void *, size_t *);
    return ((query *)driver[slot])(object, key, room, answer, size);
}

// The answer to a query of that type, or 0 if it fails.
#define ASK(type, slot, object, key)                            \
    ({                                                          \
        type answer_ = 0;                                       \
        ask(slot, object, key, sizeof answer_, &answer_, NULL); \
        answer_;                                                \
    })

static inline void tell(enum slot slot, handle object)
{
    ((int32_t (*)(handle))driver[slot])(object);
}

static inline handle first_device(handle context)
{
    handle devices[MOST_DEVICES] = {0};
    ask(GET_CONTEXT_INFO, context, CONTEXT_DEVICES, sizeof devices, devices, NULL);
    return devices[0];
}

// log.c

// What contents.py needs in order to recognise an array again.
struct host_data {
    word address, sample, digest;  // the digest is 0 if it was not taken
};

// A command, or a call that the host times. spans.py has the same layout.
struct record {
    char kind[8];  // of span. It is written last, so a record that a crash tore has none
    word name, place;
    uint32_t thread, queue;  // the queue is 0 for the host's own work
    word before, after, stamps[4], bytes;
    handle event;
    union {
        struct {
            word sizes[2][3], build;  // global, then local
        };  // of a kernel
        struct {
            struct host_data host;
            handle device;
        };  // of a transfer; the device if no queue
        handle awaited[7];  // in a record of the kind "after", which follows its command's
    };
};

// What the layer remembers under a key, which is a handle or a hash. A log has its own memos of
// the topics before QUEUE.
enum topic {
    TEXT,
    DEVICE_SEEN,
    CONTENT,
    SNAPSHOT,
    LAUNCHED,
    QUEUE,
    PROGRAM,
    KERNEL,
    MEMORY,
    COMMAND_BUFFER,
    EXTENSION
};
struct memo {
    enum topic topic;
    word key, value;
    void *more;
    struct memo *next;
};

extern pthread_mutex_t lock;  // for the memos and the files. No driver is called under it

// Takes the lock until the end of the block.
#define LOCKED __attribute__((cleanup(unlock), unused)) int locked_ = pthread_mutex_lock(&lock)
static inline void unlock(int *unused) { pthread_mutex_unlock(&lock); }

void open_log(void);
const char *path_of_notes(void);   // or null
void new_log(const char *folder);  // this needs the lock
word now(void);
uint32_t this_thread(void);
word hash_of(const void *data, size_t size);
struct memo *find(enum topic topic, word key);  // these three need the lock
struct memo *find_or_add(enum topic topic, word key);
void *details(enum topic topic, word key, size_t size);
word written(word offset, const void *data, size_t size);  // and so does this
word stored(const void *data, size_t size);
word stored_text(const char *text);
void *answer(enum slot slot, handle object, uint32_t key, size_t *size);
word stored_answer(enum slot slot, handle object, uint32_t key);
struct record *add_record(const struct record *record);
void add_phase(const char *kind, const char *name, word start, word bytes);

// A note is one line of JSON, which is written whole or not at all.
struct note {
    FILE *file;
    char *text;
    size_t size;
};
void begin_note(struct note *note, const char *what);
void end_note(struct note *note);
#define NOTE(what, ...)                \
    do {                               \
        struct note n_;                \
        begin_note(&n_, what);         \
        fprintf(n_.file, __VA_ARGS__); \
        end_note(&n_);                 \
    } while (0)

// events.c

extern bool has_unprofiled_queue;
void forget_queue(handle queue);
uint32_t number_of(handle queue);
void add_command(handle queue, struct record record, bool is_programs);
void add_waits(struct record command, uint32_t waits, const handle *wait_list);
void harvest(void);
void harvest_at_exit(void);
void forget_events(void);

// commands.c

struct host_data described(const void *host, size_t size, bool is_upload);

// objects.c

// Of SVM or USM. `start` is null if there is none.
struct allocation {
    const char *start, *end;
    bool is_usm, is_on_host;
    word serial;
};
struct allocation allocation_at(const void *pointer);
bool may_be_allocated(const void *pointer);
void note_device(handle device);
word new_serial(void);

// programs.c

enum sort { UNSET, VALUE, LOCAL, BUFFER, IMAGE, SAMPLER, PIPE, POINTER };
struct argument {
    enum sort sort;
    size_t size;  // of a value or of local memory
    void *value;  // a handle, a pointer, or a value's bytes on the heap
    word serial;  // that the handle had when it was set
    bool is_usm;
    struct memory *memory;  // of that handle, and of any later one at its address
};

struct program {
    handle handle;
    word serial, build;   // of the program, and of its latest build
    uint32_t log_number;  // in which that build was noted
    bool has_source, is_specialized;
    struct {  // the binaries or the SPIR-V that it was made from, as JSON
        uint32_t log_number;
        char *list;
    } given;
    int references;          // that the program holds to it and to its kernels, under variants
    struct choice *choices;  // of variants for its kernels
};

struct kernel {
    struct program *program;
    uint32_t log_number, count;
    word name, build;  // in that log
    struct argument *arguments;
    struct choice *choice;
    bool is_untuned, has_hidden_arguments;
};
struct kernel described_kernel(handle kernel);
char *listed_binaries(handle program, void **binaries);

// variants.c

bool start_applying(const char *folder);

// headers.c

void print_headers(FILE *file, const char *source, const char *options);

// arguments.c

// Of a buffer, a sub-buffer, an image, a sampler or an allocation.
struct memory {
    enum sort sort;
    int references;  // the program's own
    word serial;
    struct extent {  // addresses in some memory's own space, or in the host's if that is null
        handle space;
        word start, end;
    } extent;
    struct history {  // in one log
        uint32_t log_number;
        word uploads, uploads_saved;  // how often the host has written it
        word steps, steps_hashed,
            hash;          // how many steps have, and what the last that was read left
        word last_result;  // where that is kept, once no more snapshots can be
    } history;
};
struct memory *memory_of(handle object);  // this needs the lock
struct argument argument_in(const struct kernel *kernel, uint32_t index);
struct argument argument_of(handle kernel, uint32_t index);

// snapshots.c

// Some bytes of a memory, which start at `origin` in its whole.
struct view {
    enum sort sort;
    handle object, whole;
    word serial;
    size_t whole_size, origin, start, size, offset;  // the offset is that of a kernel's pointer
    bool is_read_only, is_usm;
    word hash, snapshot;  // once it has been taken
};
enum need { FOR_A_COPY, FOR_A_LAUNCH, FOR_A_FIRST_LAUNCH };
struct order {  // what reading must wait for
    handle queue;
    uint32_t waits;
    const handle *wait_list;
};
struct view view_of(enum sort sort, const void *object);
struct view part_of(struct view view, size_t start, size_t size);
void print_region(FILE *file, const struct view *view);
void print_before(FILE *file, struct view *view, struct order order, enum need need,
                  const char *lack);
void print_after(FILE *file, const struct view *view, struct order order, enum need need);
void *contents_of(const struct view *view, struct order order);
void mark_written(const struct view *view, bool by_host);

// steps.c

const char *why_not_wait(struct order order);

// python.c

word place(void);
void step_aside(void);
void step_back(void);
void ask_for_places(void *function);
