// For --jobs: each launch's arguments and its buffers' contents, and what changes them in between.
// snapshots.py does the same for pyopencl, and journal.py gives the rules.
#include "layer.h"

#define PURPOSE FOR_JOBS

struct argument {
    enum sort sort;
    word value;
};  // an offset in the data, a size or a handle

// Of a buffer or a sub-buffer. Each change to a buffer gives it a new version.
struct memory {
    word version, version_saved;
};

static word versions, saved_bytes;
static int open_user_events;

static struct memory *memory_of(handle buffer)  // under the lock
{
    struct memo *memo = find_or_add(MEMORY, (word)buffer);
    return memo->more = memo->more ? memo->more : calloc(1, sizeof(struct memory));
}

static handle whole_of(handle buffer)
{
    handle parent = ASK(handle, GET_MEM_OBJECT_INFO, buffer, MEM_ASSOCIATED_MEMOBJECT);
    return parent ? parent : buffer;
}

static size_t size_of(handle buffer) { return ASK(size_t, GET_MEM_OBJECT_INFO, buffer, MEM_SIZE); }

static void print_region(FILE *file, handle buffer, size_t offset, size_t size)
{
    handle whole = whole_of(buffer);
    offset += ASK(size_t, GET_MEM_OBJECT_INFO, buffer, MEM_OFFSET);
    fprintf(file, "[%llu,%zu,%zu,%zu]", (word)whole, size_of(whole), offset, offset + size);
}

static int32_t changed(int32_t status, const char *what, handle buffer, size_t offset, size_t size)
{
    if (status)
        return status;
    struct note note;
    begin_note(&note, what);
    fputs("\"target\":", note.file);
    print_region(note.file, buffer, offset, size);
    end_note(&note);
    handle whole = whole_of(buffer);
    LOCKED;
    memory_of(whole)->version = ++versions;
    return 0;
}

// An argument is only bytes, so the layer must remember which are the handles of what.
handle made(enum sort sort, handle object)
{
    changed(!object || sort != BUFFER, "made", object, 0, 0);
    LOCKED;
    find_or_add(MEMORY, (word)object)->value = object ? sort : UNSET;
    return object;
}

static enum sort sort_of(handle candidate)
{
    LOCKED;
    struct memo *memo = find(MEMORY, (word)candidate);
    return memo ? memo->value : UNSET;
}

HOOK(14, handle, buffer, handle context, word flags, size_t size, void *host, int32_t *error)
{
    return made(BUFFER, next_buffer(context, flags, size, host, error));
}

HOOK(146, handle, buffer_with, handle context, const word *properties, word flags, size_t size,
     void *host, int32_t *error)
{
    return made(BUFFER, next_buffer_with(context, properties, flags, size, host, error));
}

HOOK(82, handle, sub_buffer, handle whole, word flags, uint32_t type, const void *region,
     int32_t *error)
{
    handle part = next_sub_buffer(whole, flags, type, region, error);
    LOCKED;
    if (part) {
        memory_of(part)->version_saved = 0;
        find(MEMORY, (word)part)->value = BUFFER;
    }
    return part;
}

HOOK(22, handle, sampler, handle context, uint32_t is_normal, uint32_t addressing, uint32_t filter,
     int32_t *error)
{
    return made(SAMPLER, next_sampler(context, is_normal, addressing, filter, error));
}

HOOK(133, handle, sampler_with, handle context, const word *properties, int32_t *error)
{
    return made(SAMPLER, next_sampler_with(context, properties, error));
}

HOOK(49, int32_t, write_buffer, handle queue, handle buffer, uint32_t blocks, size_t offset,
     size_t size, const void *host, EVENTS)
{
    int32_t status =
        next_write_buffer(queue, buffer, blocks, offset, size, host, waits, wait_list, event);
    return changed(status, "changed", buffer, offset, size);
}

static int32_t all_changed(int32_t status, handle buffer)
{
    return changed(status, "changed", buffer, 0, status ? 0 : size_of(buffer));
}

HOOK(87, int32_t, write_rect, handle queue, handle to, uint32_t blocks, RECTANGLE, const void *host,
     EVENTS)
{
    return all_changed(
        next_write_rect(queue, to, blocks, THE_RECTANGLE, host, waits, wait_list, event), to);
}

HOOK(88, int32_t, copy_rect, handle queue, handle from, handle to, RECTANGLE, EVENTS)
{
    return all_changed(next_copy_rect(queue, from, to, THE_RECTANGLE, waits, wait_list, event), to);
}

HOOK(54, int32_t, from_image, handle queue, handle image, handle to, const size_t *origin,
     const size_t *region, size_t offset, EVENTS)
{
    return all_changed(
        next_from_image(queue, image, to, origin, region, offset, waits, wait_list, event), to);
}

HOOK(56, void *, map_buffer, handle queue, handle buffer, uint32_t blocks, word flags,
     size_t offset, size_t size, EVENTS, int32_t *error)
{
    void *mapped =
        next_map_buffer(queue, buffer, blocks, flags, offset, size, waits, wait_list, event, error);
    changed(!mapped || flags == MAP_READ, "changed", buffer, offset, size);
    return mapped;
}

HOOK(102, int32_t, fill_buffer, handle queue, handle buffer, const void *pattern,
     size_t pattern_size, size_t offset, size_t size, EVENTS)
{
    int32_t status = next_fill_buffer(queue, buffer, pattern, pattern_size, offset, size, waits,
                                      wait_list, event);
    if (!status) {
        struct note note;
        begin_note(&note, "fill");
        fprintf(note.file,
                "\"pattern\":%llu,\"target\":", stored(TEXT, pattern, pattern_size, NULL));
        print_region(note.file, buffer, offset, size);
        end_note(&note);
    }
    return status;
}

HOOK(84, handle, user_event, handle context, int32_t *error)
{
    handle event = next_user_event(context, error);
    __atomic_add_fetch(&open_user_events, !!event, __ATOMIC_SEQ_CST);
    return event;
}

HOOK(85, int32_t, set_user_event, handle event, int32_t value)
{
    int32_t status = next_set_user_event(event, value);
    __atomic_sub_fetch(&open_user_events, !status, __ATOMIC_SEQ_CST);
    return status;
}

static int32_t read_now(handle queue, handle buffer, size_t offset, size_t size, void *host,
                        uint32_t waits, const handle *wait_list)
{
    typedef handle create(handle, word, size_t, void *, int32_t *);
    typedef int32_t copy(handle, handle, handle, size_t, size_t, size_t, EVENTS);
    typedef int32_t read(handle, handle, uint32_t, size_t, size_t, void *, EVENTS);
    for (uint32_t i = 0; i < waits && wait_list; i++) {
        handle other = ASK(handle, GET_EVENT_INFO, wait_list[i], EVENT_COMMAND_QUEUE);
        if (other)
            tell(FLUSH, other);
    }
    if (!(ASK(word, GET_MEM_OBJECT_INFO, buffer, MEM_FLAGS) &
          (MEM_HOST_WRITE_ONLY | MEM_HOST_NO_ACCESS)))
        return ((read *)driver[ENQUEUE_READ_BUFFER])(queue, buffer, true, offset, size, host, waits,
                                                     wait_list, NULL);
    int32_t status;
    handle context = ASK(handle, GET_MEM_OBJECT_INFO, buffer, MEM_CONTEXT), copied;
    handle twin = ((create *)driver[CREATE_BUFFER])(context, 0, size, NULL, &status);
    if (status)
        return status;
    status = ((copy *)driver[ENQUEUE_COPY_BUFFER])(queue, buffer, twin, offset, 0, size, waits,
                                                   wait_list, &copied);
    if (!status) {
        status = read_now(queue, twin, 0, size, host, 1, &copied);
        tell(RELEASE_EVENT, copied);
    }
    tell(RELEASE_MEM_OBJECT, twin);
    return status;
}

// Prints a region with its snapshot, or with the reason that it has none.
static void print_view(FILE *file, handle queue, handle buffer, size_t offset, size_t size,
                       bool is_first_launch, uint32_t waits, const handle *wait_list)
{
    const char *setting = getenv("SPLITLAB_SNAPSHOT_LIMIT"), *lack = NULL;
    word limit = setting ? strtoull(setting, NULL, 10) : 0, snapshot = 0, start = now(), version;
    handle whole = whole_of(buffer);
    {
        LOCKED;
        version = memory_of(whole)->version;
        bool is_needed = memory_of(buffer)->version_saved != version;
        if (saved_bytes + size > limit / 4 * (is_first_launch ? 4 : is_needed ? 3 : 2))
            lack = "limit";
    }
    if (__atomic_load_n(&open_user_events, __ATOMIC_SEQ_CST) > 0)
        lack = "user event";
    void *host = lack ? NULL : malloc(size);
    if (!lack && (!host || read_now(queue, buffer, offset, size, host, waits, wait_list)))
        lack = "driver";
    if (!lack) {
        bool is_new, is_all = size == size_of(buffer);
        snapshot = stored(SNAPSHOT, host, size, &is_new);
        add_phase("work", "the lab's snapshots", start, 0);
        LOCKED;
        saved_bytes += is_new * size;
        memory_of(buffer)->version_saved = is_all ? version : 0;
    }
    free(host);
    fprintf(file, "{\"snapshot\":%llu,\"lack\":\"%s\",\"region\":", snapshot, lack ? lack : "");
    print_region(file, buffer, offset, size);
    fputs("}", file);
}

// A command is noted before it is enqueued, since it may be the one that crashes the program.
static int32_t withdrawn_if(int32_t status)
{
    if (status)
        NOTE("withdrawn", "\"status\":%d", status);
    return status;
}

HOOK(50, int32_t, copy_buffer, handle queue, handle from, handle to, size_t from_offset,
     size_t to_offset, size_t size, EVENTS)
{
    struct note note;
    begin_note(&note, "copy");
    fputs("\"source\":", note.file);
    print_view(note.file, queue, from, from_offset, size, false, waits, wait_list);
    fputs(",\"target\":", note.file);
    print_region(note.file, to, to_offset, size);
    end_note(&note);
    return withdrawn_if(
        next_copy_buffer(queue, from, to, from_offset, to_offset, size, waits, wait_list, event));
}

// A kernel's memo has the count of its arguments, and an array of them.
static void set(handle kernel, uint32_t index, struct argument argument)
{
    LOCKED;
    struct memo *memo = find_or_add(KERNEL, (word)kernel);
    if (index >= memo->value)
        memo->more = realloc(memo->more, (index + 1) * sizeof argument);
    struct argument *arguments = memo->more;
    while (index >= memo->value)
        arguments[memo->value++] = (struct argument){UNSET};
    arguments[index] = argument;
}

static struct argument get(handle kernel, uint32_t index)
{
    LOCKED;
    struct memo *memo = find_or_add(KERNEL, (word)kernel);
    return index < memo->value ? ((struct argument *)memo->more)[index] : (struct argument){UNSET};
}

HOOK(38, int32_t, set_argument, handle kernel, uint32_t index, size_t size, const void *value)
{
    int32_t status = next_set_argument(kernel, index, size, value);
    handle candidate = NULL;
    if (status)
        return status;
    if (value && size == sizeof candidate)
        memcpy(&candidate, value, size);
    if (!value)
        set(kernel, index, (struct argument){LOCAL, size});
    else if (sort_of(candidate))
        set(kernel, index, (struct argument){sort_of(candidate), (word)candidate});
    else
        set(kernel, index, (struct argument){VALUE, stored(TEXT, value, size, NULL)});
    return 0;
}

HOOK(134, int32_t, set_svm_argument, handle kernel, uint32_t index, const void *pointer)
{
    int32_t status = next_set_svm_argument(kernel, index, pointer);
    if (!status)
        set(kernel, index, (struct argument){SVM});
    return status;
}

HOOK(137, handle, clone_kernel, handle original, int32_t *error)
{
    handle clone = next_clone_kernel(original, error);
    for (uint32_t i = clone ? ASK(uint32_t, GET_KERNEL_INFO, clone, KERNEL_NUM_ARGS) : 0; i--;)
        set(clone, i, get(original, i));
    return clone;
}

static void print_sizes(FILE *file, const char *key, uint32_t dimensions, const size_t *sizes)
{
    fprintf(file, ",\"%s\":[", key);
    for (uint32_t d = 0; d < dimensions && d < 3 && sizes; d++)
        fprintf(file, "%s%zu", d ? "," : "", sizes[d]);
    fputs("]", file);
}

static void note_launch(handle queue, handle kernel, uint32_t dimensions, const size_t *offset,
                        const size_t *global, const size_t *local, uint32_t waits,
                        const handle *wait_list)
{
    word name = stored_answer(GET_KERNEL_INFO, kernel, KERNEL_FUNCTION_NAME);
    word program = (word)ASK(handle, GET_KERNEL_INFO, kernel, KERNEL_PROGRAM);
    bool is_first;
    {
        LOCKED;
        is_first = !find_or_add(LAUNCHED, name)->value++;
    }
    struct note note;
    begin_note(&note, "launch");
    FILE *file = note.file;
    fprintf(file, "\"name\":%llu,\"program\":%llu,\"queue\":%u", name, program, number_of(queue));
    print_sizes(file, "global", dimensions, global);
    print_sizes(file, "local", dimensions, local);
    print_sizes(file, "offset", dimensions, offset);
    fputs(",\"args\":[", file);
    for (uint32_t i = 0, count = ASK(uint32_t, GET_KERNEL_INFO, kernel, KERNEL_NUM_ARGS); i < count;
         i++) {
        static const char *sorts[] = {"unset", "value", "local",  "buffer",
                                      "svm",   "image", "sampler"};
        struct argument argument = get(kernel, i);
        handle buffer = (handle)argument.value;
        fprintf(file, "%s[\"%s\",", i ? "," : "", sorts[argument.sort]);
        if (argument.sort == BUFFER)
            print_view(file, queue, buffer, 0, size_of(buffer), is_first, waits, wait_list);
        else
            fprintf(file, "%llu", argument.value);
        fputs("]", file);
    }
    fputs("]", file);
    end_note(&note);
}

HOOK(59, int32_t, launch, handle queue, handle kernel, uint32_t dimensions, const size_t *offset,
     const size_t *global, const size_t *local, EVENTS)
{
    note_launch(queue, kernel, dimensions, offset, global, local, waits, wait_list);
    return withdrawn_if(
        next_launch(queue, kernel, dimensions, offset, global, local, waits, wait_list, event));
}

HOOK(60, int32_t, task, handle queue, handle kernel, EVENTS)
{
    size_t one = 1;
    note_launch(queue, kernel, 1, NULL, &one, &one, waits, wait_list);
    return withdrawn_if(next_task(queue, kernel, waits, wait_list, event));
}
