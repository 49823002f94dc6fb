// For jobs: reading a memory before a step and after it, and keeping what the limit has room for.
//
// Past the limit a memory is still read. Its digest then shows whether anything but the steps has
// written it, and its latest contents are kept in one place, which each step overwrites.
#include "layer.h"

static struct {
    uint32_t log_number;
    word bytes;
    bool has_gap;  // the chain lacks some data, so only first launches are still worth reading
} saved;

static void image_sizes(handle image, size_t sizes[3])
{
    int count = 0;
    for (int i = 0; i < 4; i++)
        if (count < 3 && (sizes[count] = ASK(size_t, GET_IMAGE_INFO, image, IMAGE_WIDTH + i)))
            count++;
    while (count < 3)
        sizes[count++] = 1;
}

// For a pointer that is in no allocation, the view's sort is UNSET.
struct view view_of(enum sort sort, const void *given)
{
    handle object = (handle)given;
    struct view view = {sort, object, object};
    if (sort == POINTER) {
        struct allocation own = allocation_at(object);
        view = (struct view){own.start ? POINTER : UNSET, (handle)own.start, (handle)own.start,
                             own.serial, .is_usm = own.is_usm};
        view.size = view.whole_size = own.end - own.start;
        view.offset = (char *)object - own.start;
        LOCKED;
        struct memory *memory = memory_of(view.object);
        if (memory->serial != own.serial)
            *memory = (struct memory){POINTER, 0, own.serial};
        return view;
    }
    view.is_read_only = ASK(word, GET_MEM_OBJECT_INFO, object, MEM_FLAGS) & MEM_READ_ONLY;
    if (sort == IMAGE) {
        size_t sizes[3];
        image_sizes(object, sizes);
        view.size = view.whole_size = sizes[0] * sizes[1] * sizes[2] *
                                      ASK(size_t, GET_IMAGE_INFO, object, IMAGE_ELEMENT_SIZE);
    } else {
        view.whole = ASK(handle, GET_MEM_OBJECT_INFO, object, MEM_ASSOCIATED_MEMOBJECT) ?: object;
        view.origin = ASK(size_t, GET_MEM_OBJECT_INFO, object, MEM_OFFSET);
        view.size = ASK(size_t, GET_MEM_OBJECT_INFO, object, MEM_SIZE);
        view.whole_size = ASK(size_t, GET_MEM_OBJECT_INFO, view.whole, MEM_SIZE);
    }
    word fresh = new_serial();  // for one that was made in a way that the layer does not see
    LOCKED;
    struct memory *whole = memory_of(view.whole);
    view.serial = whole->serial = whole->serial ?: fresh;
    return view;
}

// `start` is counted from the kernel's pointer. A part that is out of range has the sort UNSET.
struct view part_of(struct view view, size_t start, size_t size)
{
    view.start = view.offset + start;
    if (view.start > view.size || size > view.size - view.start)
        view.sort = UNSET;
    view.size = size;
    view.offset = 0;
    return view;
}

void print_region(FILE *file, const struct view *view)
{
    size_t start = view->origin + view->start;
    fprintf(file, "\"region\":[%llu,%zu,%zu,%zu]", view->serial, view->whole_size, start,
            start + view->size);
}

void mark_written(const struct view *view, bool by_host)
{
    LOCKED;
    struct history *whole = &memory_of(view->whole)->history;
    ++*(by_host ? &whole->uploads : &whole->steps);
}

static int32_t read_now(const struct view *view, void *host, struct order order)
{
    typedef handle create(handle, word, size_t, void *, int32_t *);
    typedef int32_t copy_buffer(handle, handle, handle, size_t, size_t, size_t, EVENTS);
    typedef int32_t copy_image(handle, handle, handle, size_t *, size_t *, size_t, EVENTS);
    typedef int32_t read_buffer(handle, handle, uint32_t, size_t, size_t, void *, EVENTS);
    typedef int32_t read_image(handle, handle, uint32_t, size_t *, size_t *, size_t, size_t, void *,
                               EVENTS);
    typedef int32_t read_pointer(handle, uint32_t, void *, const void *, size_t, EVENTS);
#define AFTER order.waits, order.wait_list
    handle queue = order.queue, object = view->object, copied;
    for (uint32_t i = 0; i < order.waits && order.wait_list; i++) {
        handle other = ASK(handle, GET_EVENT_INFO, order.wait_list[i], EVENT_COMMAND_QUEUE);
        if (other)
            tell(FLUSH, other);
    }
    if (view->sort == POINTER)
        return ((read_pointer *)driver[view->is_usm ? USM_MEMCPY : ENQUEUE_SVM_MEMCPY])(
            queue, true, host, (char *)object + view->start, view->size, AFTER, NULL);
    bool is_hidden = ASK(word, GET_MEM_OBJECT_INFO, object, MEM_FLAGS) &
                     (MEM_HOST_WRITE_ONLY | MEM_HOST_NO_ACCESS);
    if (view->sort == BUFFER && !is_hidden)
        return ((read_buffer *)driver[ENQUEUE_READ_BUFFER])(queue, object, true, view->start,
                                                            view->size, host, AFTER, NULL);
    size_t origin[3] = {0}, sizes[3];
    if (view->sort == IMAGE)
        image_sizes(object, sizes);
    if (!is_hidden && view->size == view->whole_size)
        return ((read_image *)driver[ENQUEUE_READ_IMAGE])(queue, object, true, origin, sizes, 0, 0,
                                                          host, AFTER, NULL);
    int32_t status;
    struct view twin = {BUFFER, .start = view->sort == IMAGE ? view->start : 0, .size = view->size};
    twin.object = ((create *)driver[CREATE_BUFFER])(
        ASK(handle, GET_MEM_OBJECT_INFO, object, MEM_CONTEXT), 0,
        view->sort == IMAGE ? view->whole_size : view->size, NULL, &status);
    if (status)
        return status;
    status = view->sort == IMAGE
                 ? ((copy_image *)driver[ENQUEUE_COPY_IMAGE_TO_BUFFER])(
                       queue, object, twin.object, origin, sizes, 0, AFTER, &copied)
                 : ((copy_buffer *)driver[ENQUEUE_COPY_BUFFER])(
                       queue, object, twin.object, view->start, 0, view->size, AFTER, &copied);
    if (!status) {
        status = read_now(&twin, host, (struct order){queue, 1, &copied});
        tell(RELEASE_EVENT, copied);
    }
    tell(RELEASE_MEM_OBJECT, twin.object);
    return status;
}

// Its contents, which the caller frees, or null.
void *contents_of(const struct view *view, struct order order)
{
    void *host = malloc(view->size + 1);
    if (host && !read_now(view, host, order))
        return host;
    free(host);
    return NULL;
}

static bool is_worth_reading(const struct view *view, enum need need)
{
    LOCKED;
    if (saved.log_number != log_number)
        saved = (typeof(saved)){log_number};
    return view->size <= snapshot_limit && (!saved.has_gap || need == FOR_A_FIRST_LAUNCH);
}

static bool has_room(size_t size, int quarters)
{
    return saved.bytes + size <= snapshot_limit / 4 * quarters;
}

// Returns the snapshot's offset, or 0 if it has no room. Equal ones are kept once.
static word kept(const void *host, size_t size, word hash, int quarters)  // under the lock
{
    struct memo *memo = find(SNAPSHOT, hash);
    if (memo || !has_room(size, quarters))
        return memo ? memo->value : 0;
    saved.bytes += size;
    return find_or_add(SNAPSHOT, hash)->value = written(0, host, size);
}

static bool holds_pointers(void *const *words, size_t size)
{
    for (size_t i = 0; i < size / sizeof *words; i++)
        if (may_be_allocated(words[i]) && allocation_at(words[i]).start)
            return true;
    return false;
}

// Prints the view with its snapshot, or with the reason that it has none, which may be given.
void print_before(FILE *file, struct view *view, struct order order, enum need need,
                  const char *lack)
{
    word start = now();
    int has_changed = -1;
    lack = lack ?: is_worth_reading(view, need) ? NULL : "limit";
    void *host = lack ? NULL : contents_of(view, order);
    if (host) {
        view->hash = hash_of(host, view->size);
        LOCKED;
        struct history *own = &memory_of(view->object)->history;
        struct history *whole = &memory_of(view->whole)->history;
        if (need != FOR_A_COPY && own->hash && own->steps_hashed == whole->steps)
            has_changed = own->hash != view->hash;
        bool is_needed = has_changed < 0 ? own->uploads_saved != whole->uploads : has_changed;
        int quarters = need == FOR_A_FIRST_LAUNCH ? 4 : is_needed ? 3 : 2;
        view->snapshot = kept(host, view->size, view->hash, quarters);
        saved.has_gap |= is_needed && !view->snapshot;
        if (need != FOR_A_COPY && (view->snapshot || !is_needed))
            own->uploads_saved = whole->uploads;
    }
    lack = lack ?: !host ? "driver" : view->snapshot ? "" : "limit";
    fprintf(file,
            "{\"snapshot\":%llu,\"lack\":\"%s\",\"has_changed\":%d,\"holds_pointers\":%d,"
            "\"offset\":%zu,",
            view->snapshot, lack, has_changed, view->snapshot && holds_pointers(host, view->size),
            view->offset);
    if (view->sort == IMAGE && need != FOR_A_COPY) {
        size_t sizes[3];
        uint32_t format[2] = {0};
        image_sizes(view->object, sizes);
        ask(GET_IMAGE_INFO, view->object, IMAGE_FORMAT, sizeof format, format, NULL);
        fprintf(file, "\"image\":[%u,%u,%u,%zu,%zu,%zu],",
                ASK(uint32_t, GET_MEM_OBJECT_INFO, view->object, MEM_TYPE), format[0], format[1],
                sizes[0], sizes[1], sizes[2]);
    }
    print_region(file, view);
    fputs("}", file);
    if (host)
        add_phase("work", "the lab's snapshots", start, 0);
    free(host);
}

// Prints the offset of its contents after a step, or 0. Call `mark_written` for all views first.
void print_after(FILE *file, const struct view *view, struct order order, enum need need)
{
    word start = now(), hash = view->hash, result = view->snapshot;
    bool is_same = view->is_read_only && need != FOR_A_COPY;
    void *host = hash && !is_same ? contents_of(view, order) : NULL;
    if (!is_same)
        result = 0, hash = host ? hash_of(host, view->size) : 0;
    {
        LOCKED;
        struct history *own = &memory_of(view->object)->history;
        if (host)
            result = kept(host, view->size, hash, need == FOR_A_FIRST_LAUNCH ? 4 : 2);
        if (host && !result && need != FOR_A_COPY &&
            (own->last_result || has_room(view->size, 3))) {
            saved.bytes += own->last_result ? 0 : view->size;
            own->last_result = written(own->last_result, host, view->size);
            fputs("-", file);  // only the last step that gives this place has it
            result = own->last_result;
        }
        if (need != FOR_A_COPY) {
            own->hash = hash;
            own->steps_hashed = memory_of(view->whole)->history.steps;
        }
    }
    fprintf(file, "%llu", result);
    if (host)
        add_phase("work", "the lab's snapshots", start, 0);
    free(host);
}
