// A program asks each platform for the functions of its extensions. It gets the layer's own for
// those of USM and of command buffers, which find the platform again from their first argument.
#include "layer.h"

#define PURPOSE FOR_TIMELINE

static const char *names[SLOTS] = {
    [USM_HOST_ALLOC] = "clHostMemAllocINTEL",
    [USM_DEVICE_ALLOC] = "clDeviceMemAllocINTEL",
    [USM_SHARED_ALLOC] = "clSharedMemAllocINTEL",
    [USM_FREE] = "clMemFreeINTEL",
    [USM_BLOCKING_FREE] = "clMemBlockingFreeINTEL",
    [USM_SET_ARGUMENT] = "clSetKernelArgMemPointerINTEL",
    [USM_MEMCPY] = "clEnqueueMemcpyINTEL",
    [USM_FILL] = "clEnqueueMemFillINTEL",
    [USM_MEMSET] = "clEnqueueMemsetINTEL",
    [CREATE_COMMAND_BUFFER] = "clCreateCommandBufferKHR",
    [ENQUEUE_COMMAND_BUFFER] = "clEnqueueCommandBufferKHR",
    [RETAIN_COMMAND_BUFFER] = "clRetainCommandBufferKHR",
    [RELEASE_COMMAND_BUFFER] = "clReleaseCommandBufferKHR",
    [COMMAND_KERNEL] = "clCommandNDRangeKernelKHR",
    [COMMAND_BARRIER] = "clCommandBarrierWithWaitListKHR",
};
static handle latest_platform;  // of those that gave such a function
static bool has_several_platforms;

// Under a capture with jobs, one that holds only launches is run launch by launch. Otherwise no
// snapshot could be taken between them.
struct command_buffer {
    handle queue, platform;
    int references, count;
    bool is_opaque;
    struct launch {
        handle kernel;  // a clone, which keeps the arguments
        uint32_t dimensions;
        bool is_given[3];
        size_t sizes[3][3];  // the offset, the global size and the local size
    } *launches;
};

static struct command_buffer *command_buffer_of(handle handle)
{
    LOCKED;
    return details(COMMAND_BUFFER, (word)handle, sizeof(struct command_buffer));
}

static handle platform_of(handle context)
{
    return context ? ASK(handle, GET_DEVICE_INFO, first_device(context), DEVICE_PLATFORM) : NULL;
}

static handle platform_for(int slot, const word *given)
{
    handle first = (handle)given[0];
    if (!has_several_platforms)
        return latest_platform;
    if (slot <= USM_BLOCKING_FREE)
        return platform_of(first);
    if (slot == USM_SET_ARGUMENT)
        return platform_of(ASK(handle, GET_KERNEL_INFO, first, KERNEL_CONTEXT));
    if (slot > CREATE_COMMAND_BUFFER)
        return command_buffer_of((handle)given[slot == ENQUEUE_COMMAND_BUFFER ? 2 : 0])->platform;
    handle queue = slot < CREATE_COMMAND_BUFFER ? first : given[1] ? *(handle *)given[1] : NULL;
    return platform_of(ASK(handle, GET_QUEUE_INFO, queue, QUEUE_CONTEXT));
}

// No such function has more parameters, and all of theirs are passed as words.
#define WORDS(of)                                                                                 \
    of(0), of(1), of(2), of(3), of(4), of(5), of(6), of(7), of(8), of(9), of(10), of(11), of(12), \
        of(13), of(14), of(15), of(16), of(17)
#define PARAMETER(n) word word_##n
#define ARGUMENT(n) word_##n
#define GIVEN(n) given[n]

static word call_driver(int slot, const word *given)
{
    typedef void *lookup(handle, const char *);
    handle platform = platform_for(slot, given) ?: latest_platform;
    word key = (word)platform * SLOTS + slot, function;
    {
        LOCKED;
        function = find_or_add(EXTENSION, key)->value;
    }
    if (!function) {
        function = (word)((lookup *)driver[GET_EXTENSION])(platform, names[slot]);
        LOCKED;
        find_or_add(EXTENSION, key)->value = function;
    }
    if (slot >= OTHER_COMMANDS)
        command_buffer_of((handle)given[0])->is_opaque = true;
    return function ? ((word (*)(WORDS(PARAMETER)))function)(WORDS(GIVEN)) : INVALID_VALUE;
}

#define BOTTOM(high, low)                                                           \
    static word bottom_##high##low(WORDS(PARAMETER))                                \
    {                                                                               \
        return call_driver(CORE_SLOTS + 8 * high + low, (word[]){WORDS(ARGUMENT)}); \
    }                                                                               \
    __attribute__((constructor)) static void register_##high##low(void)             \
    {                                                                               \
        driver[CORE_SLOTS + 8 * high + low] = bottom_##high##low;                   \
    }
#define EIGHT(high) \
    BOTTOM(high, 0) \
    BOTTOM(high, 1) \
    BOTTOM(high, 2) BOTTOM(high, 3) BOTTOM(high, 4) BOTTOM(high, 5) BOTTOM(high, 6) BOTTOM(high, 7)
EIGHT(0)
EIGHT(1)
EIGHT(2)
EIGHT(3)
EIGHT(4)
EIGHT(5)

    HOOK(GET_EXTENSION, void *, get_extension, handle platform, const char *name)
{
    void *function = next_get_extension(platform, name);
    if (!function || !platform)
        return function;
    bool changes_commands = !strncmp(name, "clCommand", 9) || !strncmp(name, "clUpdateMutable", 15);
    LOCKED;
    for (int slot = CORE_SLOTS; slot < SLOTS; slot++) {
        if (!names[slot] && changes_commands)
            names[slot] = strdup(name);
        if (names[slot] && !strcmp(names[slot], name)) {
            has_several_platforms |= latest_platform && latest_platform != platform;
            latest_platform = platform;
            return table[slot];
        }
    }
    return function;
}

HOOK(CREATE_COMMAND_BUFFER, handle, create, uint32_t count, const handle *queues,
     const void *properties, int32_t *error)
{
    handle made = next_create(count, queues, properties, error);
    if (made) {
        handle platform = platform_of(ASK(handle, GET_QUEUE_INFO, queues[0], QUEUE_CONTEXT));
        *command_buffer_of(made) = (struct command_buffer){queues[0], platform, 1, 0, count > 1};
    }
    return made;
}

HOOK(RETAIN_COMMAND_BUFFER, int32_t, retain, handle commands)
{
    __atomic_add_fetch(&command_buffer_of(commands)->references, 1, __ATOMIC_SEQ_CST);
    return next_retain(commands);
}

HOOK(RELEASE_COMMAND_BUFFER, int32_t, release, handle commands)
{
    struct command_buffer *own = command_buffer_of(commands);
    if (!__atomic_sub_fetch(&own->references, 1, __ATOMIC_SEQ_CST)) {
        while (own->count)
            tell(RELEASE_KERNEL, own->launches[--own->count].kernel);
        free(own->launches);
        own->launches = NULL;
    }
    return next_release(commands);
}

HOOK(COMMAND_KERNEL, int32_t, add_launch, handle commands, handle queue, const void *properties,
     handle kernel, RANGE, uint32_t waits, const void *wait_list, void *point, void *mutable)
{
    int32_t status = next_add_launch(commands, queue, properties, kernel, THE_RANGE, waits,
                                     wait_list, point, mutable);
    if (status)
        return status;
    struct command_buffer *own = command_buffer_of(commands);
    struct launch launch = {((handle (*)(handle, void *))table[CLONE_KERNEL])(kernel, NULL),
                            dimensions};
    const size_t *sizes[] = {offset, global, local};
    for (int i = 0; i < 3; i++)
        if ((launch.is_given[i] = sizes[i]))
            memcpy(launch.sizes[i], sizes[i], dimensions * sizeof(size_t));
    own->is_opaque |= !launch.kernel;
    own->launches = realloc(own->launches, (own->count + 1) * sizeof launch);
    own->launches[own->count] = launch;
    own->count += !!launch.kernel;
    return 0;
}

static int32_t one_by_one(const struct command_buffer *own, handle queue, EVENTS)
{
    typedef int32_t enqueue(handle, handle, RANGE, EVENTS);
    handle last = NULL, next;
    int32_t status = 0;
    for (struct launch *each = own->launches; each < own->launches + own->count && !status;
         each++) {
#define SIZES(i) each->is_given[i] ? each->sizes[i] : NULL
        status = ((enqueue *)table[ENQUEUE_KERNEL])(queue, each->kernel, each->dimensions, SIZES(0),
                                                    SIZES(1), SIZES(2), last ? 1 : waits,
                                                    last ? &last : wait_list, &next);
        if (last)
            tell(RELEASE_EVENT, last);
        last = status ? NULL : next;
    }
    if (last && event)
        *event = last;
    else if (last)
        tell(RELEASE_EVENT, last);
    return status;
}

// A driver times a command buffer as a whole, so it is one span, whose name lists its launches.
HOOK(ENQUEUE_COMMAND_BUFFER, int32_t, run, uint32_t count, const handle *queues, handle commands,
     EVENTS)
{
    struct command_buffer *own = command_buffer_of(commands);
    if (!is_recording || !own->queue)
        return next_run(count, queues, commands, waits, wait_list, event);
    handle queue = count && queues ? queues[0] : own->queue, own_event;
    if (snapshot_limit && own->count && !own->is_opaque)
        return one_by_one(own, queue, waits, wait_list, event);
    struct record record = {"batch", .place = place(), .before = now()};
    int32_t status = next_run(count, queues, commands, waits, wait_list, event ?: &own_event);
    record.after = now();
    if (status)
        return status;
    char *kernels;
    FILE *file = open_memstream(&kernels, &(size_t){0});
    for (int i = 0; i < own->count; i++) {
        struct kernel kernel = described_kernel(own->launches[i].kernel);
        fprintf(file, "%llu %llu;", kernel.name, kernel.build);
    }
    fclose(file);
    record.name = stored_text(kernels);
    record.event = event ? *event : own_event;
    free(kernels);
    add_command(queue, record, event);
    add_waits(record, waits, wait_list);
    return 0;
}
