// The stand-ins for the calls that make contexts, queues, memory and programs.
#include "layer.h"

#include <search.h>
#include <unistd.h>

#define PURPOSE FOR_TIMELINE
#define MOST_DEVICES 256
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

static void note_device(handle device)
{
    {
        LOCKED;
        if (find_or_add(DEVICE_SEEN, (word)device)->value++)
            return;
    }
    // Handlers run in reverse, so this one comes before those that the driver has registered.
    atexit(harvest_at_exit);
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

static handle noted_queue(handle queue, handle device, word start)
{
    if (queue) {
        add_phase("setup", "queue", start, 0);
        note_device(device);
        NOTE("queue", "\"number\":%u,\"device\":%llu", add_queue(queue), (word)device);
    }
    return queue;
}

HOOK(9, handle, queue, handle context, handle device, word flags, int32_t *error)
{
    word start = now();
    return noted_queue(next_queue(context, device, flags | QUEUE_PROFILING_ENABLE, error), device,
                       start);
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
    return noted_queue(next_queue_with(context, device, own, error), device, start);
}

static handle noted_memory(handle memory, bool is_image, word flags, const void *host, word start)
{
    if (!memory)
        return NULL;
    struct record upload = {"upload", .before = start, .after = now()};
    upload.bytes = ASK(size_t, GET_MEM_OBJECT_INFO, memory, MEM_SIZE);
    bool copies = flags & MEM_COPY_HOST_PTR;
    const char *names[] = {"buffer", "buffer with COPY_HOST_PTR", "image",
                           "image with COPY_HOST_PTR"};
    add_phase("alloc", names[2 * is_image + copies], start, upload.bytes);
    handle devices[MOST_DEVICES] = {0};
    if (copies) {  // an upload with no event, to the context's first device
        handle context = ASK(handle, GET_MEM_OBJECT_INFO, memory, MEM_CONTEXT);
        ask(GET_CONTEXT_INFO, context, CONTEXT_DEVICES, sizeof devices, devices, NULL);
    }
    if (devices[0]) {
        note_device(devices[0]);
        // A driver may pad an image, so its size is no guide to that of the host's data.
        upload.host = described(host, is_image ? 0 : upload.bytes, true);
        upload.device = devices[0];
        add_record(&upload);
    }
    return is_image ? made(IMAGE, memory) : memory;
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

// The SVM allocations, in a tree where ranges that overlap count as equal.
struct range {
    const char *start, *end;
};
static void *allocations;

static int in_order(const void *one, const void *other)
{
    const struct range *a = one, *b = other;
    return (a->start >= b->end) - (a->end <= b->start);
}

bool is_svm(const void *pointer)
{
    LOCKED;
    return tfind(&(struct range){pointer, (const char *)pointer + 1}, &allocations, in_order);
}

static void forget_svm(const char *start, size_t size)
{
    LOCKED;
    for (struct range **found;
         (found = tfind(&(struct range){start, start + size}, &allocations, in_order));) {
        struct range *range = *found;
        tdelete(range, &allocations, in_order);
        free(range);
    }
}

HOOK(126, void *, svm, handle context, word flags, size_t size, uint32_t alignment)
{
    word start = now();
    char *result = next_svm(context, flags, size, alignment);
    if (result) {
        add_phase("alloc", "SVM", start, size);
        forget_svm(result, size);
        struct range *range = malloc(sizeof *range);
        *range = (struct range){result, result + size};
        LOCKED;
        tsearch(range, &allocations, in_order);
    }
    return result;
}

HOOK(127, void, free_svm, handle context, void *pointer)
{
    forget_svm(pointer, 1);
    next_free_svm(context, pointer);
}

HOOK(128, int32_t, free_svm_later, handle queue, uint32_t count, void **pointers, void *function,
     void *data, EVENTS)
{
    for (uint32_t i = 0; i < count && pointers; i++)
        forget_svm(pointers[i], 1);
    return next_free_svm_later(queue, count, pointers, function, data, waits, wait_list, event);
}

// The caller adds to the note, and ends it.
static void begin_build(struct note *note, const char *what, handle program, const char *options,
                        word start, bool has_failed)
{
    word end = now();
    char *folder = getcwd(NULL, 0);
    bool has_names = !has_failed && strcmp(what, "compile");
    begin_note(note, what);
    fprintf(note->file,
            "\"program\":%llu,\"start\":%llu,\"end\":%llu,\"has_failed\":%d,"
            "\"options\":%llu,\"folder\":%llu,\"source\":%llu,\"names\":%llu",
            (word)program, start, end, has_failed, stored_text(options), stored_text(folder),
            has_failed ? 0 : stored_answer(GET_PROGRAM_INFO, program, PROGRAM_SOURCE),
            has_names ? stored_answer(GET_PROGRAM_INFO, program, PROGRAM_KERNEL_NAMES) : 0);
    free(folder);
}

HOOK(30, int32_t, build, handle program, uint32_t count, const handle *devices, const char *options,
     void *notify, void *data)
{
    struct note note;
    word start = now();
    int32_t status = next_build(program, count, devices, options, notify, data);
    begin_build(&note, "build", program, options, start, status);
    end_note(&note);
    return status;
}

HOOK(98, int32_t, compile, handle program, uint32_t count, const handle *devices,
     const char *options, uint32_t header_count, const handle *headers, const char **names,
     void *notify, void *data)
{
    struct note note;
    word start = now();
    int32_t status =
        next_compile(program, count, devices, options, header_count, headers, names, notify, data);
    begin_build(&note, "compile", program, options, start, status);
    fputs(",\"headers\":[", note.file);
    for (uint32_t i = 0; i < header_count && !status; i++)
        fprintf(note.file, "%s[%llu,%llu]", i ? "," : "", stored_text(names[i]),
                stored_answer(GET_PROGRAM_INFO, headers[i], PROGRAM_SOURCE));
    fputs("]", note.file);
    end_note(&note);
    return status;
}

HOOK(99, handle, link_programs, handle context, uint32_t count, const handle *devices,
     const char *options, uint32_t input_count, const handle *inputs, void *notify, void *data,
     int32_t *error)
{
    struct note note;
    word start = now();
    int32_t own, *status = error ? error : &own;
    handle program = next_link_programs(context, count, devices, options, input_count, inputs,
                                        notify, data, status);
    begin_build(&note, "link", program, options, start, *status);
    fputs(",\"inputs\":[", note.file);
    for (uint32_t i = 0; i < input_count && !*status; i++)
        fprintf(note.file, "%s%llu", i ? "," : "", (word)inputs[i]);
    fputs("]", note.file);
    end_note(&note);
    return program;
}
