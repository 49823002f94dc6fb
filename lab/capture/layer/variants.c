// Launching a kernel's variant in its place, whenever the variant's conditions hold.
//
// The lab knows which source a build stands for, so the layer asks it once for each tuned kernel
// of each build; applying.py answers. A variant is a program of the layer's own. The program never
// sees it, and so cannot put it in a cache.
#include "layer.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define PURPOSE FOR_VARIANTS
#define ANY ((word) - 1)
#define ALIGNMENT 16

enum outcome {  // of a launch. applying.py has the same
    REPLACED,
    UNTUNED,
    UNKNOWN_SOURCE,
    OTHER_SOURCE,
    OTHER_DEVICE,
    OTHER_SIZES,
    OTHER_VALUES,
    OVERLAP,
    MISALIGNED,
    UNBUILT,
    UNSUITED,
    OUTCOMES
};

struct sizes {
    word count, of[3];  // the count is 0 for none, and may be ANY in a condition
};
struct bytes {
    word size;
    char *data;
};
// A variant's parts. After the values come each unit's options and text.
enum { PAIRS, ALIGNED, POSITIONS, BINARY, KEY, FIRST_VALUE };
struct variant {
    struct rule {  // as records/variants.py describes it
        word number, allows_offset, value_count, pair_count, unit_count;
        struct sizes for_global, for_local, order, items, local, global;
    } rule;
    struct bytes *parts;
    bool is_tried;
    handle program;
    struct spare {  // a kernel that no thread is using
        handle kernel;
        struct spare *next;
        struct given {  // what each of its arguments is, so that it need not be set again
            enum sort sort;
            word size, identity;
        } given[];
    } *spares;
};
struct choice {
    word build, count;
    handle device;
    char *name;
    uint32_t argument_count;
    enum outcome refusal;  // if there is no variant
    struct variant *variants;
    struct choice *next;
};

static pthread_mutex_t preparing = PTHREAD_MUTEX_INITIALIZER;
static char *folder, *tuned_names;
static word *outcomes;  // shared by all the program's processes

bool start_applying(const char *given)
{
    char *path;
    if (!getenv("SPLITLAB_TUNED") || asprintf(&path, "%s/outcomes", given) < 0)
        return false;
    folder = strdup(given);
    tuned_names = strdup(getenv("SPLITLAB_TUNED"));  // with a space on both sides of each
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    outcomes =
        mmap(NULL, OUTCOMES * sizeof(word), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (descriptor >= 0)
        close(descriptor);
    free(path);
    return outcomes != MAP_FAILED;
}

// Asking the lab

static bool read_variant(FILE *reply, struct variant *variant)
{
    if (!fread(&variant->rule, sizeof variant->rule, 1, reply))
        return false;
    word count = FIRST_VALUE + variant->rule.value_count + 2 * variant->rule.unit_count;
    variant->parts = calloc(count + 1, sizeof(struct bytes));
    for (struct bytes *part = variant->parts; part < variant->parts + count; part++) {
        if (!fread(&part->size, sizeof part->size, 1, reply))
            return false;
        part->data = calloc(part->size + 1, 1);
        if (fread(part->data, 1, part->size, reply) != part->size)
            return false;
    }
    return true;
}

// If the lab has gone, the program goes on with its own kernels.
static void ask_the_lab(struct choice *choice)
{
    struct sockaddr_un address = {AF_UNIX};
    const char *notes = path_of_notes();
    char *device = answer(GET_DEVICE_INFO, choice->device, DEVICE_NAME, NULL), *question;
    snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", folder);
    int size = asprintf(&question, "%s\n%llu\n%llu\n%s\n%s\n", notes ?: "", choice->build,
                        (word)choice->device, device ?: "", choice->name);
    int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    FILE *reply = descriptor < 0 ? NULL : fdopen(descriptor, "rb");
    word head[2];
    choice->refusal = UNKNOWN_SOURCE;
    if (reply && notes && !connect(descriptor, (struct sockaddr *)&address, sizeof address) &&
        send(descriptor, question, size, MSG_NOSIGNAL) == size &&
        fread(head, sizeof head, 1, reply)) {
        choice->refusal = head[0];
        choice->variants = calloc(head[1] + 1, sizeof(struct variant));
        while (choice->count < head[1] && read_variant(reply, choice->variants + choice->count))
            choice->count++;
    }
    if (reply)
        fclose(reply);
    free(question);
    free(device);
}

static struct kernel *kernel_at(handle kernel)
{
    LOCKED;
    return details(KERNEL, (word)kernel, sizeof(struct kernel));
}

// Returns null for a kernel whose name has no variant.
static struct choice *choice_for(handle handle, struct kernel *kernel, void *device)
{
    struct choice *choice = __atomic_load_n(&kernel->choice, __ATOMIC_ACQUIRE);
    if (choice && choice->device == device)
        return choice;
    char *name = answer(GET_KERNEL_INFO, handle, KERNEL_FUNCTION_NAME, NULL), *spaced = NULL;
    kernel->is_untuned = !name || !kernel->program || asprintf(&spaced, " %s ", name) < 0 ||
                         !strstr(tuned_names, spaced);
    free(spaced);
    if (kernel->is_untuned)
        return free(name), NULL;
    word build = described_kernel(handle).build;
    note_device(device);
    pthread_mutex_lock(&preparing);
    choice = kernel->program->choices;
    while (choice &&
           (choice->build != build || choice->device != device || strcmp(choice->name, name)))
        choice = choice->next;
    if (!choice) {
        choice = malloc(sizeof *choice);
        *choice = (struct choice){build, 0, device, strdup(name), .next = kernel->program->choices};
        choice->argument_count = ASK(uint32_t, GET_KERNEL_INFO, handle, KERNEL_NUM_ARGS);
        ask_the_lab(kernel->program->choices = choice);
    }
    __atomic_store_n(&kernel->choice, choice, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&preparing);
    free(name);
    return choice;
}

// The conditions

static struct extent extent_of_memory(handle memory, bool is_image)
{
    handle whole = ASK(handle, GET_MEM_OBJECT_INFO, memory, MEM_ASSOCIATED_MEMOBJECT);
    if (whole && is_image)
        return extent_of_memory(whole, true);
    word start = ASK(size_t, GET_MEM_OBJECT_INFO, memory, MEM_OFFSET);
    handle space = whole ?: memory;
    if (ASK(word, GET_MEM_OBJECT_INFO, space, MEM_FLAGS) & MEM_USE_HOST_PTR) {
        start += ASK(word, GET_MEM_OBJECT_INFO, space, MEM_HOST_PTR);
        space = NULL;
    }
    return (struct extent){space, start,
                           start + ASK(size_t, GET_MEM_OBJECT_INFO, memory, MEM_SIZE)};
}

// Returns false if it cannot be known, as for a buffer that an extension made.
static bool find_extent(struct argument argument, struct extent *extent)
{
    *extent = (struct extent){0};
    if (argument.sort == POINTER) {
        struct allocation own = allocation_at(argument.value);
        *extent = (struct extent){NULL, (word)own.start, (word)own.end};
        return own.start;
    }
    if (argument.sort != BUFFER && argument.sort != IMAGE)  // a null pointer overlaps nothing
        return argument.sort == LOCAL ||
               (argument.sort == VALUE && argument.size == sizeof(handle) &&
                !*(handle *)argument.value);
    struct extent *known = &argument.memory->extent;
    if (!__atomic_load_n(&known->end, __ATOMIC_ACQUIRE)) {
        struct extent own = extent_of_memory(argument.value, argument.sort == IMAGE);
        known->space = own.space;
        known->start = own.start;
        __atomic_store_n(&known->end, own.end, __ATOMIC_RELEASE);
    }
    *extent = *known;
    return true;
}

static enum outcome test_arguments(const struct variant *variant, uint32_t count,
                                   const struct argument *arguments)
{
    const word *pairs = (word *)variant->parts[PAIRS].data,
               *positions = (word *)variant->parts[POSITIONS].data;
    for (word i = 0; i < variant->rule.value_count; i++) {
        const struct argument *own = positions[i] < count ? arguments + positions[i] : NULL;
        struct bytes value = variant->parts[FIRST_VALUE + i];
        if (!own || own->sort != VALUE || own->size != value.size ||
            memcmp(own->value, value.data, value.size))
            return OTHER_VALUES;
    }
    const word *aligned = (word *)variant->parts[ALIGNED].data,
               aligned_count = variant->parts[ALIGNED].size / sizeof(word);
    struct extent extents[count + 1];
    bool is_known[count + 1];
    for (uint32_t i = 0; i < count && (variant->rule.pair_count || aligned_count); i++)
        is_known[i] = find_extent(arguments[i], extents + i);
    for (const word *pair = pairs; pair < pairs + 2 * variant->rule.pair_count; pair += 2) {
        if (pair[0] >= count || pair[1] >= count || !is_known[pair[0]] || !is_known[pair[1]])
            return OVERLAP;
        struct extent a = extents[pair[0]], b = extents[pair[1]];
        if (a.space == b.space && a.start < b.end && b.start < a.end)
            return OVERLAP;
    }
    for (const word *at = aligned; at < aligned + aligned_count; at++) {
        if (*at >= count || !is_known[*at])
            return MISALIGNED;
        const struct argument *own = arguments + *at;
        if ((own->sort == POINTER ? (word)own->value : extents[*at].start) % ALIGNMENT)
            return MISALIGNED;
    }
    return REPLACED;
}

static bool matches(struct sizes wanted, uint32_t dimensions, const size_t *sizes)
{
    bool is_equal = wanted.count == (sizes ? dimensions : 0);
    for (word d = 0; is_equal && d < wanted.count; d++)
        is_equal = wanted.of[d] == sizes[d];
    return is_equal || wanted.count == ANY;
}

struct range {
    uint32_t dimensions;
    const size_t *offset, *global, *local;
    size_t own[3][3];
};

// Changes the range to the variant's, or returns false if the variant is not for it.
static bool reshape(const struct rule *rule, struct range *range)
{
    uint32_t dimensions = range->dimensions;
    size_t *offset = range->own[0], *global = range->own[1], *local = range->own[2];
    if (!matches(rule->for_global, dimensions, range->global) ||
        !matches(rule->for_local, dimensions, range->local))
        return false;
    for (uint32_t d = 0; d < 3; d++)
        if ((offset[d] = range->offset && d < dimensions ? range->offset[d] : 0) &&
            !rule->allows_offset)
            return false;
    if (!rule->global.count && !rule->order.count)
        return true;
    if (!rule->global.count && rule->order.count != dimensions)
        return false;
    range->dimensions = rule->global.count ?: dimensions;
    for (uint32_t d = 0; d < range->dimensions; d++) {
        local[d] = rule->local.count ? rule->local.of[d] : 1;
        size_t size = rule->global.count ? 0 : range->global[rule->order.of[d]];
        if (size && size % (rule->items.of[d] * local[d]))
            return false;
        global[d] = rule->global.count ? rule->global.of[d] : size / rule->items.of[d];
    }
    range->offset = range->offset ? offset : NULL;
    range->global = global;
    range->local = rule->local.count ? local : NULL;
    return true;
}

// Building and launching

static handle failed(const struct variant *variant, handle program, handle device, int32_t status)
{
    typedef int32_t build_info(handle, handle, uint32_t, size_t, void *, size_t *);
    build_info *query = driver[GET_PROGRAM_BUILD_INFO];
    size_t size = 0;
    if (program)
        query(program, device, PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *log = calloc(size + 1, 1);
    if (size)
        query(program, device, PROGRAM_BUILD_LOG, size, log, NULL);
    NOTE("unbuilt", "\"variant\":%llu,\"status\":%d,\"log\":%llu", variant->rule.number, status,
         stored_text(log));
    free(log);
    return NULL;
}

static handle built(const struct variant *variant, handle context, handle device)
{
    typedef handle create(handle, uint32_t, char *const *, const size_t *, int32_t *);
    typedef int32_t build(handle, uint32_t, handle *, const char *, void *, void *);
    typedef int32_t compile(handle, uint32_t, handle *, const char *, uint32_t, void *, void *,
                            void *, void *);
    typedef handle link(handle, uint32_t, handle *, const char *, uint32_t, handle *, void *,
                        void *, int32_t *);
    const struct bytes *part = variant->parts + FIRST_VALUE + variant->rule.value_count;
    uint32_t count = variant->rule.unit_count, made = 0;
    handle units[count], last = NULL;
    int32_t status = 0;
    for (; made < count && !status; part += 2) {
        if (!(last = ((create *)driver[CREATE_PROGRAM])(context, 1, &part[1].data, NULL, &status)))
            break;
        units[made++] = last;
        status = count == 1
                     ? ((build *)driver[BUILD_PROGRAM])(last, 1, &device, part->data, NULL, NULL)
                     : ((compile *)driver[COMPILE_PROGRAM])(last, 1, &device, part->data, 0, NULL,
                                                            NULL, NULL, NULL);
    }
    if (!status && count == 1)
        return last;
    if (!status)
        last = ((link *)driver[LINK_PROGRAM])(context, 1, &device, "", count, units, NULL, NULL,
                                              &status);
    handle program = status ? failed(variant, last, device, status) : last;
    while (made)
        tell(RELEASE_PROGRAM, units[--made]);
    return program;
}

// Some drivers keep no builds, so the lab keeps the variants' binaries for them.
static handle loaded_or_built(const struct variant *variant, handle context, handle device)
{
    typedef handle create(handle, uint32_t, handle *, size_t *, char **, void *, int32_t *);
    typedef int32_t build(handle, uint32_t, handle *, const char *, void *, void *);
    struct bytes binary = variant->parts[BINARY], key = variant->parts[KEY];
    const char *options = variant->parts[FIRST_VALUE + variant->rule.value_count].data;
    handle program =
        binary.size ? ((create *)driver[CREATE_PROGRAM_WITH_BINARY])(
                          context, 1, &device, &(size_t){binary.size}, &binary.data, NULL, NULL)
                    : NULL;
    if (program && !((build *)driver[BUILD_PROGRAM])(program, 1, &device, options, NULL, NULL))
        return program;
    if (program)
        tell(RELEASE_PROGRAM, program);
    if ((program = built(variant, context, device)) && key.size) {
        char *list = listed_binaries(program, NULL);
        NOTE("kept", "\"key\":%llu,\"device\":%llu,\"codes\":[%s]", stored_text(key.data),
             (word)device, list);
        free(list);
    }
    return program;
}

static struct spare *take_kernel(struct variant *variant, const struct choice *choice,
                                 handle original, uint32_t count)
{
    typedef handle create(handle, const char *, int32_t *);
    struct spare *spare;
    {
        LOCKED;
        if ((spare = variant->spares))
            return variant->spares = spare->next, spare;
    }
    pthread_mutex_lock(&preparing);
    if (!variant->is_tried)
        variant->program = loaded_or_built(
            variant, ASK(handle, GET_KERNEL_INFO, original, KERNEL_CONTEXT), choice->device);
    variant->is_tried = true;
    pthread_mutex_unlock(&preparing);
    if (!variant->program)
        return NULL;
    spare = calloc(1, sizeof *spare + count * sizeof(struct given));
    spare->kernel = ((create *)driver[CREATE_KERNEL])(variant->program, choice->name, NULL);
    if (spare->kernel && ASK(uint32_t, GET_KERNEL_INFO, spare->kernel, KERNEL_NUM_ARGS) != count) {
        tell(RELEASE_KERNEL, spare->kernel);
        spare->kernel = NULL;
    }
    return spare;
}

static bool set_argument(handle kernel, uint32_t index, const struct argument *own)
{
    typedef int32_t set_value(handle, uint32_t, size_t, const void *);
    typedef int32_t set_pointer(handle, uint32_t, void *);
    if (own->sort == POINTER)
        return !((set_pointer *)driver[own->is_usm ? USM_SET_ARGUMENT : SET_SVM_ARGUMENT])(
            kernel, index, own->value);
    const void *value = own->memory ? &own->value : own->value;
    return own->sort && !((set_value *)driver[SET_ARGUMENT])(kernel, index, own->size, value);
}

static bool pass_arguments(struct spare *spare, uint32_t count, const struct argument *arguments)
{
    for (uint32_t i = 0; i < count && spare->kernel; i++) {
        const struct argument *own = arguments + i;
        struct given now = {own->sort, own->size, own->serial}, *last = spare->given + i;
        bool is_small = own->sort == VALUE && own->size <= sizeof now.identity;
        if (is_small)
            memcpy(&now.identity, own->value, own->size);
        if ((is_small || own->memory) && now.sort == last->sort && now.size == last->size &&
            now.identity == last->identity)
            continue;
        last->sort = UNSET;
        if (!set_argument(spare->kernel, i, own))
            return false;
        *last = now;
    }
    return spare->kernel;
}

static enum outcome enqueued(handle queue, handle kernel, const struct range *range, EVENTS)
{
    typedef int32_t enqueue(handle, handle, RANGE, EVENTS);
    int32_t status =
        ((enqueue *)driver[ENQUEUE_KERNEL])(queue, kernel, range->dimensions, range->offset,
                                            range->global, range->local, waits, wait_list, event);
    return status ? UNSUITED : REPLACED;
}

static enum outcome replace(handle queue, handle original, RANGE, EVENTS)
{
    struct kernel *kernel = kernel_at(original);
    if (kernel->is_untuned || !queue || !original || !global || dimensions > 3)
        return UNTUNED;
    struct choice *choice =
        choice_for(original, kernel, ASK(handle, GET_QUEUE_INFO, queue, QUEUE_DEVICE));
    if (!choice)
        return UNTUNED;
    uint32_t count = choice->argument_count;
    struct argument arguments[count + 1];
    {
        LOCKED;
        for (uint32_t i = 0; i < count; i++)
            arguments[i] = argument_in(kernel, i);
    }
    enum outcome nearest = choice->refusal;
    for (struct variant *each = choice->variants; each < choice->variants + choice->count; each++) {
        struct range range = {THE_RANGE};
        enum outcome own =
            reshape(&each->rule, &range) ? test_arguments(each, count, arguments) : OTHER_SIZES;
        nearest = own > nearest ? own : nearest;
        if (own != REPLACED)
            continue;
        if (!each->rule.unit_count)  // only its launch differs
            return enqueued(queue, original, &range, waits, wait_list, event);
        struct spare *spare = take_kernel(each, choice, original, count);
        if (!spare)
            return UNBUILT;
        bool is_ready = !kernel->has_hidden_arguments && pass_arguments(spare, count, arguments);
        own = is_ready ? enqueued(queue, spare->kernel, &range, waits, wait_list, event) : UNSUITED;
        LOCKED;
        spare->next = each->spares;
        each->spares = spare;
        return own;
    }
    return nearest;
}

static bool counted(enum outcome outcome)
{
    __atomic_add_fetch(outcomes + outcome, 1, __ATOMIC_RELAXED);
    return outcome == REPLACED;
}

HOOK(ENQUEUE_KERNEL, int32_t, launch, handle queue, handle kernel, RANGE, EVENTS)
{
    if (counted(replace(queue, kernel, THE_RANGE, waits, wait_list, event)))
        return 0;
    return next_launch(queue, kernel, THE_RANGE, waits, wait_list, event);
}

HOOK(60, int32_t, task, handle queue, handle kernel, EVENTS)
{
    const size_t one = 1;
    if (counted(replace(queue, kernel, 1, NULL, &one, &one, waits, wait_list, event)))
        return 0;
    return next_task(queue, kernel, waits, wait_list, event);
}

HOOK(135, int32_t, set_hidden, handle kernel, uint32_t key, size_t size, const void *value)
{
    kernel_at(kernel)->has_hidden_arguments = true;
    return next_set_hidden(kernel, key, size, value);
}

// A variant must go with its program, or it would keep that program's context alive.

static void release(struct choice *choice)
{
    for (struct variant *each = choice->variants; each < choice->variants + choice->count; each++) {
        for (struct spare *spare; (spare = each->spares); free(spare)) {
            each->spares = spare->next;
            if (spare->kernel)
                tell(RELEASE_KERNEL, spare->kernel);
        }
        if (each->program)
            tell(RELEASE_PROGRAM, each->program);
        for (struct bytes *part = each->parts; part->data; part++)
            free(part->data);
        free(each->parts);
    }
    free(choice->variants);
    free(choice->name);
    free(choice);
}

static void count_references(enum topic topic, handle object, int change)
{
    struct choice *unused = NULL, *next;
    {
        LOCKED;
        struct memo *memo = find(topic, (word)object);
        struct program *program = !memo              ? NULL
                                  : topic == PROGRAM ? memo->more
                                                     : ((struct kernel *)memo->more)->program;
        if (program && !(program->references += change)) {
            unused = program->choices;
            program->choices = NULL;
        }
    }
    for (; unused; unused = next) {
        next = unused->next;
        release(unused);
    }
}

#define COUNTER(slot, topic, change, name)       \
    HOOK(slot, int32_t, name, handle object)     \
    {                                            \
        count_references(topic, object, change); \
        return next_##name(object);              \
    }
COUNTER(28, PROGRAM, 1, retain_program)
COUNTER(RELEASE_PROGRAM, PROGRAM, -1, release_program)
COUNTER(36, KERNEL, 1, retain_kernel)
COUNTER(RELEASE_KERNEL, KERNEL, -1, release_kernel)
