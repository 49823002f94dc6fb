// For jobs: the stand-ins that note each launch, fill and copy, and what the host uploads.
// journal.py gives the rules.
#include "layer.h"

#include <unistd.h>

#define PURPOSE FOR_JOBS
#define MOST_POLLS 10000  // which take a second or two

static pthread_mutex_t stepping = PTHREAD_MUTEX_INITIALIZER;
static __thread int callbacks;  // that this thread is in
static struct {
    int open;
    bool may_hold_up;  // one is from this log, or a queue was seen to stand still
    uint32_t log_number;
} user_events;

static void count_user_events(int more, bool may_hold_up)
{
    LOCKED;
    user_events.may_hold_up =
        may_hold_up || (user_events.may_hold_up && user_events.log_number == log_number);
    user_events.log_number = log_number;
    user_events.may_hold_up &= (user_events.open += more) > 0;
}

HOOK(84, handle, user_event, handle context, int32_t *error)
{
    handle event = next_user_event(context, error);
    count_user_events(!!event, event);
    return event;
}

HOOK(85, int32_t, set_user_event, handle event, int32_t value)
{
    int32_t status = next_set_user_event(event, value);
    count_user_events(-!status, false);
    return status;
}

// One that an earlier capture or cell left unset most likely holds up nothing, which a marker
// shows.
static bool may_await_user_event(struct order order)
{
    count_user_events(0, false);
    if (user_events.may_hold_up || user_events.open <= 0)
        return user_events.may_hold_up;
    typedef int32_t mark(handle, EVENTS);
    handle marker;
    if (((mark *)driver[ENQUEUE_MARKER])(order.queue, order.waits, order.wait_list, &marker))
        return true;
    tell(FLUSH, order.queue);
    int polls = MOST_POLLS;
    while (ASK(int32_t, GET_EVENT_INFO, marker, EVENT_COMMAND_EXECUTION_STATUS) > COMPLETE &&
           --polls)
        usleep(100);
    tell(RELEASE_EVENT, marker);
    count_user_events(0, !polls);
    return !polls;
}

struct callback {
    void (*function)(handle, int32_t, void *);
    void *data;
};

static void call_back(handle event, int32_t status, void *given)
{
    struct callback callback = *(struct callback *)given;
    free(given);
    callbacks++;
    callback.function(event, status, callback.data);
    callbacks--;
}

HOOK(81, int32_t, set_callback, handle event, int32_t when, void *function, void *data)
{
    if (!function)
        return next_set_callback(event, when, function, data);
    struct callback *callback = malloc(sizeof *callback);
    *callback = (struct callback){function, data};
    return next_set_callback(event, when, call_back, callback);
}

// Waiting for a command's data could hang the program.
const char *why_not_wait(struct order order)
{
    return callbacks ? "callback" : may_await_user_event(order) ? "user event" : NULL;
}

// One step, from its note to its results. Steps that read take turns, so that no other's kernel
// shows in their snapshots.
struct step {
    struct note note;
    struct order order;
    enum need need;
    const char *lack;
    int count;
    struct view *views;
    handle own_event;
};

static void begin_step(struct step *step, const char *what, struct order order, enum need need,
                       const char *lack)
{
    *step = (struct step){.order = order, need, lack ?: why_not_wait(order)};
    if (!step->lack) {
        step_aside();
        pthread_mutex_lock(&stepping);
    }
    begin_note(&step->note, what);
}

static void take(struct step *step, struct view view)
{
    print_before(step->note.file, &view, step->order, step->need, step->lack);
    step->views = realloc(step->views, (step->count + 1) * sizeof view);
    step->views[step->count++] = view;
}

// The step was noted before it was enqueued, since it may be the one that crashes the program.
// Its views from `first` on are those that it may have written.
static int32_t end_step(struct step *step, int first, int32_t status, handle *event)
{
    begin_note(&step->note, status ? "withdrawn" : "results");
    fputs("\"results\":[", step->note.file);
    for (int i = first; i < step->count && !status; i++)
        mark_written(step->views + i, false);
    struct order after = {step->order.queue, 1, event ?: &step->own_event};
    for (int i = first; i < step->count && !status; i++) {
        fputs(i > first ? "," : "", step->note.file);
        print_after(step->note.file, step->views + i, after, step->need);
    }
    fputs("]", step->note.file);
    end_note(&step->note);
    if (!step->lack) {
        pthread_mutex_unlock(&stepping);
        step_back();
    }
    if (!status && !event)
        tell(RELEASE_EVENT, step->own_event);
    free(step->views);
    return status;
}

#define ORDER ((struct order){queue, waits, wait_list})
#define PASS_ON(name, ...) next_##name(queue, __VA_ARGS__, waits, wait_list, event)
#define PASS_ON_STEP(name, first, ...) \
    end_step(&step, first,             \
             next_##name(queue, __VA_ARGS__, waits, wait_list, event ?: &step.own_event), event)

// Launches

static void print_sizes(FILE *file, const char *key, uint32_t dimensions, const size_t *sizes)
{
    fprintf(file, ",\"%s\":[", key);
    for (uint32_t d = 0; d < dimensions && d < 3 && sizes; d++)
        fprintf(file, "%s%zu", d ? "," : "", sizes[d]);
    fputs("]", file);
}

// A SYCL kernel's name is part of its mangled one.
static bool is_wanted(handle kernel)
{
    char *name =
        wanted_kernels ? answer(GET_KERNEL_INFO, kernel, KERNEL_FUNCTION_NAME, NULL) : NULL;
    bool found = !name;
    for (const char *at = wanted_kernels, *end; !found && *at; at = end + !!*end) {
        end = strchrnul(at, '\n');
        found = strncmp(name, "_Z", 2) ? strlen(name) == end - at && !memcmp(name, at, end - at)
                                       : !!memmem(name, strlen(name), at, end - at);
    }
    free(name);
    return found;
}

// A value may hold pointers, as the struct does in which SYCL passes what a lambda captures.
static void print_value(struct step *step, struct argument argument)
{
    fprintf(step->note.file, "[\"value\",%llu", stored(argument.value, argument.size));
    for (size_t at = 0; at + sizeof(void *) <= argument.size; at += sizeof(void *)) {
        void *pointer = *(void **)((char *)argument.value + at);
        if (may_be_allocated(pointer) && allocation_at(pointer).start) {
            fprintf(step->note.file, ",[%zu,", at);
            take(step, view_of(POINTER, pointer));
            fputs("]", step->note.file);
        }
    }
}

static void print_argument(struct step *step, struct argument argument)
{
    FILE *file = step->note.file;
    bool is_memory = argument.sort == BUFFER || argument.sort == IMAGE || argument.sort == POINTER;
    struct view view = is_memory ? view_of(argument.sort, argument.value) : (struct view){UNSET};
    if (view.sort) {
        fputs("[\"view\",", file);
        take(step, view);
    } else if (argument.sort == VALUE) {
        print_value(step, argument);
    } else if (argument.sort == SAMPLER) {
        fputs("[\"sampler\"", file);
        for (int key = SAMPLER_NORMALIZED_COORDS; key <= SAMPLER_FILTER_MODE; key++)
            fprintf(file, ",%u", ASK(uint32_t, GET_SAMPLER_INFO, argument.value, key));
    } else {
        const char *sorts[] = {
            [UNSET] = "unset", [LOCAL] = "local", [PIPE] = "pipe", [POINTER] = "stray"};
        fprintf(file, "[\"%s\",%zu", sorts[argument.sort], argument.size);
    }
    fputs("]", file);
}

static void begin_launch(struct step *step, struct order order, handle handle, RANGE)
{
    struct kernel kernel = described_kernel(handle);
    bool is_first;
    {
        LOCKED;
        is_first = !find_or_add(LAUNCHED, kernel.build << 40 ^ kernel.name)->value++;
    }
    uint32_t queue = number_of(order.queue);
    begin_step(step, "launch", order, is_first ? FOR_A_FIRST_LAUNCH : FOR_A_LAUNCH,
               is_wanted(handle) ? NULL : "filter");
    FILE *file = step->note.file;
    fprintf(file, "\"name\":%llu,\"build\":%llu,\"queue\":%u", kernel.name, kernel.build, queue);
    print_sizes(file, "global", dimensions, global);
    print_sizes(file, "local", dimensions, local);
    print_sizes(file, "offset", dimensions, offset);
    fputs(",\"args\":[", file);
    uint32_t count = ASK(uint32_t, GET_KERNEL_INFO, handle, KERNEL_NUM_ARGS);
    for (uint32_t i = 0; i < count; i++) {
        fputs(i ? "," : "", file);
        print_argument(step, argument_of(handle, i));
    }
    fputs("]", file);
    end_note(&step->note);
}

HOOK(ENQUEUE_KERNEL, int32_t, launch, handle queue, handle kernel, RANGE, EVENTS)
{
    if (!snapshot_limit || !queue || !kernel)
        return PASS_ON(launch, kernel, THE_RANGE);
    struct step step;
    begin_launch(&step, ORDER, kernel, THE_RANGE);
    return PASS_ON_STEP(launch, 0, kernel, THE_RANGE);
}

HOOK(60, int32_t, task, handle queue, handle kernel, EVENTS)
{
    if (!snapshot_limit || !queue || !kernel)
        return PASS_ON(task, kernel);
    struct step step;
    begin_launch(&step, ORDER, kernel, 1, NULL, &(size_t){1}, &(size_t){1});
    return PASS_ON_STEP(task, 0, kernel);
}

// Uploads and fills

static int32_t noted(int32_t status, struct view view, const void *pattern, size_t pattern_size)
{
    if (status || !view.sort)
        return status;
    struct note note;
    begin_note(&note, pattern ? "fill" : "changed");
    fprintf(note.file, "\"pattern\":%llu,", pattern ? stored(pattern, pattern_size) : 0);
    print_region(note.file, &view);
    end_note(&note);
    mark_written(&view, !pattern);
    return 0;
}

#define PART(sort, object, start, size)                                       \
    (snapshot_limit && (object) ? part_of(view_of(sort, object), start, size) \
                                : (struct view){UNSET})

HOOK(49, int32_t, write_buffer, handle queue, handle buffer, uint32_t blocks, size_t offset,
     size_t size, const void *host, EVENTS)
{
    return noted(PASS_ON(write_buffer, buffer, blocks, offset, size, host),
                 PART(BUFFER, buffer, offset, size), NULL, 0);
}

HOOK(56, void *, map_buffer, handle queue, handle buffer, uint32_t blocks, word flags,
     size_t offset, size_t size, EVENTS, int32_t *error)
{
    void *mapped =
        next_map_buffer(queue, buffer, blocks, flags, offset, size, waits, wait_list, event, error);
    noted(!mapped || flags == MAP_READ, PART(BUFFER, buffer, offset, size), NULL, 0);
    return mapped;
}

HOOK(102, int32_t, fill_buffer, handle queue, handle buffer, const void *pattern,
     size_t pattern_size, size_t offset, size_t size, EVENTS)
{
    return noted(PASS_ON(fill_buffer, buffer, pattern, pattern_size, offset, size),
                 PART(BUFFER, buffer, offset, size), pattern, pattern_size);
}

#define POINTER_FILL(slot, name)                                                                 \
    HOOK(slot, int32_t, name, handle queue, void *to, const void *pattern, size_t pattern_size,  \
         size_t size, EVENTS)                                                                    \
    {                                                                                            \
        return noted(PASS_ON(name, to, pattern, pattern_size, size), PART(POINTER, to, 0, size), \
                     pattern, pattern_size);                                                     \
    }
POINTER_FILL(130, svm_fill)
POINTER_FILL(USM_FILL, usm_fill)

HOOK(USM_MEMSET, int32_t, usm_memset, handle queue, void *to, int32_t value, size_t size, EVENTS)
{
    return noted(PASS_ON(usm_memset, to, value, size), PART(POINTER, to, 0, size), &(char){value},
                 1);
}

// Copies. Each is of a rectangle of bytes, which may be a single row.

struct side {
    struct view view;  // from the rectangle's first byte to its last
    size_t row, slice;
};

static struct side side_of(struct view whole, const size_t *origin, const size_t *region,
                           size_t row, size_t slice)
{
    row = row ?: region[0];
    slice = slice ?: region[1] * row;
    size_t start = origin[0] + origin[1] * row + origin[2] * slice;
    size_t size = region[0] + (region[1] - 1) * row + (region[2] - 1) * slice;
    return (struct side){part_of(whole, start, size), row, slice};
}

static struct side side_of_image(handle image, const size_t *origin, const size_t *bytes)
{
    size_t pixel = ASK(size_t, GET_IMAGE_INFO, image, IMAGE_ELEMENT_SIZE);
    size_t row = pixel * ASK(size_t, GET_IMAGE_INFO, image, IMAGE_WIDTH);
    size_t rows = ASK(size_t, GET_IMAGE_INFO, image, IMAGE_WIDTH + 1)
                      ?: ASK(size_t, GET_IMAGE_INFO, image, IMAGE_WIDTH + 3) ?: 1;
    size_t first[] = {origin[0] * pixel, origin[1], origin[2]};
    return side_of(view_of(IMAGE, image), first, bytes, row, rows * row);
}

// Returns false, and notes nothing, for a copy that the driver is about to refuse.
static bool begin_copy(struct step *step, struct order order, struct side from, struct side to,
                       const size_t *region)
{
    size_t size = region[0] * region[1] * region[2];
    if (!order.queue || !from.view.sort || !to.view.sort || !size)
        return false;
    begin_step(step, "copy", order, FOR_A_COPY, NULL);
    FILE *file = step->note.file;
    fputs("\"source\":", file);
    take(step, from.view);
    fputs(",\"target\":", file);
    if (from.view.size == size && to.view.size == size) {
        fputs("{", file);
        print_region(file, &to.view);
        fputs("}", file);
        mark_written(&to.view, false);
    } else {
        take(step, to.view);
        fprintf(file, ",\"rectangle\":[[%zu,%zu,%zu],[%zu,%zu],[%zu,%zu]]", region[0], region[1],
                region[2], from.row, from.slice, to.row, to.slice);
    }
    end_note(&step->note);
    return true;
}

// The whole body of a copy's stand-in. The sides are worked out only for a capture with jobs.
#define COPY(has_all, from, to, region, name, ...)                                 \
    struct step step;                                                              \
    if (snapshot_limit && (has_all) && begin_copy(&step, ORDER, from, to, region)) \
        return PASS_ON_STEP(name, 1, __VA_ARGS__);                                 \
    return PASS_ON(name, __VA_ARGS__)
#define ROW(size) ((size_t[]){size, 1, 1})
#define LINEAR(sort, object, start, region) \
    side_of(view_of(sort, object), (size_t[]){start, 0, 0}, region, 0, 0)
#define IN_BYTES(image, region)                                                                \
    ((size_t[]){region[0] * ASK(size_t, GET_IMAGE_INFO, image, IMAGE_ELEMENT_SIZE), region[1], \
                region[2]})

HOOK(50, int32_t, copy_buffer, handle queue, handle from, handle to, size_t from_offset,
     size_t to_offset, size_t size, EVENTS)
{
    COPY(from && to, LINEAR(BUFFER, from, from_offset, ROW(size)),
         LINEAR(BUFFER, to, to_offset, ROW(size)), ROW(size), copy_buffer, from, to, from_offset,
         to_offset, size);
}

HOOK(88, int32_t, copy_rect, handle queue, handle from, handle to, RECTANGLE, EVENTS)
{
    COPY(from && to && origin && other_origin && region,
         side_of(view_of(BUFFER, from), origin, region, row, slice),
         side_of(view_of(BUFFER, to), other_origin, region, other_row, other_slice), region,
         copy_rect, from, to, THE_RECTANGLE);
}

HOOK(53, int32_t, copy_image, handle queue, handle from, handle to, const size_t *from_origin,
     const size_t *to_origin, const size_t *region, EVENTS)
{
    COPY(from && to && from_origin && to_origin && region,
         side_of_image(from, from_origin, IN_BYTES(from, region)),
         side_of_image(to, to_origin, IN_BYTES(from, region)), IN_BYTES(from, region), copy_image,
         from, to, from_origin, to_origin, region);
}

HOOK(54, int32_t, from_image, handle queue, handle image, handle to, const size_t *origin,
     const size_t *region, size_t offset, EVENTS)
{
    COPY(image && to && origin && region, side_of_image(image, origin, IN_BYTES(image, region)),
         LINEAR(BUFFER, to, offset, IN_BYTES(image, region)), IN_BYTES(image, region), from_image,
         image, to, origin, region, offset);
}

HOOK(55, int32_t, to_image, handle queue, handle from, handle image, size_t offset,
     const size_t *origin, const size_t *region, EVENTS)
{
    COPY(from && image && origin && region, LINEAR(BUFFER, from, offset, IN_BYTES(image, region)),
         side_of_image(image, origin, IN_BYTES(image, region)), IN_BYTES(image, region), to_image,
         from, image, offset, origin, region);
}

#define POINTER_COPY(slot, name)                                                                  \
    HOOK(slot, int32_t, name, handle queue, uint32_t blocks, void *to, const void *from,          \
         size_t size, EVENTS)                                                                     \
    {                                                                                             \
        if (snapshot_limit && !allocation_at(from).start)                                         \
            return noted(PASS_ON(name, blocks, to, from, size), PART(POINTER, to, 0, size), NULL, \
                         0);                                                                      \
        COPY(true, LINEAR(POINTER, from, 0, ROW(size)), LINEAR(POINTER, to, 0, ROW(size)),        \
             ROW(size), name, blocks, to, from, size);                                            \
    }
POINTER_COPY(ENQUEUE_SVM_MEMCPY, svm_copy)
POINTER_COPY(USM_MEMCPY, usm_copy)
