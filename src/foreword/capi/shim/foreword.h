/* Foreword: from an OpenAI-style request to a model's token ids, and from its ids back to a reply.
 *
 * - Strings are UTF-8 and end with a NUL. Inputs are not kept after a call returns.
 * - A call that returns int returns a ForewordStatus. After a failure every output is NULL or zero.
 * - error_out may be NULL. Otherwise it gets NULL on success, or a message to free with foreword_free_string.
 * - Any thread may make any call, and handles may be shared. Every free function accepts NULL.
 */
#ifndef FOREWORD_H
#define FOREWORD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Raised when a declaration below changes its meaning. Compare it with foreword_abi_version(). */
#define FOREWORD_ABI_VERSION 1

typedef enum {
    FOREWORD_SUCCESS = 0,
    FOREWORD_INVALID_ARGUMENT = 1, /* a null pointer, invalid UTF-8, or a handle that was freed */
    FOREWORD_TOKENIZER_ERROR = 2,  /* the library cannot start, the model cannot be loaded, or an id is unknown */
    FOREWORD_PARSING_ERROR = 3,    /* bad JSON, or a request that is refused or that the template fails on */
    FOREWORD_MEMORY_ERROR = 4,
    FOREWORD_UNKNOWN_ERROR = 99
} ForewordStatus;

typedef struct ForewordTokenizer ForewordTokenizer;
typedef struct ForewordReply ForewordReply;

uint32_t foreword_abi_version(void);

/* tokenizer_path is a model's folder, its tokenizer.json, or a Hub id.
 * options_json is NULL or an object with the options of Frontend.load, such as {"max_model_len": 8192}. */
int foreword_tokenizer_create(const char *tokenizer_path, const char *options_json, ForewordTokenizer **handle_out,
                              char **error_out);
/* Calls in progress and open replies go on working. */
void foreword_tokenizer_free(ForewordTokenizer *handle);

/* The prompt of a chat request. The model is loaded on first use, with default options, and kept.
 * tool_constraints_json_out may be NULL. It gets NULL if the reply is free, else ["json_schema", "..."] or
 * ["structural_tag", "..."]. A prompt whose text holds a NUL is refused; foreword_render_chat_request takes it. */
int foreword_preprocess_chat_request(const char *request_json, const char *tokenizer_path, char **prompt_text_out,
                                     uint32_t **token_ids_out, size_t *token_ids_len_out,
                                     char **tool_constraints_json_out, int32_t *prompt_tokens_out, char **error_out);
int foreword_preprocess_chat_request_with_tokenizer(const char *request_json, ForewordTokenizer *handle,
                                                    char **prompt_text_out, uint32_t **token_ids_out,
                                                    size_t *token_ids_len_out, char **tool_constraints_json_out,
                                                    int32_t *prompt_tokens_out, char **error_out);
void foreword_preprocessed_request_free(char *prompt_text, uint32_t *token_ids, size_t token_ids_len,
                                        char *tool_constraints_json);

/* All that an engine needs, as /v1/chat/completions/render gives it: ids, sampling settings, constraint and media. */
int foreword_render_chat_request(const char *request_json, ForewordTokenizer *handle, char **render_json_out,
                                 char **error_out);

/* Control tokens in the text keep their meaning. Free the ids with foreword_free_token_ids. */
int foreword_tokenizer_encode(ForewordTokenizer *handle, const char *text, int add_special_tokens,
                              uint32_t **token_ids_out, size_t *token_ids_len_out, char **error_out);
/* token_ids may be NULL if there are none. A text that holds a NUL is refused; a reply gives it as JSON. */
int foreword_tokenizer_decode(ForewordTokenizer *handle, const uint32_t *token_ids, size_t token_ids_len,
                              int skip_special_tokens, char **text_out, char **error_out);

/* Reads what the model generates for a chat request. Feeding and finishing give a JSON array of events,
 * such as [{"type": "text", "text": "Hi"}]. After a "finish" event, the engine can stop. */
int foreword_reply_create(const char *request_json, ForewordTokenizer *handle, ForewordReply **reply_out,
                          char **error_out);
int foreword_reply_feed(ForewordReply *reply, const uint32_t *token_ids, size_t token_ids_len, char **events_json_out,
                        char **error_out);
/* reason is the engine's, such as "stop" or "length". */
int foreword_reply_finish(ForewordReply *reply, const char *reason, char **events_json_out, char **error_out);
void foreword_reply_free(ForewordReply *reply);

void foreword_free_string(char *text);
void foreword_free_token_ids(uint32_t *token_ids, size_t token_ids_len);

#ifdef __cplusplus
}
#endif

#endif
