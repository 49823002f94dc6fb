// A process's three files, and what the layer remembers.
//
// `records` is mapped, and the others are written at once, so a crash loses nothing that is in
// them. `notes` has the rarer events, and `data` the texts and snapshots that both refer to by
// their offsets. If a file cannot be written, the program goes on without being recorded.
#include "layer.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define BUCKETS 65536
#define RECORDS_IN_A_BLOCK 8192
#define BLOCK_BYTES (RECORDS_IN_A_BLOCK * sizeof(struct record))
#define RESIDENT_BLOCKS \
    20  // older ones have few commands left to time, and need not stay in memory

enum file { RECORDS, NOTES, DATA };

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct memo *buckets[BUCKETS];
static struct {
    char *parent, *paths[3];
    word sizes[3];
    bool has_failed;
    size_t room;  // in the latest block
} files;
static struct block {
    struct record *records;
    uint32_t log_number;
    struct block *earlier;
} *blocks;
static __thread uint32_t thread;

word now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

uint32_t this_thread(void) { return thread ? thread : (thread = syscall(SYS_gettid)); }

static word mixed(word hash, word more)
{
    hash = (hash ^ more) * 0x9E3779B97F4A7C15;
    return hash ^ hash >> 32;
}

// It depends on where each word is. Four are mixed at once, which a processor does side by side.
word hash_of(const void *data, size_t size)
{
    word lanes[4] = {1, 2, 3, 4}, pieces[4], hash = mixed(1, size);
    size_t whole = size - size % sizeof pieces;
    for (size_t at = 0; at < whole; at += sizeof pieces) {
        memcpy(pieces, (const char *)data + at, sizeof pieces);
        for (int i = 0; i < 4; i++)
            lanes[i] = mixed(mixed(lanes[i], pieces[i]), at);
    }
    memcpy(memset(pieces, 0, sizeof pieces), (const char *)data + whole, size - whole);
    for (int i = 0; i < 4; i++)
        hash = mixed(mixed(mixed(hash, lanes[i]), pieces[i]), i);
    return hash | 1;
}

struct memo *find(enum topic topic, word key)
{
    struct memo *memo = buckets[mixed(topic, key) % BUCKETS];
    while (memo && (memo->topic != topic || memo->key != key))
        memo = memo->next;
    return memo;
}

struct memo *find_or_add(enum topic topic, word key)
{
    struct memo *memo = find(topic, key), **bucket = &buckets[mixed(topic, key) % BUCKETS];
    if (!memo) {
        memo = malloc(sizeof *memo);
        *memo = (struct memo){topic, key, .next = *bucket};
        *bucket = memo;
    }
    return memo;
}

// What a memo points to, which starts as zeros.
void *details(enum topic topic, word key, size_t size)
{
    struct memo *memo = find_or_add(topic, key);
    return memo->more = memo->more ?: calloc(1, size);
}

void open_log(void)
{
    static const char *names[] = {"records", "notes", "data"};
    char *folder;
    if (files.paths[0] || files.has_failed)
        return;
    files.has_failed = !files.parent ||
                       asprintf(&folder, "%s/%d-XXXXXX", files.parent, getpid()) < 0 ||
                       !mkdtemp(folder);
    for (int file = 0; file < 3 && !files.has_failed; file++)
        files.has_failed = asprintf(&files.paths[file], "%s/%s", folder, names[file]) < 0;
    files.sizes[DATA] = 8;  // so that offset 0 can mean nothing
}

const char *path_of_notes(void)
{
    LOCKED;
    open_log();
    return files.has_failed ? NULL : files.paths[NOTES];
}

void new_log(const char *folder)
{
    for (struct memo **bucket = buckets; bucket < buckets + BUCKETS && files.paths[0]; bucket++)
        for (struct memo **link = bucket, *memo; (memo = *link);)
            if (memo->topic < QUEUE) {
                *link = memo->next;
                free(memo);
            } else {
                link = &memo->next;
            }
    free(files.parent);
    files = (typeof(files)){folder ? strdup(folder) : NULL};
    log_number++;
    thread = 0;  // for the child of a fork
}

// Lets go of a log's file. Its addresses stay valid, as a command may still be timed.
EXPORTED void splitlab_release(uint32_t number)
{
    LOCKED;
    for (struct block **link = &blocks, *block; (block = *link);)
        if (block->log_number == number) {
            mmap(block->records, BLOCK_BYTES, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
            *link = block->earlier;
            free(block);
        } else {
            link = &block->earlier;
        }
    if (number == log_number)
        files.has_failed = true;
}

// A folder needs no room for its contents, so it can say that the disk is full.
static void fail(void)
{
    char *mark;
    if (!files.has_failed && files.paths[RECORDS] &&
        asprintf(&mark, "%s.failed", files.paths[RECORDS]) >= 0)
        mkdir(mark, 0700);
    files.has_failed = true;
}

// No descriptor is kept, as a program may close them all and then use their numbers.
static int opened(enum file file)
{
    open_log();
    return files.has_failed ? -1 : open(files.paths[file], O_RDWR | O_CREAT | O_CLOEXEC, 0600);
}

static void put(enum file file, word offset, const void *data, size_t size)
{
    int descriptor = opened(file);
    ssize_t count = descriptor;
    for (size_t done = 0; done < size && count >= 0; done += count)
        count = pwrite(descriptor, (const char *)data + done, size - done, offset + done);
    if (offset + size > files.sizes[file])
        files.sizes[file] = offset + size;
    if (count < 0)
        fail();
    if (descriptor >= 0)
        close(descriptor);
}

// Returns the offset of its length, which its bytes follow. With an offset of 0 it goes at the end.
word written(word offset, const void *data, size_t size)
{
    open_log();
    offset = offset ?: files.sizes[DATA];
    put(DATA, offset, &(word){size}, sizeof(word));
    put(DATA, offset + sizeof(word), data, size);
    return offset;
}

// Equal data is stored once.
word stored(const void *data, size_t size)
{
    word hash = hash_of(data, size);
    LOCKED;
    struct memo *memo = find_or_add(TEXT, hash);
    return memo->value = memo->value ?: written(0, data, size);
}

word stored_text(const char *text) { return text ? stored(text, strlen(text)) : 0; }

// The answer to a query with a zero after it, which the caller frees; or null.
void *answer(enum slot slot, handle object, uint32_t key, size_t *size)
{
    size_t needed = 0;
    char *bytes = ask(slot, object, key, 0, NULL, &needed) ? NULL : calloc(needed + 1, 1);
    if (bytes && needed && !ask(slot, object, key, needed, bytes, NULL) && size)
        *size = needed;
    return bytes;
}

word stored_answer(enum slot slot, handle object, uint32_t key)
{
    char *text = answer(slot, object, key, NULL);
    word offset = stored_text(text);
    free(text);
    return offset;
}

static void map_a_block(void)
{
    int descriptor = opened(RECORDS);
    void *records = MAP_FAILED;
    // Allocated first, or a full disk would kill the program at a write to the mapping.
    if (descriptor >= 0 && !posix_fallocate(descriptor, files.sizes[RECORDS], BLOCK_BYTES))
        records = mmap(NULL, BLOCK_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                       descriptor, files.sizes[RECORDS]);
    if (descriptor >= 0)
        close(descriptor);
    if (records == MAP_FAILED)
        return fail();
    files.sizes[RECORDS] += BLOCK_BYTES;
    files.room = RECORDS_IN_A_BLOCK;
    struct block *block = malloc(sizeof *block);
    *block = (struct block){records, log_number, blocks};
    blocks = block;
    for (int age = 0; block && age < RESIDENT_BLOCKS; age++)
        block = block->earlier;
    if (block)
        madvise(block->records, BLOCK_BYTES, MADV_DONTNEED);
}

struct record *add_record(const struct record *record)
{
    LOCKED;
    if (!files.room && !files.has_failed)
        map_a_block();
    if (files.has_failed)
        return NULL;
    struct record *added = blocks->records + RECORDS_IN_A_BLOCK - files.room--, body = *record;
    memset(body.kind, 0, sizeof body.kind);
    body.thread = this_thread();
    *added = body;
    __atomic_signal_fence(__ATOMIC_RELEASE);
    memcpy(added->kind, record->kind, sizeof added->kind);
    return added;
}

void add_phase(const char *kind, const char *name, word start, word bytes)
{
    if (!is_recording)
        return;
    struct record record = {.after = now(), .before = start, .bytes = bytes};
    record.place = place();
    record.name = stored_text(name);
    strncpy(record.kind, kind, sizeof record.kind);
    add_record(&record);
}

void begin_note(struct note *note, const char *what)
{
    note->file = open_memstream(&note->text, &note->size);
    fprintf(note->file, "{\"what\":\"%s\",\"thread\":%u,", what, this_thread());
}

void end_note(struct note *note)
{
    fputs("}\n", note->file);
    fclose(note->file);
    LOCKED;
    open_log();
    put(NOTES, files.sizes[NOTES], note->text, note->size);
    free(note->text);
}
