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

enum file { RECORDS, NOTES, DATA };

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct memo *buckets[BUCKETS];
static struct {
    char *paths[3];
    word sizes[3];
    bool has_failed;
    struct record *block;
    size_t room;  // in that block
} files;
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

word hash_of(const void *data, size_t size)
{
    word hash = mixed(1, size), piece = 0;
    size_t whole = size / 8 * 8;
    for (size_t at = 0; at < whole; at += 8) {
        memcpy(&piece, (const char *)data + at, 8);
        hash = mixed(mixed(hash, piece), at);
    }
    memcpy(&piece, (const char *)data + whole, size - whole);
    return mixed(hash, piece);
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

void open_log(void)
{
    static const char *names[] = {"records", "notes", "data"};
    char *parent = getenv("SPLITLAB_LOG"), *folder;
    if (files.paths[0] || files.has_failed)
        return;
    files.has_failed =
        !parent || asprintf(&folder, "%s/%d-XXXXXX", parent, getpid()) < 0 || !mkdtemp(folder);
    for (int file = 0; file < 3 && !files.has_failed; file++)
        files.has_failed = asprintf(&files.paths[file], "%s/%s", folder, names[file]) < 0;
    files.sizes[DATA] = 8;  // so that offset 0 can mean nothing
}

void forget_log(void)
{
    memset(&files, 0, sizeof files);
    memset(buckets, 0, sizeof buckets);
    thread = 0;
}

// A folder needs no room for its contents, so it can say that the disk is full.
static void fail(void)
{
    char *mark;
    if (!files.has_failed && asprintf(&mark, "%s.failed", files.paths[RECORDS]) >= 0)
        mkdir(mark, 0700);
    files.has_failed = true;
}

// No descriptor is kept, as a program may close them all and then use their numbers.
static int opened(enum file file)
{
    open_log();
    return files.has_failed ? -1 : open(files.paths[file], O_RDWR | O_CREAT | O_CLOEXEC, 0600);
}

static void append(enum file file, const void *data, size_t size)
{
    int descriptor = opened(file);
    ssize_t written = descriptor;
    for (size_t done = 0; done < size && written >= 0; done += written)
        written =
            pwrite(descriptor, (const char *)data + done, size - done, files.sizes[file] + done);
    files.sizes[file] += size;
    if (written < 0)
        fail();
    if (descriptor >= 0)
        close(descriptor);
}

// Returns the offset of its length, which its bytes follow. Equal data is stored once.
word stored(enum topic topic, const void *data, size_t size, bool *is_new)
{
    word hash = hash_of(data, size), length = size;
    LOCKED;
    struct memo *memo = find_or_add(topic, hash);
    if (is_new)
        *is_new = !memo->value;
    if (!memo->value) {
        open_log();
        memo->value = files.sizes[DATA];
        append(DATA, &length, sizeof length);
        append(DATA, data, size);
    }
    return memo->value;
}

word stored_text(const char *text) { return text ? stored(TEXT, text, strlen(text), NULL) : 0; }

word stored_answer(enum slot slot, handle object, uint32_t key)
{
    char brief[256] = "";
    size_t size = 0;
    if (!ask(slot, object, key, sizeof brief - 1, brief, &size) && size < sizeof brief)
        return stored_text(brief);
    if (ask(slot, object, key, 0, NULL, &size))
        return 0;
    char *text = calloc(size + 1, 1);
    word offset = text && !ask(slot, object, key, size, text, NULL) ? stored_text(text) : 0;
    free(text);
    return offset;
}

static void map_a_block(void)
{
    size_t size = RECORDS_IN_A_BLOCK * sizeof *files.block;
    int descriptor = opened(RECORDS);
    files.block = MAP_FAILED;
    // Allocated first, or a full disk would kill the program at a write to the mapping.
    if (descriptor >= 0 && !posix_fallocate(descriptor, files.sizes[RECORDS], size))
        files.block = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                           descriptor, files.sizes[RECORDS]);
    files.sizes[RECORDS] += size;
    files.room = files.block == MAP_FAILED ? 0 : RECORDS_IN_A_BLOCK;
    if (!files.room)
        fail();
    if (descriptor >= 0)
        close(descriptor);
}

struct record *add_record(const struct record *record)
{
    LOCKED;
    if (!files.room && !files.has_failed)
        map_a_block();
    if (files.has_failed)
        return NULL;
    struct record *added = files.block + RECORDS_IN_A_BLOCK - files.room--, body = *record;
    memset(body.kind, 0, sizeof body.kind);
    body.thread = this_thread();
    *added = body;
    __atomic_signal_fence(__ATOMIC_RELEASE);
    memcpy(added->kind, record->kind, sizeof added->kind);
    return added;
}

void add_phase(const char *kind, const char *name, word start, word bytes)
{
    struct record record = {.after = now(), .before = start, .bytes = bytes};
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
    append(NOTES, note->text, note->size);
    free(note->text);
}
