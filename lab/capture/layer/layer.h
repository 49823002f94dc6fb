// What the layer's files share. It includes no OpenCL header, since users need not have one.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
    QUEUE_PROPERTIES = 0x1093,
    MEM_FLAGS = 0x1101,
    MEM_SIZE = 0x1102,
    MEM_CONTEXT = 0x1106,
    MEM_ASSOCIATED_MEMOBJECT = 0x1107,
    MEM_OFFSET = 0x1108,
    IMAGE_ELEMENT_SIZE = 0x1111,
    PROGRAM_SOURCE = 0x1164,
    PROGRAM_KERNEL_NAMES = 0x1168,
    KERNEL_FUNCTION_NAME = 0x1190,
    KERNEL_NUM_ARGS = 0x1191,
    KERNEL_PROGRAM = 0x1194,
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
    MEM_COPY_HOST_PTR = 32,
    MAP_READ = 1,
    MEM_HOST_WRITE_ONLY = 128,
    MEM_HOST_NO_ACCESS = 512,
};

enum slot {  // of the dispatch table, for the functions that the layer calls for itself
    GET_PLATFORM_INFO = 1,
    GET_DEVICE_IDS = 2,
    GET_DEVICE_INFO = 3,
    GET_CONTEXT_INFO = 8,
    CREATE_BUFFER = 14,
    RELEASE_MEM_OBJECT = 18,
    GET_MEM_OBJECT_INFO = 20,
    GET_IMAGE_INFO = 21,
    GET_PROGRAM_INFO = 32,
    GET_KERNEL_INFO = 39,
    GET_EVENT_INFO = 42,
    RETAIN_EVENT = 43,
    RELEASE_EVENT = 44,
    GET_EVENT_PROFILING_INFO = 45,
    FLUSH = 46,
    ENQUEUE_READ_BUFFER = 48,
    ENQUEUE_COPY_BUFFER = 50,
    SLOTS = 149,
};

// layer.c

extern void *driver[SLOTS];  // what lies below this layer

enum purpose { FOR_TIMELINE, FOR_JOBS };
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

// log.c

// What contents.py needs in order to recognise an array again.
struct host_data {
    word address, sample, has_sum, sum;
};

// A command, or a call that the host times. reading.py has the same layout.
struct record {
    char kind[8];  // of span. It is written last, so a record that a crash tore has none
    word name;
    uint32_t thread, queue;  // the queue is 0 for the host's own work
    word before, after, stamps[4], bytes;
    union {
        word sizes[2][3];  // of a kernel: global, then local
        struct {
            struct host_data host;
            handle device;
        };  // of a transfer; the device if no queue
    };
};

// What the layer remembers under a key, which is a handle or a hash.
enum topic { TEXT, QUEUE, DEVICE_SEEN, CONTENT, SNAPSHOT, KERNEL, MEMORY, LAUNCHED };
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
void forget_log(void);
word now(void);
uint32_t this_thread(void);
word hash_of(const void *data, size_t size);
struct memo *find(enum topic topic, word key);  // these two need the lock
struct memo *find_or_add(enum topic topic, word key);
word stored(enum topic topic, const void *data, size_t size, bool *is_new);
word stored_text(const char *text);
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

uint32_t add_queue(handle queue);
uint32_t number_of(handle queue);
void add_command(handle queue, struct record record, handle event, bool is_programs);
void harvest(void);
void harvest_at_exit(void);
void forget_events(void);

// commands.c

struct host_data described(const void *host, size_t size, bool is_upload);

// snapshots.c

enum sort { UNSET, VALUE, LOCAL, BUFFER, SVM, IMAGE, SAMPLER };  // of argument
handle made(enum sort sort, handle object);

// objects.c

bool is_svm(const void *pointer);
