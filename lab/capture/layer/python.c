// In the lab's own process: asking Python which line of the user's code led to a call.
#include "layer.h"

#include <dlfcn.h>

#define PYTHON(type, name, ...) ((type (*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, #name))

static void *here;
static __thread struct {
    bool is_on;
    word place;
    void *state;  // if the thread had the interpreter's lock
} aside;
static uint32_t first_thread;
static bool has_several_threads;
static struct {
    void *(*state)(void), *(*error)(void), *(*call)(void *), *(*save)(void);
    int (*has_lock)(void), (*take_lock)(void);
    void (*give_lock)(int), (*release)(void *), (*restore)(void *);
} python;

// It is called with the interpreter's lock.
void ask_for_places(void *function)
{
    if (function && !python.call) {
        python.state = PYTHON(void *, PyGILState_GetThisThreadState, void);
        python.error = PYTHON(void *, PyErr_Occurred, void);
        python.save = PYTHON(void *, PyEval_SaveThread, void);
        python.restore = PYTHON(void, PyEval_RestoreThread, void *);
        python.has_lock = PYTHON(int, PyGILState_Check, void);
        python.take_lock = PYTHON(int, PyGILState_Ensure, void);
        python.give_lock = PYTHON(void, PyGILState_Release, int);
        python.release = PYTHON(void, Py_DecRef, void *);
        python.call = PYTHON(void *, PyObject_CallNoArgs, void *);
    }
    here = python.call ? function : NULL;
    first_thread = has_several_threads = 0;
}

static int raise_again(void *error)
{
    void **parts = error;
    PYTHON(void, PyErr_Restore, void *, void *, void *)(parts[0], parts[1], parts[2]);
    free(parts);
    return -1;
}

// The address of a string that Python keeps, or 0.
word place(void)
{
    if (aside.is_on)
        return aside.place;
    if (!here || !python.state())
        return 0;
    first_thread = first_thread ? first_thread : this_thread();
    has_several_threads |= first_thread != this_thread();
    // Another thread may hold the lock while it waits for something that the caller holds.
    if (has_several_threads && !python.has_lock())
        return 0;
    int state = python.take_lock();
    bool can_ask = here && !python.error();  // a destructor may run while an error is raised
    void *found = can_ask ? python.call(here) : NULL;
    if (can_ask && !found) {  // a signal's handler raised, which the program must yet see
        void **parts = calloc(3, sizeof *parts);
        PYTHON(void, PyErr_Fetch, void **, void **, void **)(parts, parts + 1, parts + 2);
        PYTHON(int, Py_AddPendingCall, int (*)(void *), void *)(raise_again, parts);
    }
    python.release(found);
    python.give_lock(state);
    return (word)found;
}

// Between these two the thread may block, so it neither holds the interpreter's lock nor asks for
// it.
void step_aside(void)
{
    word where = place();
    bool has_lock = python.call && python.state() && python.has_lock();
    aside = (typeof(aside)){true, where, has_lock ? python.save() : NULL};
}

void step_back(void)
{
    if (aside.state)
        python.restore(aside.state);
    aside = (typeof(aside)){false};
}
