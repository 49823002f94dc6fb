// Keeping the headers that a build may have read, since the program may change or remove them.
//
// The layer has no preprocessor. So it keeps every file that a directive or an option might name,
// and the lab later takes the ones that the source really includes.
#include "layer.h"

#include <ctype.h>
#include <limits.h>
#include <sys/stat.h>

#define MOST_FOLDERS 64
#define MOST_FILES 1024
#define LARGEST_FILE (16 << 20)

struct search {
    FILE *list;
    char *folders[MOST_FOLDERS], *found[MOST_FILES];
    int folder_count, found_count;
};

static void scan(struct search *search, const char *text, const char *beside);

static void keep(struct search *search, const char *folder, const char *name, int length)
{
    char joined[2 * PATH_MAX], path[PATH_MAX];
    struct stat status;
    snprintf(joined, sizeof joined, "%s/%.*s", *name == '/' ? "" : folder, length, name);
    if (stat(joined, &status) || !S_ISREG(status.st_mode) || status.st_size > LARGEST_FILE ||
        !realpath(joined, path) || search->found_count == MOST_FILES)
        return;
    for (int i = 0; i < search->found_count; i++)
        if (!strcmp(search->found[i], path))
            return;
    FILE *file = fopen(path, "rbe");
    if (!file)
        return;
    char *text = calloc(status.st_size + 1, 1);
    size_t size = fread(text, 1, status.st_size, file);
    fclose(file);
    fprintf(search->list, "%s[%llu,%llu]", search->found_count ? "," : "", stored_text(path),
            stored(text, size));
    search->found[search->found_count++] = strdup(path);
    *strrchr(path, '/') = 0;
    scan(search, text, path);
    free(text);
}

// A name is what stands in quotes, or a word that ends like a file's name.
static void scan_line(struct search *search, const char *at, const char *end, const char *beside)
{
    for (int length; at < end; at += length + 1) {
        bool is_quoted = *at == '"' || *at == '<';
        length = strcspn(at += is_quoted, is_quoted ? "\">\\\n" : " \t\r\n\"<>(),=\\");
        const char *dot = memrchr(at, '.', length);
        if (length && (is_quoted || (dot && isalpha((unsigned char)dot[1]) && !isdigit(*at)))) {
            keep(search, beside, at, length);
            for (int i = 0; i < search->folder_count; i++)
                keep(search, search->folders[i], at, length);
        }
        length -= !is_quoted && (at[length] == '"' || at[length] == '<');
    }
}

static void scan(struct search *search, const char *text, const char *beside)
{
    for (const char *mark = text; (mark = strchr(mark, '#')); mark++) {
        const char *directive = mark + 1 + strspn(mark + 1, " \t");
        if (!strncmp(directive, "include", 7) || !strncmp(directive, "define", 6))
            scan_line(search, directive, strchrnul(directive, '\n'), beside);
    }
}

void print_headers(FILE *file, const char *source, const char *options)
{
    struct search search = {file, {strdup(".")}, .folder_count = 1};
    options = options ? options : "";
    for (const char *at = options; (at = strstr(at, "-I")) && search.folder_count < MOST_FOLDERS;) {
        at += 2 + strspn(at + 2, " ");
        bool is_quoted = *at == '"';
        at += is_quoted;
        search.folders[search.folder_count++] = strndup(at, strcspn(at, is_quoted ? "\"" : " "));
    }
    fputs(",\"files\":[", file);
    if (source && strstr(source, "include")) {
        scan(&search, source, ".");
        scan_line(&search, options, strchr(options, 0), ".");
    }
    fputs("]", file);
    while (search.folder_count)
        free(search.folders[--search.folder_count]);
    while (search.found_count)
        free(search.found[--search.found_count]);
}
