// The stand-ins for the calls that enqueue a command, or wait for one.
#include "layer.h"

#define PURPOSE FOR_TIMELINE
#define SAMPLED_WORDS 256
#define MOST_CONTENTS 10000

// These two make up the body of an enqueue. Between them, `record` can be filled in.
#define ENQUEUE(name, ...)                                                             \
    if (!is_recording)                                                                 \
        return next_##name(queue, __VA_ARGS__, waits, wait_list, event);               \
    handle own;                                                                        \
    struct record record = begun();                                                    \
    int32_t status = next_##name(queue, __VA_ARGS__, waits, wait_list, event ?: &own); \
    record.after = now();                                                              \
    if (status)                                                                        \
    return status
#define RECORD(kind, name, size, blocks) \
    finish(queue, &record, kind, name, size, blocks, own, waits, wait_list, event)

static struct record begun(void)
{
    word where = place();
    return (struct record){.place = where, .before = now()};
}

static int32_t finish(handle queue, struct record *record, const char *kind, const char *name,
                      word bytes, bool blocks, handle own, EVENTS)
{
    strncpy(record->kind, kind, sizeof record->kind);
    record->name = name ? stored_text(name) : record->name;
    record->bytes = bytes;
    record->event = event ? *event : own;
    add_command(queue, *record, event);
    add_waits(*record, waits, wait_list);
    if (blocks)
        harvest();
    return 0;
}

// Host memory that a driver allocated counts as the host's.
static bool is_on_device(const void *pointer)
{
    struct allocation own = allocation_at(pointer);
    return own.start && !own.is_on_host;
}

static word volume(const size_t *region) { return (word)region[0] * region[1] * region[2]; }

static word image_bytes(handle image, const size_t *region)
{
    return volume(region) * ASK(size_t, GET_IMAGE_INFO, image, IMAGE_ELEMENT_SIZE);
}

static word word_at(const void *data, size_t offset)
{
    word value;
    memcpy(&value, (const char *)data + offset, sizeof value);
    return value;
}

// An upload is described before it is enqueued, since an event's callback may free its data.
struct host_data described(const void *host, size_t size, bool is_upload)
{
    static uint32_t content_count, counted_log;
    struct host_data data = {(word)host};
    if (!is_recording || !host || !size || is_on_device(host))
        return data;
    word words[2 * SAMPLED_WORDS + 2] = {size}, count = 1, uploads;
    size_t tail = size < 8 ? size : 8;
    for (size_t i = 0; i < size / 8; i += size / 8 / SAMPLED_WORDS | 1)
        words[count++] = word_at(host, 8 * i);
    memcpy(&words[count++], (const char *)host + size - tail, tail);
    data.sample = hash_of(words, count * sizeof *words) | 1;
    {
        LOCKED;
        content_count *= counted_log == log_number;
        counted_log = log_number;
        if (!is_upload || !(find(CONTENT, data.sample) || content_count++ < MOST_CONTENTS))
            return data;
        uploads = find_or_add(CONTENT, data.sample)->value++;
    }
    if (__builtin_popcountll(uploads) == 1)
        data.digest = hash_of(host, size);
    return data;
}

static void name_after(struct record *record, handle handle)
{
    struct kernel kernel = described_kernel(handle);
    record->name = kernel.name;
    record->build = kernel.build;
}

HOOK(ENQUEUE_KERNEL, int32_t, launch, handle queue, handle kernel, RANGE, EVENTS)
{
    ENQUEUE(launch, kernel, THE_RANGE);
    name_after(&record, kernel);
    for (uint32_t d = 0; d < dimensions && d < 3 && global; d++) {
        record.sizes[0][d] = global[d];
        record.sizes[1][d] = local ? local[d] : 0;
    }
    return RECORD("kernel", NULL, 0, false);
}

HOOK(60, int32_t, task, handle queue, handle kernel, EVENTS)
{
    ENQUEUE(task, kernel);
    name_after(&record, kernel);
    record.sizes[0][0] = record.sizes[1][0] = 1;
    return RECORD("kernel", NULL, 0, false);
}

HOOK(61, int32_t, native_kernel, handle queue, void *function, void *arguments, size_t size,
     uint32_t count, const handle *memories, const void **places, EVENTS)
{
    ENQUEUE(native_kernel, function, arguments, size, count, memories, places);
    return RECORD("kernel", "a native kernel", 0, false);
}

HOOK(48, int32_t, read_buffer, handle queue, handle buffer, uint32_t blocks, size_t offset,
     size_t size, void *host, EVENTS)
{
    ENQUEUE(read_buffer, buffer, blocks, offset, size, host);
    record.host = described(host, blocks ? size : 0, false);
    return RECORD("download", "read buffer", size, blocks);
}

HOOK(49, int32_t, write_buffer, handle queue, handle buffer, uint32_t blocks, size_t offset,
     size_t size, const void *host, EVENTS)
{
    bool fits = is_recording && size <= ASK(size_t, GET_MEM_OBJECT_INFO, buffer, MEM_SIZE);
    struct host_data data = described(host, fits ? size : 0, true);
    ENQUEUE(write_buffer, buffer, blocks, offset, size, host);
    record.host = data;
    return RECORD("upload", "write buffer", size, blocks);
}

HOOK(50, int32_t, copy_buffer, handle queue, handle from, handle to, size_t from_offset,
     size_t to_offset, size_t size, EVENTS)
{
    ENQUEUE(copy_buffer, from, to, from_offset, to_offset, size);
    return RECORD("copy", "copy buffer", size, false);
}

HOOK(102, int32_t, fill_buffer, handle queue, handle buffer, const void *pattern,
     size_t pattern_size, size_t offset, size_t size, EVENTS)
{
    ENQUEUE(fill_buffer, buffer, pattern, pattern_size, offset, size);
    return RECORD("fill", "fill buffer", size, false);
}

HOOK(86, int32_t, read_rect, handle queue, handle buffer, uint32_t blocks, RECTANGLE, void *host,
     EVENTS)
{
    ENQUEUE(read_rect, buffer, blocks, THE_RECTANGLE, host);
    return RECORD("download", "read buffer rect", volume(region), blocks);
}

HOOK(87, int32_t, write_rect, handle queue, handle buffer, uint32_t blocks, RECTANGLE,
     const void *host, EVENTS)
{
    ENQUEUE(write_rect, buffer, blocks, THE_RECTANGLE, host);
    return RECORD("upload", "write buffer rect", volume(region), blocks);
}

HOOK(88, int32_t, copy_rect, handle queue, handle from, handle to, RECTANGLE, EVENTS)
{
    ENQUEUE(copy_rect, from, to, THE_RECTANGLE);
    return RECORD("copy", "copy buffer rect", volume(region), false);
}

HOOK(51, int32_t, read_image, handle queue, handle image, uint32_t blocks, const size_t *origin,
     const size_t *region, size_t row, size_t slice, void *host, EVENTS)
{
    ENQUEUE(read_image, image, blocks, origin, region, row, slice, host);
    word size = image_bytes(image, region);
    record.host = described(host, blocks ? size : 0, false);
    return RECORD("download", "read image", size, blocks);
}

HOOK(52, int32_t, write_image, handle queue, handle image, uint32_t blocks, const size_t *origin,
     const size_t *region, size_t row, size_t slice, const void *host, EVENTS)
{
    ENQUEUE(write_image, image, blocks, origin, region, row, slice, host);
    word size = image_bytes(image, region);
    record.host = described(host, blocks ? size : 0, true);
    return RECORD("upload", "write image", size, blocks);
}

HOOK(53, int32_t, copy_image, handle queue, handle from, handle to, const size_t *from_origin,
     const size_t *to_origin, const size_t *region, EVENTS)
{
    ENQUEUE(copy_image, from, to, from_origin, to_origin, region);
    return RECORD("copy", "copy image", image_bytes(from, region), false);
}

HOOK(54, int32_t, image_to_buffer, handle queue, handle image, handle buffer, const size_t *origin,
     const size_t *region, size_t offset, EVENTS)
{
    ENQUEUE(image_to_buffer, image, buffer, origin, region, offset);
    return RECORD("copy", "copy image to buffer", image_bytes(image, region), false);
}

HOOK(55, int32_t, buffer_to_image, handle queue, handle buffer, handle image, size_t offset,
     const size_t *origin, const size_t *region, EVENTS)
{
    ENQUEUE(buffer_to_image, buffer, image, offset, origin, region);
    return RECORD("copy", "copy buffer to image", image_bytes(image, region), false);
}

HOOK(103, int32_t, fill_image, handle queue, handle image, const void *colour, const size_t *origin,
     const size_t *region, EVENTS)
{
    ENQUEUE(fill_image, image, colour, origin, region);
    return RECORD("fill", "fill image", image_bytes(image, region), false);
}

HOOK(56, void *, map_buffer, handle queue, handle buffer, uint32_t blocks, word flags,
     size_t offset, size_t size, EVENTS, int32_t *error)
{
    handle own;
    bool is_seen = is_recording;
    struct record record = begun();
    void *mapped = next_map_buffer(queue, buffer, blocks, flags, offset, size, waits, wait_list,
                                   event || !is_seen ? event : &own, error);
    record.after = now();
    if (mapped && is_seen)
        RECORD("map", "map buffer", size, blocks);
    return mapped;
}

HOOK(57, void *, map_image, handle queue, handle image, uint32_t blocks, word flags,
     const size_t *origin, const size_t *region, size_t *row, size_t *slice, EVENTS, int32_t *error)
{
    handle own;
    bool is_seen = is_recording;
    struct record record = begun();
    void *mapped = next_map_image(queue, image, blocks, flags, origin, region, row, slice, waits,
                                  wait_list, event || !is_seen ? event : &own, error);
    record.after = now();
    if (mapped && is_seen)
        RECORD("map", "map image", image_bytes(image, region), blocks);
    return mapped;
}

HOOK(58, int32_t, unmap, handle queue, handle memory, void *mapped, EVENTS)
{
    ENQUEUE(unmap, memory, mapped);
    return RECORD("map", "unmap", 0, false);
}

HOOK(104, int32_t, migrate, handle queue, uint32_t count, const handle *memories, word flags,
     EVENTS)
{
    ENQUEUE(migrate, count, memories, flags);
    word size = 0;
    while (count--)
        size += ASK(size_t, GET_MEM_OBJECT_INFO, memories[count], MEM_SIZE);
    return RECORD("copy", "migrate mem objects", size, false);
}

static const char *direction(const void *to, const void *from)
{
    bool arrives = is_on_device(to), leaves = is_on_device(from);
    return arrives == leaves ? "copy" : arrives ? "upload" : "download";
}

#define POINTER_COPY(slot, name, title)                                                  \
    HOOK(slot, int32_t, name, handle queue, uint32_t blocks, void *to, const void *from, \
         size_t size, EVENTS)                                                            \
    {                                                                                    \
        const char *kind = direction(to, from);                                          \
        struct host_data data = described(*kind == 'u' ? from : NULL, size, true);       \
        ENQUEUE(name, blocks, to, from, size);                                           \
        record.host = *kind == 'd' ? described(to, blocks ? size : 0, false) : data;     \
        return RECORD(kind, title, size, blocks);                                        \
    }
POINTER_COPY(ENQUEUE_SVM_MEMCPY, svm_copy, "svm memcpy")
POINTER_COPY(USM_MEMCPY, usm_copy, "usm memcpy")

#define POINTER_FILL(slot, name, title)                                                         \
    HOOK(slot, int32_t, name, handle queue, void *to, const void *pattern, size_t pattern_size, \
         size_t size, EVENTS)                                                                   \
    {                                                                                           \
        ENQUEUE(name, to, pattern, pattern_size, size);                                         \
        return RECORD("fill", title, size, false);                                              \
    }
POINTER_FILL(130, svm_fill, "svm memfill")
POINTER_FILL(USM_FILL, usm_fill, "usm memfill")

HOOK(USM_MEMSET, int32_t, usm_memset, handle queue, void *to, int32_t value, size_t size, EVENTS)
{
    ENQUEUE(usm_memset, to, value, size);
    return RECORD("fill", "usm memset", size, false);
}

HOOK(131, int32_t, svm_map, handle queue, uint32_t blocks, word flags, void *svm, size_t size,
     EVENTS)
{
    ENQUEUE(svm_map, blocks, flags, svm, size);
    return RECORD("map", "svm map", size, blocks);
}

HOOK(132, int32_t, svm_unmap, handle queue, void *svm, EVENTS)
{
    ENQUEUE(svm_unmap, svm);
    return RECORD("map", "svm unmap", 0, false);
}

// A marker or a barrier is no span, but what waits for it waits for all that it does.
static int32_t marked(int32_t status, handle queue, EVENTS)
{
    if (is_recording && !status && (event || waits)) {
        struct record record = {"marker", .queue = number_of(queue),
                                .event = event ? *event : NULL};
        add_record(&record);
        add_waits(record, waits, wait_list);
    }
    return status;
}

HOOK(62, int32_t, old_marker, handle queue, handle *event)
{
    return marked(next_old_marker(queue, event), queue, 0, NULL, event);
}

HOOK(105, int32_t, marker, handle queue, EVENTS)
{
    return marked(next_marker(queue, waits, wait_list, event), queue, waits, wait_list, event);
}

HOOK(106, int32_t, barrier, handle queue, EVENTS)
{
    return marked(next_barrier(queue, waits, wait_list, event), queue, waits, wait_list, event);
}

// Its handle may be that of an earlier command's event.
HOOK(84, handle, user_event, handle context, int32_t *error)
{
    handle event = next_user_event(context, error);
    if (is_recording && event)
        add_record(&(struct record){"marker", .event = event});
    return event;
}

static int32_t waited(const char *name, word start, int32_t status)
{
    add_phase("wait", name, start, 0);
    harvest();
    return status;
}

HOOK(47, int32_t, finish_queue, handle queue)
{
    word start = now();
    return waited("clFinish", start, next_finish_queue(queue));
}

HOOK(41, int32_t, wait_for_events, uint32_t count, const handle *events)
{
    word start = now();
    return waited("clWaitForEvents", start, next_wait_for_events(count, events));
}

// A program may poll, and never wait.
HOOK(42, int32_t, event_info, handle event, uint32_t key, size_t room, void *answer, size_t *size)
{
    int32_t status = next_event_info(event, key, room, answer, size);
    if (!status && answer && key == EVENT_COMMAND_EXECUTION_STATUS &&
        *(int32_t *)answer <= COMPLETE)
        harvest();
    return status;
}
