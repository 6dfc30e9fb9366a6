/* Touching a mapped page that its file no longer has is SIGBUS. For our files, the handler puts plain
 * memory in the mapping's place and lets the write go on. Any other SIGBUS is the program's. */

#include "core.h"
#include <errno.h>
#include <signal.h>
#include <sys/mman.h>

enum { MOST_MAPPINGS = 8, LOOK_EVERY_NS = 50000000 };

/* The handler reads these on any thread. */
static volatile struct {
    char *start;
    size_t size;
    bool has_faulted;
} mappings[MOST_MAPPINGS];
static struct sigaction programs_action;
static volatile bool is_passed_on;
volatile int64_t next_look_ns;

pthread_t latest_writer;

static bool replace_mapping_at(char *address)
{
    for (int i = 0; i < MOST_MAPPINGS; i++) {
        char *start = mappings[i].start;
        if (start && address >= start && address < start + mappings[i].size) {
            int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
            mappings[i].has_faulted = true;
            return mmap(start, mappings[i].size, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED;
        }
    }
    return false;
}

static void on_sigbus(int number, siginfo_t *info, void *context)
{
    int programs_errno = errno;
    bool was_sent = info->si_code <= 0;
    if (was_sent || !replace_mapping_at(info->si_addr)) {
        /* A handler that was installed over ours hands the signal back when it is done. */
        struct sigaction by_default = {.sa_handler = SIG_DFL};
        sigaction(SIGBUS, is_passed_on ? &by_default : &programs_action, NULL);
        is_passed_on = true;
        next_look_ns = 0;
        if (was_sent) /* a real fault comes again by itself */
            raise(SIGBUS);
    }
    errno = programs_errno;
}

static bool is_installed(struct sigaction *current)
{
    return sigaction(SIGBUS, NULL, current) == 0 && current->sa_sigaction == on_sigbus;
}

/* A library may install a handler at any time, and a fault in a thread that blocks the signal is fatal. */
void claim_sigbus(int64_t time_ns)
{
    struct sigaction current, ours = {.sa_sigaction = on_sigbus, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    if (!is_installed(&current)) {
        programs_action = current;
        is_passed_on = false;
        sigaction(SIGBUS, &ours, NULL);
    }
    sigset_t just_sigbus;
    sigemptyset(&just_sigbus);
    sigaddset(&just_sigbus, SIGBUS);
    pthread_sigmask(SIG_UNBLOCK, &just_sigbus, NULL);
    latest_writer = pthread_self();
    next_look_ns = time_ns + LOOK_EVERY_NS;
}

static PyObject *uninstall_sigbus(PyObject *module, PyObject *unused)
{
    struct sigaction current;
    if (is_installed(&current))
        sigaction(SIGBUS, &programs_action, NULL);
    next_look_ns = 0;
    Py_RETURN_NONE;
}

static int find_mapping(uintptr_t address)
{
    for (int i = 0; i < MOST_MAPPINGS; i++)
        if (mappings[i].start == (char *)address)
            return i;
    return -1;
}

static PyObject *guard(PyObject *module, PyObject *args)
{
    unsigned long address, size;
    if (!PyArg_ParseTuple(args, "kk", &address, &size))
        return NULL;
    int i = find_mapping(size ? 0 : address);
    if (i < 0 && size)
        return PyErr_Format(PyExc_OSError, "too many files are mapped");
    if (i >= 0) {
        mappings[i].has_faulted = false;
        mappings[i].size = size;
        mappings[i].start = size ? (char *)address : NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *has_faulted(PyObject *module, PyObject *args)
{
    unsigned long address;
    if (!PyArg_ParseTuple(args, "k", &address))
        return NULL;
    int i = find_mapping(address);
    return PyBool_FromLong(i >= 0 && mappings[i].has_faulted);
}

static PyObject *write_bytes(PyObject *module, PyObject *args)
{
    Py_buffer memory;
    Py_ssize_t offset, size;
    const char *content;
    if (!PyArg_ParseTuple(args, "w*ny#", &memory, &offset, &content, &size))
        return NULL;
    bool fits = offset >= 0 && size <= memory.len - offset;
    if (fits) {
        before_writing(now_ns());
        memcpy((char *)memory.buf + offset, content, size);
    }
    PyBuffer_Release(&memory);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "it does not fit");
}

PyMethodDef fault_functions[] = {
    {"guard", guard, METH_VARARGS, NULL},
    {"has_faulted", has_faulted, METH_VARARGS, NULL},
    {"uninstall_sigbus", uninstall_sigbus, METH_NOARGS, NULL},
    {"write", write_bytes, METH_VARARGS, NULL},
    {0},
};
