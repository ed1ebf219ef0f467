/* Python's limits on recursion assume a stack of megabytes. A caller with less gets a thread that stands in for it.
 * Counting a request's brackets would not do: JSON also nests inside strings, and templates recurse. */
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>

#include "shim.h"

enum { ENOUGH_STACK = 6 << 20, STAND_IN_STACK = 16 << 20 };

typedef struct {
    pthread_t thread;
    sem_t asked, answered;
    Call *call; /* NULL asks the thread to end */
} StandIn;

static pthread_key_t stand_in_key;
static bool has_key;

static bool has_enough_stack(void) {
    static _Thread_local struct {
        bool is_known;
        void *bottom;
        size_t size;
    } stack;
    pthread_attr_t attributes;
    if (!stack.is_known && !pthread_getattr_np(pthread_self(), &attributes)) {
        pthread_attr_getstack(&attributes, &stack.bottom, &stack.size);
        pthread_attr_destroy(&attributes);
    }
    stack.is_known = true;
    uintptr_t room = (uintptr_t)__builtin_frame_address(0) - (uintptr_t)stack.bottom;
    return room >= ENOUGH_STACK && room <= stack.size; /* a coroutine runs outside its thread's stack */
}

static void wait_for(void *semaphore) {
    while (sem_wait(semaphore)) continue; /* a signal interrupted it */
}

static void *serve(void *argument) {
    StandIn *self = argument;
    while (wait_for(&self->asked), self->call) {
        run_in_python(self->call);
        sem_post(&self->answered);
    }
    free(self);
    return NULL;
}

static void dismiss(void *argument) {
    StandIn *stand_in = argument;
    stand_in->call = NULL;
    sem_post(&stand_in->asked);
}

__attribute__((constructor)) static void create_key(void) { has_key = !pthread_key_create(&stand_in_key, dismiss); }

static StandIn *start_stand_in(void) {
    StandIn *stand_in = calloc(1, sizeof *stand_in);
    if (!stand_in) return NULL;
    sem_init(&stand_in->asked, 0, 0);
    sem_init(&stand_in->answered, 0, 0);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STAND_IN_STACK);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigset_t all, callers; /* the host's signals belong on the host's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    int failed = pthread_create(&stand_in->thread, &attributes, serve, stand_in);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    pthread_attr_destroy(&attributes);
    if (failed)
        free(stand_in);
    else if (pthread_setspecific(stand_in_key, stand_in))
        dismiss(stand_in);
    return pthread_getspecific(stand_in_key);
}

static void run_on_stand_in(Call *call) {
    StandIn *stand_in = has_key ? pthread_getspecific(stand_in_key) : NULL;
    if (!stand_in && !(has_key && (stand_in = start_stand_in())))
        return fail(call, FOREWORD_MEMORY_ERROR, "Cannot start a thread. Call from one with a stack of 8 MiB.");
    stand_in->call = call;
    sem_post(&stand_in->asked);
    without_gil(wait_for, &stand_in->answered);
}

void run_on_deep_stack(Call *call) {
    int cancellation; /* a thread cancelled in mid-call would take Python's locks with it */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    (has_enough_stack() ? run_in_python : run_on_stand_in)(call);
    pthread_setcancelstate(cancellation, NULL);
}
