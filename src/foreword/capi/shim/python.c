/* Starts Python, or joins the host's. cffi's own start-up would print failures, exit on some, and return 0 for others. */
#include <Python.h>

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#include "shim.h"

#include "environment.h" /* generated: INTERPRETER, and START_CODE, which is start.py with this environment's values */
#include "operations.h"

#define SERIES Py_STRINGIFY(PY_MAJOR_VERSION) "." Py_STRINGIFY(PY_MINOR_VERSION)

static pthread_once_t once = PTHREAD_ONCE_INIT;
static atomic_bool is_ready;
static char failure[1024];

static bool refuse(const char *reason) {
    snprintf(failure, sizeof failure, "Foreword cannot start: %.700s. Build the library again with `foreword capi`, "
             "in the Python environment that it is to use.", reason);
    return false;
}

static PyStatus initialize_isolated(void) {
    PyPreConfig early;
    PyPreConfig_InitIsolatedConfig(&early); /* leaves the host's locale alone */
    early.utf8_mode = 1;
    PyStatus status = Py_PreInitialize(&early);
    if (PyStatus_Exception(status)) return status;
    PyConfig config;
    PyConfig_InitIsolatedConfig(&config); /* and its signals and streams; ignores PYTHONHOME and the like */
    status = PyConfig_SetBytesString(&config, &config.executable, INTERPRETER);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    return status;
}

static bool start_interpreter(void) {
    if (access(INTERPRETER, F_OK)) return refuse(INTERPRETER " is gone");
    /* Extension modules look for libpython's symbols globally, where dlopen(RTLD_LOCAL) has not put them. */
    Dl_info libpython;
    if (dladdr(Py_None, &libpython)) dlopen(libpython.dli_fname, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
    struct sigaction interrupt;
    sigaction(SIGINT, NULL, &interrupt);
    PyStatus status = initialize_isolated();
    if (PyStatus_Exception(status)) return refuse(status.err_msg ? status.err_msg : "Python exited");
    /* The first import of this module takes over a default SIGINT, whatever the configuration says. */
    Py_XDECREF(PyImport_ImportModule("_signal"));
    PyErr_Clear();
    if (interrupt.sa_handler == SIG_DFL) sigaction(SIGINT, &interrupt, NULL);
    PyEval_SaveThread();
    return true;
}

static bool import_foreword(void) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *names = PyDict_New();
    PyObject *result = names ? PyRun_String(START_CODE, Py_file_input, names, names) : NULL;
    PyObject *problem = result ? PyDict_GetItemString(names, "problem") : NULL;
    const char *reason = problem ? PyUnicode_AsUTF8(problem) : NULL;
    bool is_imported = reason && !*reason;
    if (!is_imported) refuse(reason ? reason : "its start-up code failed");
    PyErr_Clear();
    Py_XDECREF(result);
    Py_XDECREF(names);
    PyGILState_Release(gil);
    return is_imported;
}

/* cffi connects the operations on the first call to one. Freeing no reply is a call that does nothing else. */
static bool connect_operations(void) {
    Call call = {.status = FOREWORD_UNKNOWN_ERROR};
    /* On Python 3.11, cffi takes this type's version tag for a lock, and spins for ever if the host has used the type.
     * This clears the tag, and the GIL keeps it clear. */
    PyGILState_STATE gil = PyGILState_Ensure();
    PyType_Modified(&PyCapsule_Type);
    python_free_reply(&call);
    PyGILState_Release(gil);
    free(call.error);
    return !call.status || refuse("it does not match the installed Foreword or cffi");
}

static void note_shutdown(void) {
    refuse("the host has shut Python down");
    is_ready = false;
}

static void start(void) {
    /* In a host that runs Python, these symbols are the host's. */
    if (strncmp(Py_GetVersion(), SERIES ".", strlen(SERIES ".")))
        refuse("it was built for Python " SERIES ", and this process runs another version");
    else if ((Py_IsInitialized() || start_interpreter()) && import_foreword())
        is_ready = connect_operations();
    if (is_ready) Py_AtExit(note_shutdown);
}

static void start_once(void *unused) {
    (void)unused;
    pthread_once(&once, start);
}

void without_gil(void (*wait)(void *), void *argument) {
    bool is_python_thread = Py_IsInitialized() && PyGILState_GetThisThreadState();
    PyThreadState *holder = is_python_thread && PyGILState_Check() ? PyEval_SaveThread() : NULL;
    wait(argument);
    if (holder) PyEval_RestoreThread(holder);
}

void run_in_python(Call *call) {
    if (!is_ready) without_gil(start_once, NULL);
    if (!is_ready) return fail(call, FOREWORD_TOKENIZER_ERROR, failure);
    call->status = FOREWORD_UNKNOWN_ERROR; /* only succeed() makes it 0 */
    call->operation(call);
    if (call->status && !call->error) fail(call, call->status, "Python did not complete the call.");
    if (call->was_interrupted) PyErr_SetInterrupt(); /* Ctrl-C was meant for the host's own Python code */
}
