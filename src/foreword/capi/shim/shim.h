/* What the shim's files share. */
#include <stdbool.h>

#include "foreword.h"

#include "bridge.h"

/* Runs the operation in Python, which it starts if need be. Takes a lot of stack. */
void run_in_python(Call *call);
/* The same, on a stack that is deep enough whatever the caller's. */
void run_on_deep_stack(Call *call);
/* A host that runs Python may hold the GIL, and must not while it waits for another thread. */
void without_gil(void (*wait)(void *), void *argument);

bool is_utf8(const char *text);
/* A copy of a Python str or bytes object, or NULL without memory. They are immutable, so this needs no GIL. */
char *copy_as_utf8(uintptr_t object, size_t *size);
