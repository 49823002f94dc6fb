// Keeping what the program reads back, so that a run with variants can be held against one without.
#include "layer.h"

#define PURPOSE FOR_READS

// The layer reads the bytes for itself, since the program's own read may end much later.
static void note_read(struct view view, handle queue, uint32_t waits, const handle *wait_list)
{
    static word kept_bytes;
    struct order order = {queue, waits, wait_list};
    if (!view.sort || !view.size || !queue)
        return;
    void *host = why_not_wait(order) ? NULL : contents_of(&view, order);
    bool has_room =
        host && __atomic_add_fetch(&kept_bytes, view.size, __ATOMIC_RELAXED) <= read_limit;
    struct note note;
    begin_note(&note, "read");
    fprintf(note.file, "\"digest\":%llu,\"data\":%llu,", host ? hash_of(host, view.size) : 0,
            has_room ? stored(host, view.size) : 0);
    print_region(note.file, &view);
    end_note(&note);
    free(host);
}

#define NOTE_WHOLE(is_read, sort, object) \
    if ((is_read) && (object))            \
    note_read(view_of(sort, object), queue, waits, wait_list)
#define NOTE_PART(is_read, sort, object, start, size) \
    if ((is_read) && (object))                        \
    note_read(part_of(view_of(sort, object), start, size), queue, waits, wait_list)
#define PASS_ON(name, ...) next_##name(queue, __VA_ARGS__, waits, wait_list, event)

HOOK(ENQUEUE_READ_BUFFER, int32_t, read_buffer, handle queue, handle buffer, uint32_t blocks,
     size_t offset, size_t size, void *host, EVENTS)
{
    NOTE_PART(true, BUFFER, buffer, offset, size);
    return PASS_ON(read_buffer, buffer, blocks, offset, size, host);
}

HOOK(86, int32_t, read_rect, handle queue, handle buffer, uint32_t blocks, RECTANGLE, void *host,
     EVENTS)
{
    NOTE_WHOLE(true, BUFFER, buffer);
    return PASS_ON(read_rect, buffer, blocks, THE_RECTANGLE, host);
}

HOOK(ENQUEUE_READ_IMAGE, int32_t, read_image, handle queue, handle image, uint32_t blocks,
     const size_t *origin, const size_t *region, size_t row, size_t slice, void *host, EVENTS)
{
    NOTE_WHOLE(true, IMAGE, image);
    return PASS_ON(read_image, image, blocks, origin, region, row, slice, host);
}

HOOK(56, void *, map_buffer, handle queue, handle buffer, uint32_t blocks, word flags,
     size_t offset, size_t size, EVENTS, int32_t *error)
{
    NOTE_PART(flags & MAP_READ, BUFFER, buffer, offset, size);
    return next_map_buffer(queue, buffer, blocks, flags, offset, size, waits, wait_list, event,
                           error);
}

HOOK(57, void *, map_image, handle queue, handle image, uint32_t blocks, word flags,
     const size_t *origin, const size_t *region, size_t *row, size_t *slice, EVENTS, int32_t *error)
{
    NOTE_WHOLE(flags & MAP_READ, IMAGE, image);
    return next_map_image(queue, image, blocks, flags, origin, region, row, slice, waits, wait_list,
                          event, error);
}

HOOK(131, int32_t, svm_map, handle queue, uint32_t blocks, word flags, void *svm, size_t size,
     EVENTS)
{
    NOTE_PART(flags & MAP_READ, POINTER, svm, 0, size);
    return PASS_ON(svm_map, blocks, flags, svm, size);
}

#define POINTER_COPY(slot, name)                                                         \
    HOOK(slot, int32_t, name, handle queue, uint32_t blocks, void *to, const void *from, \
         size_t size, EVENTS)                                                            \
    {                                                                                    \
        struct allocation target = allocation_at(to);                                    \
        NOTE_PART(!target.start || target.is_on_host, POINTER, from, 0, size);           \
        return PASS_ON(name, blocks, to, from, size);                                    \
    }
POINTER_COPY(ENQUEUE_SVM_MEMCPY, svm_copy)
POINTER_COPY(USM_MEMCPY, usm_copy)
