/* The public functions: check the arguments, run the operation, and hand out its results. */
#include <stdlib.h>

#include "shim.h"

#include "operations.h" /* generated: python_<name> for each operation in calls.py */

#define REQUIRED(pointer) check(&call, (pointer) != NULL, #pointer " is NULL, but it is required.")
#define OPTIONAL_TEXT(text) check(&call, !(text) || is_utf8(text), #text " is not valid UTF-8. Send UTF-8.")
#define REQUIRED_TEXT(text) (REQUIRED(text), OPTIONAL_TEXT(text))
#define TOKEN_IDS(ids, length) check(&call, (ids) || !(length), #ids " is NULL, but " #length " is not 0.")
/* A failed call holds only zeros, so this also clears the outputs. */
#define GIVE(output, value) ((output) ? (void)(*(output) = (value)) : (void)0)

static void check(Call *call, bool holds, const char *message) {
    if (!holds && !call->status) fail(call, FOREWORD_INVALID_ARGUMENT, message);
}

static int run(Call *call, char **error_out) {
    if (!call->status) run_on_deep_stack(call);
    GIVE(error_out, call->error);
    if (!error_out) free(call->error);
    return call->status;
}

static int run_for_text(Call *call, char **text_out, char **error_out) {
    run(call, error_out);
    GIVE(text_out, call->text_out);
    return call->status;
}

static void release(void (*operation)(Call *), void *handle) {
    if (handle) run(&(Call){operation, .handle = (uintptr_t)handle}, NULL);
}

static int preprocess(Call call, const char *request_json, char **prompt_text_out, uint32_t **token_ids_out,
                      size_t *token_ids_len_out, char **tool_constraints_json_out, int32_t *prompt_tokens_out,
                      char **error_out) {
    call.text = request_json;
    call.flag = tool_constraints_json_out != NULL;
    REQUIRED_TEXT(request_json);
    REQUIRED(prompt_text_out);
    REQUIRED(token_ids_out);
    REQUIRED(token_ids_len_out);
    REQUIRED(prompt_tokens_out);
    run_for_text(&call, prompt_text_out, error_out);
    GIVE(token_ids_out, call.ids_out);
    GIVE(token_ids_len_out, call.ids_len_out);
    GIVE(tool_constraints_json_out, call.constraint_out);
    GIVE(prompt_tokens_out, (int32_t)call.ids_len_out);
    return call.status;
}

int foreword_preprocess_chat_request(const char *request_json, const char *tokenizer_path, char **prompt_text_out,
                                     uint32_t **token_ids_out, size_t *token_ids_len_out,
                                     char **tool_constraints_json_out, int32_t *prompt_tokens_out, char **error_out) {
    Call call = {python_preprocess, .path = tokenizer_path};
    REQUIRED_TEXT(tokenizer_path);
    return preprocess(call, request_json, prompt_text_out, token_ids_out, token_ids_len_out, tool_constraints_json_out,
                      prompt_tokens_out, error_out);
}

int foreword_preprocess_chat_request_with_tokenizer(const char *request_json, ForewordTokenizer *handle,
                                                    char **prompt_text_out, uint32_t **token_ids_out,
                                                    size_t *token_ids_len_out, char **tool_constraints_json_out,
                                                    int32_t *prompt_tokens_out, char **error_out) {
    Call call = {python_preprocess, .handle = (uintptr_t)handle};
    REQUIRED(handle);
    return preprocess(call, request_json, prompt_text_out, token_ids_out, token_ids_len_out, tool_constraints_json_out,
                      prompt_tokens_out, error_out);
}

int foreword_tokenizer_create(const char *tokenizer_path, const char *options_json, ForewordTokenizer **handle_out,
                              char **error_out) {
    Call call = {python_create_tokenizer, .path = tokenizer_path, .text = options_json ? options_json : "{}"};
    REQUIRED_TEXT(tokenizer_path);
    OPTIONAL_TEXT(options_json);
    REQUIRED(handle_out);
    run(&call, error_out);
    GIVE(handle_out, (ForewordTokenizer *)call.handle_out);
    return call.status;
}

int foreword_render_chat_request(const char *request_json, ForewordTokenizer *handle, char **render_json_out,
                                 char **error_out) {
    Call call = {python_render, .handle = (uintptr_t)handle, .text = request_json};
    REQUIRED_TEXT(request_json);
    REQUIRED(handle);
    REQUIRED(render_json_out);
    return run_for_text(&call, render_json_out, error_out);
}

int foreword_tokenizer_encode(ForewordTokenizer *handle, const char *text, int add_special_tokens,
                              uint32_t **token_ids_out, size_t *token_ids_len_out, char **error_out) {
    Call call = {python_encode, .handle = (uintptr_t)handle, .text = text, .flag = add_special_tokens};
    REQUIRED(handle);
    REQUIRED_TEXT(text);
    REQUIRED(token_ids_out);
    REQUIRED(token_ids_len_out);
    run(&call, error_out);
    GIVE(token_ids_out, call.ids_out);
    GIVE(token_ids_len_out, call.ids_len_out);
    return call.status;
}

int foreword_tokenizer_decode(ForewordTokenizer *handle, const uint32_t *token_ids, size_t token_ids_len,
                              int skip_special_tokens, char **text_out, char **error_out) {
    Call call = {python_decode, .handle = (uintptr_t)handle, .ids = token_ids, .ids_len = token_ids_len,
                 .flag = skip_special_tokens};
    REQUIRED(handle);
    TOKEN_IDS(token_ids, token_ids_len);
    REQUIRED(text_out);
    return run_for_text(&call, text_out, error_out);
}

int foreword_reply_create(const char *request_json, ForewordTokenizer *handle, ForewordReply **reply_out,
                          char **error_out) {
    Call call = {python_create_reply, .handle = (uintptr_t)handle, .text = request_json};
    REQUIRED_TEXT(request_json);
    REQUIRED(handle);
    REQUIRED(reply_out);
    run(&call, error_out);
    GIVE(reply_out, (ForewordReply *)call.handle_out);
    return call.status;
}

int foreword_reply_feed(ForewordReply *reply, const uint32_t *token_ids, size_t token_ids_len, char **events_json_out,
                        char **error_out) {
    Call call = {python_feed_reply, .handle = (uintptr_t)reply, .ids = token_ids, .ids_len = token_ids_len};
    REQUIRED(reply);
    TOKEN_IDS(token_ids, token_ids_len);
    REQUIRED(events_json_out);
    return run_for_text(&call, events_json_out, error_out);
}

int foreword_reply_finish(ForewordReply *reply, const char *reason, char **events_json_out, char **error_out) {
    Call call = {python_finish_reply, .handle = (uintptr_t)reply, .text = reason};
    REQUIRED(reply);
    REQUIRED_TEXT(reason);
    REQUIRED(events_json_out);
    return run_for_text(&call, events_json_out, error_out);
}

uint32_t foreword_abi_version(void) { return FOREWORD_ABI_VERSION; }

void foreword_tokenizer_free(ForewordTokenizer *handle) { release(python_free_tokenizer, handle); }

void foreword_reply_free(ForewordReply *reply) { release(python_free_reply, reply); }

void foreword_free_string(char *text) { free(text); }

void foreword_free_token_ids(uint32_t *token_ids, size_t token_ids_len) {
    (void)token_ids_len;
    free(token_ids);
}

void foreword_preprocessed_request_free(char *prompt_text, uint32_t *token_ids, size_t token_ids_len,
                                        char *tool_constraints_json) {
    free(prompt_text);
    foreword_free_token_ids(token_ids, token_ids_len);
    free(tool_constraints_json);
}
