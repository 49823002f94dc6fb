// Following programs and kernels, so that each launch is known by what it was built from.
// A program's handle may be used again, or built again, so each build has a serial number.
#include "layer.h"

#include <time.h>
#include <unistd.h>

#define PURPOSE FOR_TIMELINE

#define IS_FOLLOWING (is_recording || is_applying)

static struct program *new_program(handle handle)
{
    struct program *program = calloc(1, sizeof *program);  // a kernel may outlive it
    *program = (struct program){handle, new_serial(), .references = 1};
    LOCKED;
    return find_or_add(PROGRAM, (word)handle)->more = program;
}

static struct program *program_of(handle handle)
{
    {
        LOCKED;
        struct memo *memo = find(PROGRAM, (word)handle);
        if (memo)
            return memo->more;
    }
    return new_program(handle);
}

// Pairs of a device and the offset of its binary. SPIR-V is for no one device.
static char *listed(uint32_t count, const handle *devices, const size_t *sizes, void *const *codes)
{
    char *list;
    FILE *file = open_memstream(&list, &(size_t){0});
    for (uint32_t i = 0, printed = 0; i < count; i++)
        if (codes[i] && sizes[i]) {
            if (devices)
                note_device(devices[i]);
            fprintf(file, "%s[%llu,%llu]", printed++ ? "," : "", devices ? (word)devices[i] : 0,
                    stored(codes[i], sizes[i]));
        }
    fclose(file);
    return list;
}

static handle made_from(handle made, uint32_t count, const handle *devices, const size_t *sizes,
                        void *const *codes)
{
    struct program *program = made ? new_program(made) : NULL;
    if (program && count && IS_FOLLOWING) {
        program->given.list = listed(count, devices, sizes, codes);
        program->given.log_number = log_number;
    }
    return made;
}

HOOK(CREATE_PROGRAM, handle, from_source, handle context, uint32_t count, const char **texts,
     const size_t *sizes, int32_t *error)
{
    return made_from(next_from_source(context, count, texts, sizes, error), 0, NULL, NULL, NULL);
}

HOOK(CREATE_PROGRAM_WITH_BINARY, handle, from_binaries, handle context, uint32_t count,
     const handle *devices, const size_t *sizes, void *const *binaries, int32_t *statuses,
     int32_t *error)
{
    handle made = next_from_binaries(context, count, devices, sizes, binaries, statuses, error);
    return made_from(made, count, devices, sizes, binaries);
}

HOOK(138, handle, from_spirv, handle context, void *spirv, size_t size, int32_t *error)
{
    return made_from(next_from_spirv(context, spirv, size, error), 1, NULL, &size, &spirv);
}

HOOK(145, int32_t, specialize, handle program, uint32_t id, size_t size, const void *value)
{
    program_of(program)->is_specialized = true;
    return next_specialize(program, id, size, value);
}

// `binaries` are those that the program has just fetched, or null.
char *listed_binaries(handle program, void **binaries)
{
    size_t sizes[MOST_DEVICES] = {0}, bytes = 0;
    handle devices[MOST_DEVICES];
    void *own[MOST_DEVICES] = {0};
    ask(GET_PROGRAM_INFO, program, PROGRAM_DEVICES, sizeof devices, devices, &bytes);
    uint32_t count = bytes / sizeof *devices;
    ask(GET_PROGRAM_INFO, program, PROGRAM_BINARY_SIZES, count * sizeof *sizes, sizes, NULL);
    for (uint32_t i = 0; i < count && !binaries; i++)
        own[i] = calloc(sizes[i] + 1, 1);
    bool has_failed =
        !binaries && ask(GET_PROGRAM_INFO, program, PROGRAM_BINARIES, bytes, own, NULL);
    char *list = listed(has_failed ? 0 : count, devices, sizes, binaries ? binaries : own);
    while (count)
        free(own[--count]);
    return list;
}

// What a job can be made of, if there is no source.
static void print_codes(FILE *file, struct program *program)
{
    char *list = NULL;
    bool is_given = program->given.list && program->given.log_number == log_number;
    if (is_given && !program->is_specialized) {
        list = strdup(program->given.list);
    } else if (snapshot_limit && !program->has_source) {
        size_t size = 0;
        void *spirv = program->is_specialized
                          ? NULL
                          : answer(GET_PROGRAM_INFO, program->handle, PROGRAM_IL, &size);
        list = size ? listed(1, NULL, &size, &spirv) : listed_binaries(program->handle, NULL);
        free(spirv);
    }
    fprintf(file, ",\"codes\":[%s]", list ? list : "");
    free(list);
}

// The caller adds to the note, and ends it. With no devices, the build is for all.
static void begin_build(struct note *note, const char *what, struct program *program,
                        uint32_t count, const handle *devices, const char *options, word start,
                        bool has_failed)
{
    word end = now();
    char *folder = getcwd(NULL, 0);
    char *source =
        has_failed ? NULL : answer(GET_PROGRAM_INFO, program->handle, PROGRAM_SOURCE, NULL);
    bool is_link = !strcmp(what, "link"), has_names = !has_failed && strcmp(what, "compile");
    struct timespec date;
    clock_gettime(CLOCK_REALTIME, &date);
    program->has_source = is_link ? program->has_source : source && *source;
    program->build = new_serial();
    program->log_number = log_number;
    begin_note(note, what);
    fprintf(note->file,
            "\"program\":%llu,\"build\":%llu,\"start\":%llu,\"end\":%llu,\"date\":%llu,"
            "\"place\":%llu,\"has_failed\":%d,\"options\":%llu,\"folder\":%llu,\"source\":%llu,"
            "\"names\":%llu,\"devices\":[",
            program->serial, program->build, start, end, date.tv_sec * 1000000000ULL + date.tv_nsec,
            place(), has_failed, stored_text(options), stored_text(folder),
            is_link ? 0 : stored_text(source),
            has_names ? stored_answer(GET_PROGRAM_INFO, program->handle, PROGRAM_KERNEL_NAMES) : 0);
    for (uint32_t i = 0; i < count && !has_failed; i++)
        fprintf(note->file, "%s%llu", i ? "," : "", (word)devices[i]);
    fputs("]", note->file);
    print_headers(note->file, source, options);
    if (!has_failed)
        print_codes(note->file, program);
    free(source);
    free(folder);
}

// A program that was built before the capture is as its driver remembers it.
static word build_of(struct program *program)
{
    typedef int32_t build_info(handle, handle, uint32_t, size_t, void *, size_t *);
    if (program->log_number == log_number)
        return program->build;
    handle devices[MOST_DEVICES] = {0};
    if (program_of(program->handle) == program)  // or its handle is now another's
        ask(GET_PROGRAM_INFO, program->handle, PROGRAM_DEVICES, sizeof devices, devices, NULL);
    for (handle *device = devices; device < devices + MOST_DEVICES && *device; device++) {
        size_t size = 0;
        build_info *query = driver[GET_PROGRAM_BUILD_INFO];
        query(program->handle, *device, PROGRAM_BUILD_OPTIONS, 0, NULL, &size);
        char *options = calloc(size + 1, 1);
        query(program->handle, *device, PROGRAM_BUILD_OPTIONS, size, options, NULL);
        struct note note;
        begin_build(&note, "found", program, 1, device, options, 0, false);
        end_note(&note);
        free(options);
    }
    return program->build;
}

HOOK(BUILD_PROGRAM, int32_t, build, handle program, uint32_t count, const handle *devices,
     const char *options, void *notify, void *data)
{
    word start = now();
    int32_t status = next_build(program, count, devices, options, notify, data);
    if (IS_FOLLOWING && program) {
        struct note note;
        begin_build(&note, "build", program_of(program), count, devices, options, start, status);
        end_note(&note);
    }
    return status;
}

HOOK(COMPILE_PROGRAM, int32_t, compile, handle program, uint32_t count, const handle *devices,
     const char *options, uint32_t header_count, const handle *headers, const char **names,
     void *notify, void *data)
{
    word start = now();
    int32_t status =
        next_compile(program, count, devices, options, header_count, headers, names, notify, data);
    if (!IS_FOLLOWING || !program)
        return status;
    struct note note;
    begin_build(&note, "compile", program_of(program), count, devices, options, start, status);
    fputs(",\"headers\":[", note.file);
    for (uint32_t i = 0; i < header_count && !status; i++)
        fprintf(note.file, "%s[%llu,%llu]", i ? "," : "", stored_text(names[i]),
                stored_answer(GET_PROGRAM_INFO, headers[i], PROGRAM_SOURCE));
    fputs("]", note.file);
    end_note(&note);
    return status;
}

HOOK(LINK_PROGRAM, handle, link_programs, handle context, uint32_t count, const handle *devices,
     const char *options, uint32_t input_count, const handle *inputs, void *notify, void *data,
     int32_t *error)
{
    word start = now();
    int32_t own, *status = error ? error : &own;
    handle linked = next_link_programs(context, count, devices, options, input_count, inputs,
                                       notify, data, status);
    struct program *program = new_program(linked);
    if (!IS_FOLLOWING)
        return linked;
    input_count *= !*status;
    program->has_source = true;
    for (uint32_t i = 0; i < input_count; i++) {
        build_of(program_of(inputs[i]));
        program->has_source &= program_of(inputs[i])->has_source;
    }
    struct note note;
    begin_build(&note, "link", program, count, devices, options, start, *status);
    fputs(",\"inputs\":[", note.file);
    for (uint32_t i = 0; i < input_count; i++)
        fprintf(note.file, "%s%llu", i ? "," : "", program_of(inputs[i])->build);
    fputs("]", note.file);
    end_note(&note);
    return linked;
}

// A binary that the program fetches may come back, in this run or in a later one.
HOOK(32, int32_t, program_info, handle program, uint32_t key, size_t room, void *value,
     size_t *size)
{
    int32_t status = next_program_info(program, key, room, value, size);
    if (IS_FOLLOWING && !status && value && key == PROGRAM_BINARIES) {
        word build = build_of(program_of(program));
        char *list = listed_binaries(program, value);
        NOTE("fetched", "\"build\":%llu,\"codes\":[%s]", build, list);
        free(list);
    }
    return status;
}

// pyopencl knows the source of a program that it has loaded from its own cache.
EXPORTED void splitlab_note_source(handle program, const char *source)
{
    if (IS_FOLLOWING)
        NOTE("source", "\"build\":%llu,\"source\":%llu", build_of(program_of(program)),
             stored_text(source));
}

// A new kernel may have the handle of an old one, and must not have its arguments.
static handle new_kernel(handle made, struct program *program)
{
    LOCKED;
    struct kernel *kernel = details(KERNEL, (word)made, sizeof *kernel);
    for (struct argument *each = kernel->arguments; kernel->count--; each++)
        if (each->sort == VALUE)
            free(each->value);
    free(kernel->arguments);
    *kernel = (struct kernel){program};
    if (program)
        program->references++;
    return made;
}

HOOK(CREATE_KERNEL, handle, one_kernel, handle program, const char *name, int32_t *error)
{
    handle made = next_one_kernel(program, name, error);
    return made ? new_kernel(made, program_of(program)) : NULL;
}

HOOK(35, int32_t, all_kernels, handle program, uint32_t room, handle *kernels, uint32_t *count)
{
    uint32_t own, *made = count ? count : &own;
    int32_t status = next_all_kernels(program, room, kernels, made);
    for (uint32_t i = 0; !status && kernels && i < *made; i++)
        new_kernel(kernels[i], program_of(program));
    return status;
}

static struct kernel kernel_of(handle kernel)
{
    LOCKED;
    return *(struct kernel *)details(KERNEL, (word)kernel, sizeof(struct kernel));
}

HOOK(CLONE_KERNEL, handle, clone_kernel, handle original, int32_t *error)
{
    handle made = next_clone_kernel(original, error);
    return made ? new_kernel(made, kernel_of(original).program) : NULL;
}

struct kernel described_kernel(handle handle)
{
    struct kernel found = kernel_of(handle);
    if (found.log_number == log_number || !found.program)
        return found;
    word name = stored_answer(GET_KERNEL_INFO, handle, KERNEL_FUNCTION_NAME);
    word build = build_of(found.program);
    LOCKED;
    struct kernel *kernel = details(KERNEL, (word)handle, sizeof *kernel);
    kernel->log_number = log_number;
    kernel->name = name;
    kernel->build = build;
    return *kernel;
}
