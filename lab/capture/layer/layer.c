// The entry points: those that an OpenCL loader looks for, and those that steer it in the lab's own
// process.
#include "layer.h"

#include <dlfcn.h>
#include <unistd.h>

#define MOST_HOOKS 192
#define MOST_LOADERS 8

void *driver[SLOTS], *table[SLOTS];
volatile bool is_recording, profiles_queues;
volatile uint32_t log_number;
bool is_applying;
word snapshot_limit, read_limit;
const char *wanted_kernels;

static struct hook {
    enum purpose purpose;
    int slot;
    void *function, **next;
} hooks[MOST_HOOKS];
static int hook_count, loader_count;

void add_hook(enum purpose purpose, int slot, void *function, void **next)
{
    hooks[hook_count++] = (struct hook){purpose, slot, function, next};
}

static void install(enum purpose purpose)
{
    for (struct hook *hook = hooks; hook < hooks + hook_count; hook++)
        if (hook->purpose == purpose && table[hook->slot]) {
            *hook->next = table[hook->slot];
            table[hook->slot] = hook->function;
        }
}

// `folder` gets a folder for each process. `here` is a Python function, or null.
EXPORTED uint32_t splitlab_start(const char *folder, word limit, const char *kernels, void *here)
{
    LOCKED;
    new_log(folder);
    ask_for_places(here);
    snapshot_limit = limit;
    wanted_kernels = kernels && *kernels ? strdup(kernels) : NULL;
    has_unprofiled_queue = false;
    is_recording = true;
    return log_number;
}

// Returns whether the commands of some queue could not be timed.
EXPORTED bool splitlab_stop(void)
{
    is_recording = false;
    snapshot_limit = 0;
    ask_for_places(NULL);
    return has_unprofiled_queue;
}

EXPORTED void splitlab_profile_queues(bool is_wanted) { profiles_queues = is_wanted; }
EXPORTED bool splitlab_is_installed(void) { return loader_count; }

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void in_parent(void) { pthread_mutex_unlock(&lock); }

static void in_child(void)
{
    forget_events();
    new_log(getenv("SPLITLAB_LOG"));
    if (!getenv("SPLITLAB_LOG"))
        splitlab_stop();
    pthread_mutex_unlock(&lock);
}

static void begin(uint32_t count, void *const *below)
{
    const char *folder = getenv("SPLITLAB_LOG"), *limit = getenv("SPLITLAB_SNAPSHOT_LIMIT");
    const char *owner = getenv("SPLITLAB_PROCESS");
    bool stands_by = !folder && owner && atoi(owner) == getpid();
    memcpy(driver, below, count * sizeof *below);
    memcpy(table, driver, sizeof table);
    if (!folder && !stands_by)  // a child of the lab's process, which is none of its business
        return;
    // The layer calls the loader until the exit, so a dlclose must not unload that.
    Dl_info loader;
    if (dladdr(driver[GET_PLATFORM_INFO], &loader))
        dlopen(loader.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    const char *variants = getenv("SPLITLAB_VARIANTS"), *reads = getenv("SPLITLAB_READ_LIMIT");
    read_limit = limit && reads ? strtoull(reads, NULL, 10) : 0;
    if ((is_applying = folder && variants && start_applying(variants)))
        install(FOR_VARIANTS);
    install(FOR_TIMELINE);
    if (limit || stands_by || is_applying)
        install(FOR_ARGUMENTS);
    if (limit || stands_by)
        install(FOR_JOBS);
    if (read_limit)
        install(FOR_READS);
    pthread_atfork(before_fork, in_parent, in_child);
    if (folder) {
        splitlab_start(folder, limit ? strtoull(limit, NULL, 10) : 0, getenv("SPLITLAB_KERNELS"),
                       NULL);
        is_recording = !getenv("SPLITLAB_NO_TIMELINE");
        LOCKED;
        open_log();  // now, to show that the loader took the layer
    }
}

EXPORTED int32_t clGetLayerInfo(uint32_t key, size_t room, void *answer, size_t *size)
{
    static const uint32_t version = 100;
    static const char name[] = "Splitlab";
    size_t needed = key == LAYER_NAME ? sizeof name : sizeof version;
    if ((key != LAYER_NAME && key != LAYER_API_VERSION) || (answer && room < needed))
        return INVALID_VALUE;
    if (answer)
        memcpy(answer, key == LAYER_NAME ? (const void *)name : &version, needed);
    if (size)
        *size = needed;
    return 0;
}

// A process may have several loaders, as when pyopencl's wheel brings its own. A call on an object
// goes to that object's driver through any of them, so the hooks need only the first.
EXPORTED int32_t clInitLayer(uint32_t count, void *const *below, uint32_t *own_count, void ***own)
{
    static void *tables[MOST_LOADERS][CORE_SLOTS];
    static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
    bool is_twice = count > ENQUEUE_KERNEL && below[ENQUEUE_KERNEL] == table[ENQUEUE_KERNEL];
    if (loader_count == MOST_LOADERS || is_twice)
        return INVALID_VALUE;
    pthread_mutex_lock(&starting);
    *own_count = count < CORE_SLOTS ? count : CORE_SLOTS;
    if (!loader_count)
        begin(*own_count, below);
    *own = tables[loader_count];
    for (uint32_t slot = 0; slot < *own_count; slot++) {
        bool has_no_object = loader_count && slot == CREATE_CONTEXT_FROM_TYPE;
        (*own)[slot] = table[slot] == driver[slot] || has_no_object ? below[slot] : table[slot];
    }
    loader_count++;
    pthread_mutex_unlock(&starting);
    return 0;
}

// ocl-icd 2.3.5 silently rejects a layer without these two.

EXPORTED int32_t clInitLayerWithProperties(uint32_t count, void *const *below, uint32_t *own_count,
                                           void ***own, const void *properties)
{
    return clInitLayer(count, below, own_count, own);
}

EXPORTED int32_t clDeinitLayer(void) { return 0; }
