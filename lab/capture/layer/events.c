// Holding each command's event until it has ended, and then copying its timestamps to its record.
//
// That is done whenever the program has waited, and about once a millisecond while it enqueues.
// But on NVIDIA's driver it costs a third of a launch, also from another thread. So what would take
// a noticeable part of the program's time is put off, until the exit if need be.
#include "layer.h"

#include <unistd.h>

#define PURPOSE FOR_TIMELINE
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
    handle queue;  // null if the program may have released it
    uint32_t log_number, number;
    bool is_profiled;
    struct pending *first, *last;
    bool is_busy;  // it is on that list, or is being harvested
    struct lane *next_busy;
};

static pthread_mutex_t harvesting = PTHREAD_MUTEX_INITIALIZER;
static struct lane *busy;
bool has_unprofiled_queue;
static uint32_t queue_count, counted_log, dropped_log;
static word harvested_at, paid_up_at;
static size_t pending_count;

// A new queue may have the handle of an old one.
void forget_queue(handle queue)
{
    LOCKED;
    find_or_add(QUEUE, (word)queue)->more = NULL;
}

static struct lane *known_lane(handle queue)  // under the lock
{
    struct lane *lane = find_or_add(QUEUE, (word)queue)->more;
    return lane && lane->log_number == log_number ? lane : NULL;
}

// A queue is noted when a log first meets it.
static struct lane *lane_of(handle queue)
{
    struct lane *lane;
    {
        LOCKED;
        if ((lane = known_lane(queue)))
            return lane;
    }
    handle device = ASK(handle, GET_QUEUE_INFO, queue, QUEUE_DEVICE);
    bool is_profiled = ASK(word, GET_QUEUE_INFO, queue, QUEUE_PROPERTIES) & QUEUE_PROFILING_ENABLE;
    note_device(device);
    has_unprofiled_queue |= !is_profiled;
    {
        LOCKED;
        if ((lane = known_lane(queue)))
            return lane;
        queue_count = counted_log == log_number ? queue_count + 1 : 1;
        lane = find_or_add(QUEUE, (word)queue)->more = malloc(sizeof *lane);
        *lane = (struct lane){queue, counted_log = log_number, queue_count, is_profiled};
    }
    NOTE("queue", "\"number\":%u,\"device\":%llu,\"is_profiled\":%d", lane->number, (word)device,
         is_profiled);
    return lane;
}

uint32_t number_of(handle queue) { return lane_of(queue)->number; }

static void mark_busy(struct lane *lane)
{
    lane->is_busy = true;
    lane->next_busy = busy;
    busy = lane;
}

void add_waits(struct record command, uint32_t waits, const handle *wait_list)
{
    uint32_t room = sizeof command.awaited / sizeof *command.awaited;
    for (uint32_t done = 0; done < waits; done += room) {
        struct record record = {"after", .event = command.event};
        uint32_t count = waits - done < room ? waits - done : room;
        memcpy(record.awaited, wait_list + done, count * sizeof *wait_list);
        add_record(&record);
    }
}

// `is_programs`: the event is the program's, and not one that the layer asked for.
void add_command(handle queue, struct record record, bool is_programs)
{
    struct lane *lane = lane_of(queue);
    handle event = record.event;
    record.queue = lane->number;
    struct record *added = lane->is_profiled ? add_record(&record) : NULL;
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
        lane->queue = queue;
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
        if (status < COMPLETE)  // it failed
            stamps[1] = 1;
        if (status != COMPLETE)
            return status;
        stamps[3] = ASK(word, GET_EVENT_PROFILING_INFO, event, PROFILING_COMMAND_END);
    }
    stamps[1] = 1;  // so that it shows to have ended, whatever the driver gives
    for (int i = in_full ? 0 : 2; i < 3; i++)
        stamps[i] =
            ASK(word, GET_EVENT_PROFILING_INFO, event, PROFILING_COMMAND_QUEUED + i) ?: stamps[i];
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
            if (lane->log_number != dropped_log) {
                bool has_time = now() < deadline;
                if (!has_time && __atomic_load_n(&pending_count, __ATOMIC_RELAXED) <= MOST_PENDING)
                    break;
                if ((status = read_stamps(ended, has_time || count % IN_FULL == 0)) > COMPLETE)
                    break;
            }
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
    if (!is_recording || pthread_mutex_trylock(&harvesting))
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

// For the lab's own process. Returns 0 if all of a log's commands have ended, 1 if one is with its
// device or has just ended, and 2 if they are held up.
EXPORTED int splitlab_harvest(uint32_t number)
{
    bool is_working = false, is_left = false;
    pthread_mutex_lock(&harvesting);
    size_t ended = harvest_lanes(-1, &is_working);
    struct lane *lane;
    {
        LOCKED;
        lane = busy;
    }
    for (; lane; lane = lane->next_busy)  // others only add lanes before this one
        if (lane->log_number == number) {
            is_left = true;
            if (lane->queue)
                tell(FLUSH, lane->queue);
        }
    pthread_mutex_unlock(&harvesting);
    return is_left * (is_working || ended ? 1 : 2);
}

// Lets go of the events of a log that nobody will read, without asking for their stamps.
EXPORTED void splitlab_drop(uint32_t number)
{
    pthread_mutex_lock(&harvesting);
    dropped_log = number;
    harvest_lanes(0, &(bool){false});
    pthread_mutex_unlock(&harvesting);
}

HOOK(11, int32_t, release_queue, handle queue)
{
    harvest();
    {
        LOCKED;
        struct memo *memo = find(QUEUE, (word)queue);
        if (memo && memo->more)
            ((struct lane *)memo->more)->queue = NULL;  // a release flushes it
    }
    return next_release_queue(queue);
}

void forget_events(void)
{
    harvesting = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    busy = NULL;
    pending_count = 0;
}
