// Holding each command's event until it has ended, and then copying its timestamps to its record.
//
// That is done whenever the program has waited, and about once a millisecond while it enqueues.
// It takes no thread or callback, which would change the program's timing.
#include "layer.h"

#include <unistd.h>

#define HARVEST_NANOSECONDS 1000000
#define PATIENCE_NANOSECONDS 2000000000  // at exit, for a command that does not end

struct pending {
    handle event;
    struct record *record;
    struct pending *next;
};

struct lane {
    uint32_t number;
    struct pending *first, *last;
    bool is_busy;  // it is on that list, or is being harvested
    struct lane *next_busy;
};

static pthread_mutex_t harvesting = PTHREAD_MUTEX_INITIALIZER;
static struct lane *busy;
static uint32_t queue_count;
static word harvested_at;

uint32_t add_queue(handle queue)
{
    struct lane *lane = calloc(1, sizeof *lane);
    LOCKED;
    find_or_add(QUEUE, (word)queue)->more = lane;
    return lane->number = ++queue_count;
}

static struct lane *lane_of(handle queue)
{
    LOCKED;
    struct memo *memo = find(QUEUE, (word)queue);
    return memo ? memo->more : NULL;
}

uint32_t number_of(handle queue)
{
    struct lane *lane = lane_of(queue);
    return lane ? lane->number : 0;
}

static void mark_busy(struct lane *lane)
{
    lane->is_busy = true;
    lane->next_busy = busy;
    busy = lane;
}

void add_command(handle queue, struct record record, handle event, bool is_programs)
{
    struct lane *lane = lane_of(queue);
    record.queue = lane ? lane->number : 0;
    struct record *added = lane ? add_record(&record) : NULL;
    if (!added) {
        if (!is_programs)
            tell(RELEASE_EVENT, event);
        return;
    }
    if (is_programs)
        tell(RETAIN_EVENT, event);
    struct pending *pending = malloc(sizeof *pending);
    *pending = (struct pending){event, added};
    bool is_due;
    {
        LOCKED;
        *(lane->first ? &lane->last->next : &lane->first) = pending;
        lane->last = pending;
        if (!lane->is_busy)
            mark_busy(lane);
        if ((is_due = record.after > harvested_at + HARVEST_NANOSECONDS))
            harvested_at = record.after;
    }
    if (is_due)
        harvest();
}

static int32_t status_of(handle event)
{
    return ASK(int32_t, GET_EVENT_INFO, event, EVENT_COMMAND_EXECUTION_STATUS);
}

// Returns the lane's first command that has not ended, after dropping `ended` if it is given.
static struct pending *first_of(struct lane *lane, struct pending *ended)
{
    LOCKED;
    if (ended)
        lane->first = ended->next;
    lane->is_busy = lane->first;
    return lane->first;
}

// Returns how many commands had ended, and says if any of the rest is with its device.
static size_t harvest_lanes(bool *is_working)
{
    struct lane *lane, *next;
    size_t count = 0;
    {
        LOCKED;
        lane = busy;
        busy = NULL;
    }
    for (; lane; lane = next) {
        next = lane->next_busy;
        struct pending *pending = first_of(lane, NULL), *ended;
        int32_t status = COMPLETE;
        while ((ended = pending) && (status = status_of(ended->event)) <= COMPLETE) {
            for (int i = 0; i < 4 && status == COMPLETE; i++)
                ended->record->stamps[i] =
                    ASK(word, GET_EVENT_PROFILING_INFO, ended->event, PROFILING_COMMAND_QUEUED + i);
            tell(RELEASE_EVENT, ended->event);
            pending = first_of(lane, ended);
            free(ended);
            count++;
        }
        if (pending) {
            *is_working |= status < QUEUED;
            LOCKED;
            mark_busy(lane);
        }
    }
    return count;
}

// It never waits for another thread, since a driver's callback may be what called it.
void harvest(void)
{
    if (!pthread_mutex_trylock(&harvesting)) {
        harvest_lanes(&(bool){false});
        pthread_mutex_unlock(&harvesting);
    }
}

void harvest_at_exit(void)
{
    if (pthread_mutex_trylock(&harvesting))
        return;
    // The mutex stays locked, since the drivers are about to be unloaded.
    for (word since = now(); now() - since < PATIENCE_NANOSECONDS; usleep(1000)) {
        bool is_working = false;
        if (harvest_lanes(&is_working))
            since = now();
        else if (!is_working && (!busy || now() - since > PATIENCE_NANOSECONDS / 40))
            return;
    }
}

void forget_events(void)
{
    harvesting = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    busy = NULL;
    queue_count = 0;
}
