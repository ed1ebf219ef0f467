/* The C side of capi.py. Reads batches of requests, one a line and ended by an empty line. For each request it writes
 * the CPU seconds that the call took, the number of ids, and the ids. */
#include <foreword.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void check(int status, char **error) {
    if (!status) return;
    fprintf(stderr, "%s\n", *error);
    exit(status);
}

static void measure(const char *request, ForewordTokenizer *tokenizer, FILE *results) {
    char *text, *constraint, *error;
    uint32_t *ids;
    size_t length;
    int32_t count;
    double start = cpu_seconds();
    check(foreword_preprocess_chat_request_with_tokenizer(request, tokenizer, &text, &ids, &length, &constraint, &count,
                                                          &error), &error);
    foreword_preprocessed_request_free(text, NULL, 0, constraint);
    double spent = cpu_seconds() - start;
    fwrite(&spent, sizeof spent, 1, results);
    fwrite(&count, sizeof count, 1, results);
    fwrite(ids, sizeof *ids, length, results);
    foreword_free_token_ids(ids, length);
}

int main(int argc, char **argv) {
    ForewordTokenizer *tokenizer;
    char *error, *line = NULL, **batch = NULL;
    size_t capacity = 0, count = 0;
    if (argc != 3) return 1;
    check(foreword_tokenizer_create(argv[1], NULL, &tokenizer, &error), &error);
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0; line = NULL, capacity = 0) {
        if (length > 1) {
            batch = realloc(batch, ++count * sizeof *batch);
            batch[count - 1] = line;
            continue;
        }
        FILE *results = fopen(argv[2], "wb"); /* a file, since a pipe would wake its reader between calls */
        for (size_t i = 0; i < count; i++) measure(batch[i], tokenizer, results);
        fclose(results);
        while (count) free(batch[--count]);
        free(line);
        puts("done");
        fflush(stdout);
    }
    return 0;
}
