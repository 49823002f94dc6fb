// The stand-ins for the calls that make contexts, queues and memory.
#include "layer.h"

#include <search.h>
#include <unistd.h>

#define PURPOSE FOR_TIMELINE
#define MOST_PROPERTIES 64

// The whole body of a call that makes something.
#define TIMED(kind, title, bytes, name, ...)  \
    word start = now();                       \
    handle result = next_##name(__VA_ARGS__); \
    if (result)                               \
        add_phase(kind, title, start, bytes); \
    return result

HOOK(4, handle, context, const void *properties, uint32_t count, const handle *devices,
     void *notify, void *data, int32_t *error)
{
    TIMED("setup", "context", 0, context, properties, count, devices, notify, data, error);
}

HOOK(5, handle, context_of_type, const void *properties, word type, void *notify, void *data,
     int32_t *error)
{
    TIMED("setup", "context", 0, context_of_type, properties, type, notify, data, error);
}

// Its place among its platform's devices, which is the same in every process. A sub-device has -1.
static int index_of(handle device, handle platform)
{
    typedef int32_t get_devices(handle, word, uint32_t, handle *, uint32_t *);
    handle devices[MOST_DEVICES] = {0};
    ((get_devices *)driver[GET_DEVICE_IDS])(platform, 0xFFFFFFFF, MOST_DEVICES, devices, NULL);
    for (int index = 0; index < MOST_DEVICES; index++)
        if (devices[index] == device)
            return index;
    return -1;
}

word new_serial(void)
{
    static word count;
    return __atomic_add_fetch(&count, 1, __ATOMIC_RELAXED);
}

void note_device(handle device)
{
    {
        LOCKED;
        if (find_or_add(DEVICE_SEEN, (word)device)->value++)
            return;
    }
    // Handlers run in reverse, so this one comes before those that the driver has registered.
    if (getenv("SPLITLAB_LOG"))
        atexit(harvest_at_exit);
    for (char **each = environ; snapshot_limit && *each; each++)
        if (!strncmp(*each, "POCL_", 5) || !strncmp(*each, "CL_", 3) ||
            !strncmp(*each, "DPCPP_", 6))
            NOTE("setting", "\"text\":%llu", stored_text(*each));
    handle platform = ASK(handle, GET_DEVICE_INFO, device, DEVICE_PLATFORM);
    NOTE("device",
         "\"handle\":%llu,\"platform\":%llu,\"index\":%d,\"name\":%llu,\"version\":%llu,"
         "\"type\":%llu,\"units\":%u",
         (word)device, stored_answer(GET_PLATFORM_INFO, platform, PLATFORM_NAME),
         index_of(device, platform), stored_answer(GET_DEVICE_INFO, device, DEVICE_NAME),
         stored_answer(GET_DEVICE_INFO, device, DRIVER_VERSION),
         ASK(word, GET_DEVICE_INFO, device, DEVICE_TYPE),
         ASK(uint32_t, GET_DEVICE_INFO, device, DEVICE_MAX_COMPUTE_UNITS));
}

static handle noted_queue(handle queue, word start)
{
    if (queue)
        forget_queue(queue);
    if (queue && is_recording) {
        add_phase("setup", "queue", start, 0);
        number_of(queue);
    }
    return queue;
}

HOOK(9, handle, queue, handle context, handle device, word flags, int32_t *error)
{
    word start = now();
    flags |= QUEUE_PROFILING_ENABLE * (is_recording || profiles_queues);
    return noted_queue(next_queue(context, device, flags, error), start);
}

HOOK(123, handle, queue_with, handle context, handle device, const word *given, int32_t *error)
{
    word start = now(), own[MOST_PROPERTIES + 1] = {QUEUE_PROPERTIES, QUEUE_PROFILING_ENABLE};
    int count = 2;
    for (const word *pair = given; pair && pair[0] && count < MOST_PROPERTIES; pair += 2)
        if (pair[0] == QUEUE_PROPERTIES) {
            own[1] |= pair[1];
        } else {
            own[count++] = pair[0];
            own[count++] = pair[1];
        }
    if (own[1] & QUEUE_ON_DEVICE)
        return next_queue_with(context, device, given, error);
    const word *chosen = is_recording || profiles_queues ? own : given;
    return noted_queue(next_queue_with(context, device, chosen, error), start);
}

static handle noted_memory(handle memory, bool is_image, word flags, const void *host, word start)
{
    if (!memory || !is_recording)
        return memory;
    struct record upload = {"upload", .before = start, .after = now()};
    upload.place = place();
    upload.bytes = ASK(size_t, GET_MEM_OBJECT_INFO, memory, MEM_SIZE);
    bool copies = flags & MEM_COPY_HOST_PTR;
    const char *names[] = {"buffer", "buffer with COPY_HOST_PTR", "image",
                           "image with COPY_HOST_PTR"};
    add_phase("alloc", names[2 * is_image + copies], start, upload.bytes);
    if (copies)  // an upload with no event, to the context's first device
        upload.device = first_device(ASK(handle, GET_MEM_OBJECT_INFO, memory, MEM_CONTEXT));
    if (upload.device) {
        note_device(upload.device);
        // A driver may pad an image, so its size is no guide to that of the host's data.
        upload.host = described(host, is_image ? 0 : upload.bytes, true);
        add_record(&upload);
    }
    return memory;
}

#define MEMORY_MAKER(is_image, name, ...)                                                      \
    word start = now();                                                                        \
    return noted_memory(next_##name(context, __VA_ARGS__, host, error), is_image, flags, host, \
                        start)

HOOK(14, handle, buffer, handle context, word flags, size_t size, void *host, int32_t *error)
{
    MEMORY_MAKER(false, buffer, flags, size);
}

HOOK(146, handle, buffer_with, handle context, const word *properties, word flags, size_t size,
     void *host, int32_t *error)
{
    MEMORY_MAKER(false, buffer_with, properties, flags, size);
}

HOOK(96, handle, image, handle context, word flags, const void *format, const void *shape,
     void *host, int32_t *error)
{
    MEMORY_MAKER(true, image, flags, format, shape);
}

HOOK(147, handle, image_with, handle context, const word *properties, word flags,
     const void *format, const void *shape, void *host, int32_t *error)
{
    MEMORY_MAKER(true, image_with, properties, flags, format, shape);
}

HOOK(15, handle, image_2d, handle context, word flags, const void *format, size_t width,
     size_t height, size_t row, void *host, int32_t *error)
{
    MEMORY_MAKER(true, image_2d, flags, format, width, height, row);
}

HOOK(16, handle, image_3d, handle context, word flags, const void *format, size_t width,
     size_t height, size_t depth, size_t row, size_t slice, void *host, int32_t *error)
{
    MEMORY_MAKER(true, image_3d, flags, format, width, height, depth, row, slice);
}

// The allocations of SVM and USM, in a tree where those that overlap count as equal.
static void *allocations;
static const char *lowest = (char *)-1, *highest;

static int in_order(const void *one, const void *other)
{
    const struct allocation *a = one, *b = other;
    return (a->start >= b->end) - (a->end <= b->start);
}

bool may_be_allocated(const void *pointer)
{
    return (const char *)pointer >= lowest && (const char *)pointer < highest;
}

struct allocation allocation_at(const void *pointer)
{
    struct allocation byte = {pointer, (const char *)pointer + 1}, **found;
    LOCKED;
    return (found = tfind(&byte, &allocations, in_order)) ? **found : (struct allocation){0};
}

static void forget(const char *start, size_t size)
{
    LOCKED;
    for (struct allocation **found;
         (found = tfind(&(struct allocation){start, start + size}, &allocations, in_order));) {
        struct allocation *old = *found;
        tdelete(old, &allocations, in_order);
        free(old);
    }
}

static void *allocated(char *memory, size_t size, int slot, word start)
{
    if (!memory)
        return NULL;
    add_phase("alloc", slot < CORE_SLOTS ? "SVM" : "USM", start, size);
    forget(memory, size);
    struct allocation *own = malloc(sizeof *own);
    *own = (struct allocation){memory, memory + size, slot >= CORE_SLOTS, slot == USM_HOST_ALLOC,
                               new_serial()};
    LOCKED;
    tsearch(own, &allocations, in_order);
    lowest = own->start < lowest ? own->start : lowest;
    highest = own->end > highest ? own->end : highest;
    return memory;
}

HOOK(126, void *, svm, handle context, word flags, size_t size, uint32_t alignment)
{
    word start = now();
    return allocated(next_svm(context, flags, size, alignment), size, 126, start);
}

HOOK(USM_HOST_ALLOC, void *, host_usm, handle context, const word *properties, size_t size,
     uint32_t alignment, int32_t *error)
{
    word start = now();
    return allocated(next_host_usm(context, properties, size, alignment, error), size,
                     USM_HOST_ALLOC, start);
}

#define USM_ALLOCATOR(slot, name)                                                                \
    HOOK(slot, void *, name, handle context, handle device, const word *properties, size_t size, \
         uint32_t alignment, int32_t *error)                                                     \
    {                                                                                            \
        word start = now();                                                                      \
        return allocated(next_##name(context, device, properties, size, alignment, error), size, \
                         slot, start);                                                           \
    }
USM_ALLOCATOR(USM_DEVICE_ALLOC, device_usm)
USM_ALLOCATOR(USM_SHARED_ALLOC, shared_usm)

#define FREER(slot, type, name)                           \
    HOOK(slot, type, name, handle context, void *pointer) \
    {                                                     \
        forget(pointer, 1);                               \
        return next_##name(context, pointer);             \
    }
FREER(127, void, free_svm)
FREER(USM_FREE, int32_t, free_usm)
FREER(USM_BLOCKING_FREE, int32_t, free_usm_blocking)

HOOK(128, int32_t, free_svm_later, handle queue, uint32_t count, void **pointers, void *function,
     void *data, EVENTS)
{
    for (uint32_t i = 0; i < count && pointers; i++)
        forget(pointers[i], 1);
    return next_free_svm_later(queue, count, pointers, function, data, waits, wait_list, event);
}
