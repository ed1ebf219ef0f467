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

/* Each copies its arguments and sets the status. A text or constraint is the id() of a str or bytes object, or 0. */
void succeed(Call *call, uintptr_t text, const void *ids, size_t ids_len, uintptr_t constraint);
void fail(Call *call, int status, const char *message);
