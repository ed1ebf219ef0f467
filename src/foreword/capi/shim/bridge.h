/* What C and Python share. cffi reads this file too, so it has no preprocessor lines. */

typedef struct Call Call;

/* One call: the public function fills the inputs, and Python the outputs. */
struct Call {
    void (*operation)(Call *);
    uintptr_t handle;
    const char *path;
    const char *text;
    const uint32_t *ids;
    size_t ids_len;
    int flag;

    int status;
    int was_interrupted;
    char *error;
    uintptr_t handle_out;
    char *text_out;
    uint32_t *ids_out;
    size_t ids_len_out;
    char *constraint_out;
};

/* Each copies its arguments and sets the status. Null pointers stand for outputs that the operation does not have. */
void succeed(Call *call, const char *text, size_t text_len, const void *ids, size_t ids_len, const char *constraint);
void fail(Call *call, int status, const char *message);
