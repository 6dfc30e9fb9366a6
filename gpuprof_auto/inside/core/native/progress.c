/* Numbering the steps. The Recorder hears only of those that need more than a record. */

#include "core.h"

enum { LONG_GAP_NS = 50000000, SHORTEST_CPU_WAIT_NS = 500000 };
enum { DESCRIBE, STAGE, IS_REAL_CALL, STEP_BEGINS, STEP_HAS_ENDED, APPEND, DRAFTED, NAMES };

typedef struct {
    PyObject_HEAD
    PyObject *latest;
    long long count, device_ns, notify_from_step, off_cpu_ns;
    char is_idle, is_armed, notifies_every_end;
} Progress;

static Progress *progress;
static PyObject *recorder, *current, *ended, *names[NAMES];

int prepare_progress(void)
{
    const char *spelt[NAMES] = {
        "describe", "stage", "may_be_step", "step_begins", "step_has_ended", "append", "drafted",
    };
    for (int i = 0; i < NAMES; i++)
        if (!(names[i] = PyUnicode_InternFromString(spelt[i])))
            return -1;
    return 0;
}

/* Whether the answer is true, or -1. The method may fork, which replaces its owner. */
static int call_method(PyObject *owner, int name, void *first, void *second)
{
    PyObject *args[] = {Py_NewRef(owner), first, second};
    PyObject *answer = PyObject_VectorcallMethod(names[name], args, 1 + !!first + !!second, NULL);
    int is_true = answer ? answer == Py_True : -1;
    Py_DECREF(owner);
    Py_XDECREF(answer);
    return is_true;
}

static bool is_heard(long long number) { return progress->is_armed || number >= progress->notify_from_step; }

static bool follows_a_gap(void)
{
    Step *before = (Step *)progress->latest;
    return !before || !Py_IS_TYPE(before, &StepType) || now_ns() - before->end_ns > LONG_GAP_NS;
}

/* True, false or -1. */
static int may_be_a_step(void)
{
    PyObject *outer;
    if (PyContextVar_Get(current, Py_None, &outer) < 0)
        return -1;
    bool is_nested = Py_IS_TYPE(outer, &StepType) && ((Step *)outer)->is_open &&
                     ((Step *)outer)->task == PyThreadState_Get()->context;
    Py_DECREF(outer);
    if (is_nested)
        return false;
    return is_heard(progress->count + 1) ? call_method(recorder, IS_REAL_CALL, NULL, NULL) : true;
}

static bool start(Step *step, PyObject *description)
{
    int has_drafts = PySequence_Contains(description, names[DRAFTED]);
    if (has_drafts < 0)
        return false;
    if (step->is_counted)
        step->number = ++progress->count;
    bool is_plain = step->is_counted && !has_drafts && !is_heard(step->number) && !follows_a_gap();
    if (!is_plain && call_method(recorder, STEP_BEGINS, step, description) < 0)
        return false;
    if (step->is_counted) {
        log_step_start(step, progress->is_idle);
        progress->is_idle = false;
        Py_XSETREF(progress->latest, Py_NewRef(step));
    }
    PyObject *token = PyContextVar_Set(current, (PyObject *)step);
    step->task = PyThreadState_Get()->context;
    Py_XDECREF(token);
    return token;
}

static PyObject *begin_step(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    if (count < 1 || !progress)
        return PyErr_Format(PyExc_TypeError, "begin_step() takes a source, after attach_recorder()");
    int may_be = may_be_a_step();
    if (may_be <= 0)
        return may_be ? NULL : Py_NewRef(Py_None);
    PyObject *describe = PyObject_GetAttr(args[0], names[DESCRIBE]);
    PyObject *description = describe ? PyObject_Vectorcall(describe, args + 1, count - 1, keywords) : NULL;
    Py_XDECREF(describe);
    if (!description || description == Py_None)
        return description;
    PyObject *stage = PyObject_GetAttr(args[0], names[STAGE]);
    Step *step = stage ? new_step(description, stage, args[0]) : NULL;
    if (step && !start(step, description))
        Py_CLEAR(step);
    Py_XDECREF(stage);
    Py_DECREF(description);
    return (PyObject *)step;
}

static Step *as_step(PyObject *given)
{
    if (!Py_IS_TYPE(given, &StepType) || !progress)
        return (Step *)PyErr_Format(PyExc_TypeError, "it is no step");
    return (Step *)given;
}

static PyObject *end_step(PyObject *module, PyObject *given)
{
    Step *step = as_step(given);
    if (!step)
        return NULL;
    log_step_end(step);
    bool was_off_cpu = llabs(step->off_cpu_ns - progress->off_cpu_ns) >= SHORTEST_CPU_WAIT_NS;
    bool is_plain = !was_off_cpu && !progress->is_armed && !progress->notifies_every_end;
    if (!is_plain && call_method(recorder, STEP_HAS_ENDED, step, was_off_cpu ? Py_True : Py_False) < 0)
        return NULL;
    return call_method(ended, APPEND, step, NULL) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *step_returns(PyObject *module, PyObject *given)
{
    Step *step = as_step(given);
    if (!step)
        return NULL;
    bool is_running = step->is_open && step->is_counted;
    step->is_open = false;
    if (!is_running)
        Py_RETURN_NONE;
    if (stop_step_clock(step))
        return end_step(module, given);
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(end_step(module, given));
    PyErr_Restore(type, error, traceback);
    return NULL;
}

static PyObject *attach_recorder(PyObject *module, PyObject *args)
{
    PyObject *given[4];
    if (!PyArg_ParseTuple(args, "O!OO!O", &ProgressType, given, given + 1, &PyContextVar_Type, given + 2, given + 3))
        return NULL;
    Py_XSETREF(current, Py_NewRef(given[2]));
    Py_XSETREF(ended, Py_NewRef(given[3]));
    Py_XSETREF(recorder, Py_NewRef(given[1]));
    Py_XSETREF(progress, (Progress *)Py_NewRef(given[0]));
    Py_RETURN_NONE;
}

static void Progress_dealloc(Progress *self)
{
    Py_XDECREF(self->latest);
    PyObject_Free(self);
}

#define MEMBER(name, type) {#name, type, offsetof(Progress, name), 0, NULL}

PyTypeObject ProgressType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "gpuprof_auto.inside.core._native.Progress",
    .tp_basicsize = sizeof(Progress),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)Progress_dealloc,
    .tp_members = (PyMemberDef[]){
        MEMBER(latest, T_OBJECT),
        MEMBER(count, T_LONGLONG),
        MEMBER(device_ns, T_LONGLONG),
        MEMBER(notify_from_step, T_LONGLONG),
        MEMBER(off_cpu_ns, T_LONGLONG),
        MEMBER(is_idle, T_BOOL),
        MEMBER(is_armed, T_BOOL),
        MEMBER(notifies_every_end, T_BOOL),
        {0},
    },
};

PyMethodDef progress_functions[] = {
    {"attach_recorder", attach_recorder, METH_VARARGS, NULL},
    {"begin_step", FUNCTION(begin_step), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"step_returns", step_returns, METH_O, NULL},
    {"end_step", end_step, METH_O, NULL},
    {0},
};
