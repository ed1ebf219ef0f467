/* The C side of capi.py. Reads batches of requests, one a line and ended by an empty line. It answers each batch with
 * a line: the CPU seconds spent in the library, then the number and the checksum of each request's ids. */
#include <foreword.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* zlib's, as on the Python side, so that both do the same work between calls. Its header is often not installed. */
unsigned long crc32(unsigned long start, const void *data, unsigned size);

typedef struct {
    char *body;
    size_t tokens;
    unsigned long checksum;
} Request;

static char *error;

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void check(int status) {
    if (!status) return;
    fprintf(stderr, "%s\n", error);
    exit(status);
}

static double measure(ForewordTokenizer *tokenizer, Request *batch, size_t count) {
    char *text = NULL, *constraint = NULL;
    uint32_t *ids = NULL;
    size_t length = 0;
    int32_t tokens;
    double spent = 0;
    for (Request *request = batch; request < batch + count; request++) {
        double before = cpu_seconds();
        foreword_preprocessed_request_free(text, ids, length, constraint);
        check(foreword_preprocess_chat_request_with_tokenizer(request->body, tokenizer, &text, &ids, &length,
                                                              &constraint, &tokens, &error));
        spent += cpu_seconds() - before;
        request->tokens = length;
        request->checksum = crc32(0, ids, length * sizeof *ids);
    }
    foreword_preprocessed_request_free(text, ids, length, constraint);
    return spent;
}

int main(int argc, char **argv) {
    ForewordTokenizer *tokenizer;
    Request *batch = NULL;
    char *line = NULL;
    size_t capacity = 0, count = 0;
    if (argc != 2) return 1;
    check(foreword_tokenizer_create(argv[1], NULL, &tokenizer, &error));
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0; line = NULL, capacity = 0) {
        if (length > 1) {
            batch = realloc(batch, ++count * sizeof *batch);
            batch[count - 1].body = line;
            continue;
        }
        printf("%.9f", measure(tokenizer, batch, count));
        for (size_t i = 0; i < count; i++) printf(" %zu %lu", batch[i].tokens, batch[i].checksum);
        puts("");
        fflush(stdout);
        while (count) free(batch[--count].body);
        free(line);
    }
    return 0;
}
