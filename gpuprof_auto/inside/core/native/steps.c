/* A step, its record in the log, and the totals of its stage. */

#include "core.h"

enum { STAGES = 4, SPANS_BETWEEN_STEPS = 1000, UNKNOWN = -1 };
enum { STAGE, BATCH_SIZE, TOKENS, CONTEXT, MODE, WARMUP, KEYS };

/* As in rundir/tally.py. The file only ever gets a copy, since it may be emptied at any time. */
static struct {
    int64_t steps, largest_batch, most_tokens, tokens, wall_ns;
} totals[STAGES];
static Py_buffer tally;
static int64_t open_steps;

static PyObject *stages, *keys[KEYS];

int prepare_steps(void)
{
    const char *names[KEYS] = {"stage", "batch_size", "tokens", "context", "mode", "warmup"};
    for (int i = 0; i < KEYS; i++)
        if (!(keys[i] = PyUnicode_InternFromString(names[i])))
            return -1;
    return (stages = Py_BuildValue("ssss", "prefill", "decode", "mixed", "other")) ? 0 : -1;
}

static void write_tally(int64_t time_ns)
{
    if (tally.obj) {
        before_writing(time_ns);
        memcpy(tally.buf, totals, sizeof totals);
    }
}

static bool is_size(PyObject *size)
{
    int overflow;
    long long value = PyLong_CheckExact(size) ? PyLong_AsLongLongAndOverflow(size, &overflow) : -1;
    if (size == Py_None || (0 <= value && value < 1LL << 40))
        return true;
    PyErr_SetString(PyExc_TypeError, "describe must give batch_size, tokens and context as plain int");
    return false;
}

static int64_t size_or(PyObject *size, int64_t unknown) { return size == Py_None ? unknown : PyLong_AsLongLong(size); }

static uint32_t logged_size(PyObject *size) { return Py_MIN(size_or(size, UINT32_MAX), UINT32_MAX); }

static PyObject *value_of(PyObject *description, int key, PyObject *by_default)
{
    PyObject *value = PyDict_GetItem(description, keys[key]);
    return Py_NewRef(value ? value : by_default);
}

static bool describe(Step *self, PyObject *description, PyObject *default_stage)
{
    self->stage = value_of(description, STAGE, default_stage);
    self->batch_size = value_of(description, BATCH_SIZE, Py_None);
    self->tokens = value_of(description, TOKENS, Py_None);
    self->context = value_of(description, CONTEXT, Py_None);
    self->mode = value_of(description, MODE, Py_None);
    if (PyCallable_Check(self->context)) {
        self->late_context = self->context;
        self->context = Py_NewRef(Py_None);
    }
    Py_ssize_t stage_code = PySequence_Index(stages, self->stage);
    if (stage_code < 0) {
        PyErr_SetString(PyExc_ValueError, "describe gave a stage other than prefill, decode, mixed, other");
        return false;
    }
    self->stage_code = stage_code;
    PyObject *warmup = value_of(description, WARMUP, Py_None);
    int is_counted = PyObject_Not(warmup);
    Py_DECREF(warmup);
    self->is_counted = is_counted > 0;
    self->is_open = true;
    if (!self->is_counted) /* it would keep the batch alive */
        Py_CLEAR(self->late_context);
    return is_counted >= 0 && is_size(self->batch_size) && is_size(self->tokens) && is_size(self->context);
}

Step *new_step(PyObject *given, PyObject *default_stage, PyObject *source)
{
    PyObject *description =
        PyDict_CheckExact(given) ? Py_NewRef(given) : PyObject_CallOneArg((PyObject *)&PyDict_Type, given);
    Step *self = description ? (Step *)PyType_GenericAlloc(&StepType, 0) : NULL;
    if (self) {
        self->source = Py_NewRef(source);
        self->thread = (unsigned long)pthread_self();
        if (!describe(self, description, default_stage))
            Py_CLEAR(self);
    }
    Py_XDECREF(description);
    return self;
}

void log_step_start(Step *self, bool follows_idle)
{
    int64_t batch_size = size_or(self->batch_size, 0), tokens = size_or(self->tokens, 0);
    int stage = self->stage_code;
    open_steps++;
    totals[stage].steps++;
    totals[stage].largest_batch = Py_MAX(totals[stage].largest_batch, batch_size);
    totals[stage].most_tokens = Py_MAX(totals[stage].most_tokens, tokens);
    totals[stage].tokens += tokens;

    StepRecord *record = self->record = take_slot(STEPS, sizeof(StepRecord));
    self->log_number = log_number;
    self->cpu_start_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    busy_since_ns = self->start_ns = now_ns();
    spans_until_idle = INT64_MAX;
    write_tally(self->start_ns);
    if (record) {
        before_writing(self->start_ns);
        record->start_ns = 0;
        record->end_ns = 0;
        record->cpu_ns = 0;
        record->device_ns = UNKNOWN;
        record->number = self->number;
        record->batch_size = logged_size(self->batch_size);
        record->tokens = logged_size(self->tokens);
        record->context = logged_size(self->context);
        record->stage = stage;
        record->is_captured = self->is_captured;
        record->follows_idle = follows_idle;
        record->graph_replays = 0;
        record->thread = self->thread;
        record->start_ns = self->start_ns;
    }
}

bool stop_step_clock(Step *self)
{
    busy_since_ns = self->end_ns = now_ns();
    self->off_cpu_ns = self->end_ns - clock_ns(CLOCK_THREAD_CPUTIME_ID);
    if (!self->late_context)
        return true;
    PyObject *ask = self->late_context;
    self->late_context = NULL;
    PyObject *context = PyObject_CallNoArgs(ask);
    Py_DECREF(ask);
    if (!context || !is_size(context)) {
        Py_XDECREF(context);
        return false;
    }
    Py_SETREF(self->context, context);
    return true;
}

static PyObject *Step_stop_clock(Step *self, PyObject *unused)
{
    return stop_step_clock(self) ? Py_NewRef(Py_None) : NULL;
}

/* Not after a fork, or once the ring has come round. */
static StepRecord *record_of(Step *self, int64_t time_ns)
{
    if (!self->record || self->log_number != log_number)
        return NULL;
    before_writing(time_ns);
    return self->record->start_ns == self->start_ns ? self->record : NULL;
}

void log_step_end(Step *self)
{
    int64_t time_ns = now_ns();
    StepRecord *record = record_of(self, time_ns);
    if (record) {
        record->context = logged_size(self->context);
        record->graph_replays = Py_MIN(self->graph_replays, UINT8_MAX);
        record->cpu_ns = self->end_ns - self->off_cpu_ns - self->cpu_start_ns;
        record->end_ns = self->end_ns;
    }
    if ((open_steps = Py_MAX(open_steps - 1, 0)) == 0)
        spans_until_idle = SPANS_BETWEEN_STEPS;
    totals[(int)self->stage_code].wall_ns += self->end_ns - self->start_ns;
    write_tally(time_ns);
}

static PyObject *Step_set_device_time(Step *self, PyObject *given)
{
    long long device_ns = PyLong_AsLongLong(given);
    if (device_ns == -1 && PyErr_Occurred())
        return NULL;
    StepRecord *record = record_of(self, now_ns());
    if (record)
        record->device_ns = device_ns;
    Py_RETURN_NONE;
}

static void Step_dealloc(Step *self)
{
    PyObject *owned[] = {
        self->source, self->stage, self->batch_size, self->tokens,
        self->context, self->mode, self->late_context, self->device_marks,
    };
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++)
        Py_XDECREF(owned[i]);
    PyObject_Free(self);
}

#define MEMBER(name, type, flags) {#name, type, offsetof(Step, name), flags, NULL}

/* Unknown to the garbage collector, so that steps do not bring the program's collections forward. */
PyTypeObject StepType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "gpuprof_auto.inside.core._native.Step",
    .tp_basicsize = sizeof(Step),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)Step_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"stop_clock", FUNCTION(Step_stop_clock), METH_NOARGS, NULL},
        {"set_device_time", FUNCTION(Step_set_device_time), METH_O, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        MEMBER(source, T_OBJECT_EX, READONLY),
        MEMBER(stage, T_OBJECT_EX, READONLY),
        MEMBER(batch_size, T_OBJECT_EX, READONLY),
        MEMBER(tokens, T_OBJECT_EX, READONLY),
        MEMBER(context, T_OBJECT_EX, READONLY),
        MEMBER(mode, T_OBJECT_EX, READONLY),
        MEMBER(is_counted, T_BOOL, READONLY),
        MEMBER(number, T_LONGLONG, READONLY),
        MEMBER(thread, T_ULONG, READONLY),
        MEMBER(start_ns, T_LONGLONG, READONLY),
        MEMBER(end_ns, T_LONGLONG, READONLY),
        MEMBER(off_cpu_ns, T_LONGLONG, READONLY),
        MEMBER(is_open, T_BOOL, 0),
        MEMBER(is_captured, T_BOOL, 0),
        MEMBER(is_labelled, T_BOOL, 0),
        MEMBER(graph_replays, T_LONGLONG, 0),
        MEMBER(device_marks, T_OBJECT, 0),
        {0},
    },
};

static PyObject *use_tally(PyObject *module, PyObject *memory)
{
    PyBuffer_Release(&tally);
    if (memory == Py_None)
        Py_RETURN_NONE;
    if (PyObject_GetBuffer(memory, &tally, PyBUF_WRITABLE) < 0)
        return NULL;
    if (tally.len < (Py_ssize_t)sizeof totals) {
        PyBuffer_Release(&tally);
        return PyErr_Format(PyExc_ValueError, "the totals do not fit");
    }
    write_tally(now_ns());
    Py_RETURN_NONE;
}

static PyObject *clear_tally(PyObject *module, PyObject *unused)
{
    open_steps = 0;
    memset(totals, 0, sizeof totals);
    write_tally(now_ns());
    Py_RETURN_NONE;
}

PyMethodDef step_functions[] = {
    {"use_tally", use_tally, METH_O, NULL},
    {"clear_tally", clear_tally, METH_NOARGS, NULL},
    {0},
};
