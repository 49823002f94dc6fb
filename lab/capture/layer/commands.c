// The stand-ins for the calls that enqueue a command, or wait for one.
#include "layer.h"

#define PURPOSE FOR_TIMELINE
#define SAMPLED_WORDS 256
#define MOST_CONTENTS 10000

// These two make up the body of an enqueue. Between them, `record` can be filled in.
#define ENQUEUE(name, ...)                                                                    \
    handle own;                                                                               \
    struct record record = {.before = now()};                                                 \
    int32_t status = next_##name(queue, __VA_ARGS__, waits, wait_list, event ? event : &own); \
    record.after = now();                                                                     \
    if (status)                                                                               \
    return status
#define RECORD(kind, name, size, blocks) \
    finish(queue, &record, kind, name, size, blocks, event ? *event : own, event)

static int32_t finish(handle queue, struct record *record, const char *kind, const char *name,
                      word bytes, bool blocks, handle event, bool is_programs)
{
    strncpy(record->kind, kind, sizeof record->kind);
    record->name = name ? stored_text(name) : record->name;
    record->bytes = bytes;
    add_command(queue, *record, event, is_programs);
    if (blocks)
        harvest();
    return 0;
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
    static int content_count;
    struct host_data data = {(word)host};
    if (!host || !size || is_svm(host))
        return data;
    word words[2 * SAMPLED_WORDS + 2] = {size}, count = 1, uploads;
    size_t tail = size < 8 ? size : 8;
    for (size_t i = 0; i < size / 8; i += size / 8 / SAMPLED_WORDS | 1)
        words[count++] = word_at(host, 8 * i);
    memcpy(&words[count++], (const char *)host + size - tail, tail);
    data.sample = hash_of(words, count * sizeof *words) | 1;
    {
        LOCKED;
        if (!is_upload || !(find(CONTENT, data.sample) || content_count++ < MOST_CONTENTS))
            return data;
        uploads = find_or_add(CONTENT, data.sample)->value++;
    }
    data.has_sum = __builtin_popcountll(uploads) == 1;
    for (size_t at = 0; data.has_sum && at + 8 <= size; at += 8)
        data.sum += word_at(host, at);
    return data;
}

HOOK(59, int32_t, launch, handle queue, handle kernel, uint32_t dimensions, const size_t *offset,
     const size_t *global, const size_t *local, EVENTS)
{
    ENQUEUE(launch, kernel, dimensions, offset, global, local);
    record.name = stored_answer(GET_KERNEL_INFO, kernel, KERNEL_FUNCTION_NAME);
    for (uint32_t d = 0; d < dimensions && d < 3 && global; d++) {
        record.sizes[0][d] = global[d];
        record.sizes[1][d] = local ? local[d] : 0;
    }
    return RECORD("kernel", NULL, 0, false);
}

HOOK(60, int32_t, task, handle queue, handle kernel, EVENTS)
{
    ENQUEUE(task, kernel);
    record.name = stored_answer(GET_KERNEL_INFO, kernel, KERNEL_FUNCTION_NAME);
    record.sizes[0][0] = record.sizes[1][0] = 1;
    return RECORD("kernel", NULL, 0, false);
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
    bool fits = size <= ASK(size_t, GET_MEM_OBJECT_INFO, buffer, MEM_SIZE);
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
    struct record record = {.before = now()};
    void *mapped = next_map_buffer(queue, buffer, blocks, flags, offset, size, waits, wait_list,
                                   event ? event : &own, error);
    record.after = now();
    if (mapped)
        RECORD("map", "map buffer", size, blocks);
    return mapped;
}

HOOK(57, void *, map_image, handle queue, handle image, uint32_t blocks, word flags,
     const size_t *origin, const size_t *region, size_t *row, size_t *slice, EVENTS, int32_t *error)
{
    handle own;
    struct record record = {.before = now()};
    void *mapped = next_map_image(queue, image, blocks, flags, origin, region, row, slice, waits,
                                  wait_list, event ? event : &own, error);
    record.after = now();
    if (mapped)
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

HOOK(129, int32_t, svm_copy, handle queue, uint32_t blocks, void *to, const void *from, size_t size,
     EVENTS)
{
    bool is_upload = is_svm(to) && !is_svm(from), is_download = is_svm(from) && !is_svm(to);
    struct host_data data = described(is_upload ? from : NULL, size, true);
    ENQUEUE(svm_copy, blocks, to, from, size);
    record.host = is_download ? described(to, blocks ? size : 0, false) : data;
    const char *kind = is_upload ? "upload" : is_download ? "download" : "copy";
    return RECORD(kind, "svm memcpy", size, blocks);
}

HOOK(130, int32_t, svm_fill, handle queue, void *svm, const void *pattern, size_t pattern_size,
     size_t size, EVENTS)
{
    ENQUEUE(svm_fill, svm, pattern, pattern_size, size);
    return RECORD("fill", "svm memfill", size, false);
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

HOOK(11, int32_t, release_queue, handle queue)
{
    harvest();
    return next_release_queue(queue);
}
