/* Copies results to memory that the host owns, so that freeing them never needs Python. */
#include <stdlib.h>
#include <string.h>

#include "shim.h"

void fail(Call *call, int status, const char *message) {
    free(call->text_out);
    free(call->ids_out);
    free(call->constraint_out);
    free(call->error);
    *call = (Call){.status = status, .error = strdup(message), .was_interrupted = call->was_interrupted};
}

void succeed(Call *call, uintptr_t text, const void *ids, size_t ids_len, uintptr_t constraint) {
    size_t text_size, constraint_size;
    if ((text && !(call->text_out = copy_as_utf8(text, &text_size))) ||
        (constraint && !(call->constraint_out = copy_as_utf8(constraint, &constraint_size))) ||
        (ids_len && !(call->ids_out = malloc(ids_len * sizeof(uint32_t)))))
        return fail(call, FOREWORD_MEMORY_ERROR, "There is no memory for the result.");
    if (text && strlen(call->text_out) != text_size)
        return fail(call, FOREWORD_PARSING_ERROR,
                    "The text holds a NUL, which a C string cannot. Remove it, or use a call that gives JSON: "
                    "foreword_render_chat_request for a prompt, foreword_reply_feed for generated ids.");
    if (ids_len) memcpy(call->ids_out, ids, ids_len * sizeof(uint32_t));
    call->ids_len_out = ids_len;
    call->status = FOREWORD_SUCCESS;
}
