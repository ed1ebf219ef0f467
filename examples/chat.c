/* Prepares a chat request, then reads a reply to it token by token.
 *
 *     foreword capi --out build
 *     cc examples/chat.c $(PKG_CONFIG_PATH=build pkg-config --cflags --libs foreword) -o build/chat
 *     build/chat HuggingFaceTB/SmolLM2-135M-Instruct
 */
#include <foreword.h>
#include <stdio.h>
#include <stdlib.h>

static const char *REQUEST = "{\"messages\": [{\"role\": \"user\", \"content\": \"Hello!\"}], \"stop\": \"Bye\"}";
static char *error;

static void check(int status) {
    if (status == FOREWORD_SUCCESS) return;
    fprintf(stderr, "error %d: %s\n", status, error ? error : "out of memory");
    foreword_free_string(error);
    exit(status);
}

static void print_prompt(ForewordTokenizer *tokenizer) {
    char *text, *constraint;
    uint32_t *ids;
    size_t length;
    int32_t count;
    check(foreword_preprocess_chat_request_with_tokenizer(REQUEST, tokenizer, &text, &ids, &length, &constraint, &count,
                                                          &error));
    printf("%s\n%d tokens:", text, count);
    for (size_t i = 0; i < length; i++) printf(" %u", ids[i]);
    printf("\nconstraint: %s\n", constraint ? constraint : "none");
    foreword_preprocessed_request_free(text, ids, length, constraint);
}

static void print_reply(ForewordTokenizer *tokenizer, const uint32_t *generated, size_t length) {
    ForewordReply *reply;
    char *events;
    check(foreword_reply_create(REQUEST, tokenizer, &reply, &error));
    for (size_t i = 0; i < length; i++) {
        check(foreword_reply_feed(reply, &generated[i], 1, &events, &error));
        puts(events);
        foreword_free_string(events);
    }
    check(foreword_reply_finish(reply, "stop", &events, &error));
    puts(events);
    foreword_free_string(events);
    foreword_reply_free(reply);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s MODEL\n", argv[0]);
        return 1;
    }
    ForewordTokenizer *tokenizer;
    check(foreword_tokenizer_create(argv[1], "{\"max_model_len\": 2048}", &tokenizer, &error));
    print_prompt(tokenizer);

    uint32_t *generated; /* an engine would generate these */
    size_t length;
    check(foreword_tokenizer_encode(tokenizer, "Hi there. Bye", 0, &generated, &length, &error));
    print_reply(tokenizer, generated, length);
    foreword_free_token_ids(generated, length);
    foreword_tokenizer_free(tokenizer);
    return 0;
}
