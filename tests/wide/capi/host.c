/* A host for the tests. It reads requests, one a line, and does with them what its first argument says:
 *
 *   answer MODEL THREADS STACK_KIB   each thread prints a line for each request: status, text or error in hex, ids
 *   repeat MODEL CALLS STACK_KIB     makes calls of every kind, and prints the bytes in use after each tenth
 */
#define _GNU_SOURCE
#include <foreword.h>
#include <locale.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPECT(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

static const char *model;
static char *requests[4096];
static size_t request_count, calls, failures, stack_size;
static ForewordTokenizer *shared;
static pthread_once_t once = PTHREAD_ONCE_INIT;

static void load_shared(void) { foreword_tokenizer_create(model, NULL, &shared, NULL); }

static int preprocess(const char *request, int by_path, FILE *out) {
    char *text, *constraint, *error;
    uint32_t *ids;
    size_t length;
    int32_t count;
    if (!by_path) pthread_once(&once, load_shared);
    int status = by_path ? foreword_preprocess_chat_request(request, model, &text, &ids, &length, &constraint, &count, &error)
                         : foreword_preprocess_chat_request_with_tokenizer(request, shared, &text, &ids, &length,
                                                                           &constraint, &count, &error);
    EXPECT(status ? error && !text && !ids && !length && !constraint && !count : !error && (size_t)count == length);
    if (out) {
        fprintf(out, "%d ", status);
        for (char *at = status ? error : text; *at; at++) fprintf(out, "%02x", (unsigned char)*at);
        for (size_t i = 0; i < length; i++) fprintf(out, " %u", ids[i]);
        fputc('\n', out);
    }
    foreword_preprocessed_request_free(text, ids, length, constraint);
    foreword_free_string(error);
    return status;
}

/* The first thread goes by path, and so does every third. The others share a handle. */
static void *answer(void *number) {
    char *answers;
    size_t size;
    FILE *out = open_memstream(&answers, &size);
    for (size_t i = 0; i < request_count; i++) preprocess(requests[i], (size_t)number % 3 == 0, out);
    fclose(out);
    return answers;
}

static int count_call(int status) {
    calls++;
    failures += status != 0;
    return status;
}

static void call_everything(const char *request) {
    char *text, *error;
    uint32_t *ids, unknown = 1 << 30;
    size_t length;
    ForewordReply *reply;
#define TEXT_CALL(call) (count_call(call), foreword_free_string(text), foreword_free_string(error))
    count_call(preprocess(request, 1, NULL));
    count_call(preprocess(request, 0, NULL));
    TEXT_CALL(foreword_render_chat_request(request, shared, &text, &error));
    count_call(foreword_tokenizer_encode(shared, "Some text, café", 1, &ids, &length, NULL));
    TEXT_CALL(foreword_tokenizer_decode(shared, ids, length, 0, &text, &error));
    TEXT_CALL(foreword_tokenizer_decode(shared, &unknown, 1, 0, &text, &error));
    count_call(foreword_reply_create(request, shared, &reply, NULL));
    TEXT_CALL(foreword_reply_feed(reply, ids, length, &text, &error));
    TEXT_CALL(foreword_reply_finish(reply, "length", &text, &error));
    foreword_reply_free(reply);
    foreword_free_token_ids(ids, length);
}

static void *call_for_each_request(void *unused) {
    for (size_t i = 0; i < request_count; i++) call_everything(requests[i]);
    return unused;
}

static pthread_t start(void *(*work)(void *), size_t number) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    EXPECT(!pthread_attr_setstacksize(&attributes, stack_size) && !pthread_create(&thread, &attributes, work, (void *)number));
    return thread;
}

/* Each round has a new thread, so that what the library keeps for a thread is measured too. */
static void repeat(size_t total) {
    for (size_t tenth = 1; tenth <= 10; tenth++) {
        while (calls < total * tenth / 10) pthread_join(start(call_for_each_request, 0), NULL);
        size_t pages;
        FILE *statm = fopen("/proc/self/statm", "r");
        EXPECT(fscanf(statm, "%*s %zu", &pages) == 1);
        fclose(statm);
        printf("%zu %zu %zu %zu\n", calls, failures, pages * getpagesize(), mallinfo2().uordblks);
    }
}

static void answer_on_threads(size_t count) {
    pthread_t threads[count];
    for (size_t i = 0; i < count; i++) threads[i] = start(answer, i);
    for (size_t i = 0; i < count; i++) {
        void *answers;
        pthread_join(threads[i], &answers);
        fputs(answers, stdout);
    }
}

int main(int argc, char **argv) {
    EXPECT(argc == 5);
    model = argv[2];
    stack_size = atol(argv[4]) * 1024;
    for (size_t capacity = 0; getline(&requests[request_count], &capacity, stdin) > 0; capacity = 0) request_count++;
    signal(SIGINT, SIG_DFL); /* whatever was inherited, the cases in which Python would step in */
    signal(SIGPIPE, SIG_DFL);
    static struct sigaction before[32], after;
    for (int number = 1; number < 32; number++) sigaction(number, NULL, &before[number]);

    (strcmp(argv[1], "repeat") ? answer_on_threads : repeat)(atol(argv[3]));

    for (int number = 1; number < 32; number++)
        EXPECT(!sigaction(number, NULL, &after) && after.sa_handler == before[number].sa_handler);
    EXPECT(!strcmp(setlocale(LC_ALL, NULL), "C") && !getenv("LC_CTYPE"));
    return 0;
}
