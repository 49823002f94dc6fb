// Holding each command's event until it has ended, and then copying its timestamps to its record.
//
// That is done whenever the program has waited, and about once a millisecond while it enqueues.
// But on NVIDIA's driver it costs a third of a launch, also from another thread. So what would take
// a noticeable part of the program's time is put off, until the exit if need be.
#include "layer.h"

#include <unistd.h>

#define HARVEST_NANOSECONDS 1000000
#define FREE_NANOSECONDS 10000000  // of the program's time, which harvests may take at once
#define PART 25                    // and in the long run, one part in so many
#define MOST_PENDING 131072        // an event takes up to a kilobyte, so no more are put off
#define IN_FULL 16  // of those that are overdue, only one in so many gives all four stamps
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
static word harvested_at, paid_up_at;
static size_t pending_count;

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
        pending_count++;
        if (!lane->is_busy)
            mark_busy(lane);
        if ((is_due = record.after > harvested_at + HARVEST_NANOSECONDS))
            harvested_at = record.after;
    }
    if (is_due)
        harvest();
}

// Returns its status. If it is complete, its stamps have been read.
static int32_t read_stamps(struct pending *command, bool in_full)
{
    word *stamps = command->record->stamps;
    handle event = command->event;
    if (!(stamps[3] = ASK(word, GET_EVENT_PROFILING_INFO, event, PROFILING_COMMAND_END))) {
        int32_t status = ASK(int32_t, GET_EVENT_INFO, event, EVENT_COMMAND_EXECUTION_STATUS);
        if (status != COMPLETE)
            return status;
        stamps[3] = ASK(word, GET_EVENT_PROFILING_INFO, event, PROFILING_COMMAND_END);
    }
    for (int i = in_full ? 0 : 2; i < 3; i++)
        stamps[i] = ASK(word, GET_EVENT_PROFILING_INFO, event, PROFILING_COMMAND_QUEUED + i);
    return COMPLETE;
}

// Returns the lane's first command that has not ended, after dropping `ended` if it is given.
static struct pending *first_of(struct lane *lane, struct pending *ended)
{
    LOCKED;
    if (ended) {
        lane->first = ended->next;
        pending_count--;
    }
    lane->is_busy = lane->first;
    return lane->first;
}

// Returns how many commands had ended, and says if any of the rest is with its device.
static size_t harvest_lanes(word deadline, bool *is_working)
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
        while ((ended = pending)) {
            bool has_time = now() < deadline;
            if (!has_time && __atomic_load_n(&pending_count, __ATOMIC_RELAXED) <= MOST_PENDING)
                break;
            if ((status = read_stamps(ended, has_time || count % IN_FULL == 0)) > COMPLETE)
                break;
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
    if (pthread_mutex_trylock(&harvesting))
        return;
    word start = now(), owed = paid_up_at > start ? (paid_up_at - start) / PART : 0;
    harvest_lanes(start + FREE_NANOSECONDS - owed, &(bool){false});
    word end = now();
    owed += end - start;
    paid_up_at = end + PART * (owed < 2 * FREE_NANOSECONDS ? owed : 2 * FREE_NANOSECONDS);
    pthread_mutex_unlock(&harvesting);
}

void harvest_at_exit(void)
{
    if (pthread_mutex_trylock(&harvesting))
        return;
    // The mutex stays locked, since the drivers are about to be unloaded.
    for (word since = now(); now() - since < PATIENCE_NANOSECONDS; usleep(1000)) {
        bool is_working = false;
        if (harvest_lanes(-1, &is_working))
            since = now();
        else if (!is_working && (!busy || now() - since > PATIENCE_NANOSECONDS / 40))
            return;
    }
}

void forget_events(void)
{
    harvesting = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    busy = NULL;
    queue_count = pending_count = 0;
}
