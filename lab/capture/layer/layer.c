// The entry points that an OpenCL loader looks for in a layer.
#include "layer.h"

#define EXPORTED __attribute__((visibility("default")))
#define MOST_HOOKS 128

void *driver[SLOTS];
static void *table[SLOTS];
static struct hook {
    enum purpose purpose;
    int slot;
    void *function, **next;
} hooks[MOST_HOOKS];
static int hook_count;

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

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void in_parent(void) { pthread_mutex_unlock(&lock); }

static void in_child(void)
{
    forget_events();
    forget_log();
    pthread_mutex_unlock(&lock);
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

EXPORTED int32_t clInitLayer(uint32_t count, void *const *below, uint32_t *own_count, void ***own)
{
    static bool is_in_use;  // a process may have two loaders, and the tables can serve only one
    if (is_in_use)
        return INVALID_VALUE;
    is_in_use = true;
    *own_count = count < SLOTS ? count : SLOTS;
    *own = table;
    memcpy(driver, below, *own_count * sizeof *below);
    memcpy(table, driver, sizeof table);
    install(FOR_TIMELINE);
    if (getenv("SPLITLAB_SNAPSHOT_LIMIT"))
        install(FOR_JOBS);
    pthread_atfork(before_fork, in_parent, in_child);
    LOCKED;
    open_log();  // now, to show that the loader took the layer
    return 0;
}

// ocl-icd 2.3.5 silently rejects a layer without these two.

EXPORTED int32_t clInitLayerWithProperties(uint32_t count, void *const *below, uint32_t *own_count,
                                           void ***own, const void *properties)
{
    return clInitLayer(count, below, own_count, own);
}

EXPORTED int32_t clDeinitLayer(void) { return 0; }
