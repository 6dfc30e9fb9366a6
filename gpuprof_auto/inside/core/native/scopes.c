/* Entering and leaving the scopes of a wrapped call. */

#include "core.h"

enum { ALWAYS = 1, PROFILING = 2, MOST_SCOPES = 16 };

typedef struct {
    PyObject_HEAD
    int code, ring, when;
    PyObject *hook, *begin, *end, *fail;
} Scope;

typedef struct Entered {
    PyObject_HEAD
    struct Entered *next_spare;
    PyObject *scopes; /* NULL once it has been left */
    PyThreadState *thread;
    int frames, count;
    struct {
        PyObject *token;
        OpenSpan span;
    } parts[MOST_SCOPES];
} Entered;

static int conditions = ALWAYS;
static PyObject *profiler_namespace, *profiler_flag, *dynamo_frame_hook;
static Entered *spare;

int prepare_scopes(void) { return (profiler_flag = PyUnicode_InternFromString("_is_profiler_enabled")) ? 0 : -1; }

static bool any_holds(int when)
{
    if (when & conditions)
        return true;
    return when & PROFILING && profiler_namespace &&
           PyDict_GetItemWithError(profiler_namespace, profiler_flag) == Py_True;
}

static bool is_given(PyObject *object) { return object && object != Py_None; }

/* Python that runs between the graphs of a compiled call would itself be compiled. */
static int is_inside_compiled_call(void)
{
    if (!dynamo_frame_hook)
        return false;
    PyObject *hook = PyObject_CallNoArgs(dynamo_frame_hook);
    int is_set = hook ? hook != Py_None && hook != Py_False : -1;
    Py_XDECREF(hook);
    return is_set;
}

/* A hook may replace itself while it runs. */
static PyObject *call(PyObject *hook, PyObject *const *args, size_t count, PyObject *keywords)
{
    Py_INCREF(hook);
    PyObject *result = PyObject_Vectorcall(hook, args, count, keywords);
    Py_DECREF(hook);
    return result;
}

/* Hands the current exception to the scope. It stays set if it is none of our business. */
static void fail(Scope *scope)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception) || !is_given(scope->fail))
        return;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(call(scope->fail, &error, 1, NULL));
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
}

/* The token, or NULL. Only an exception that stays set means failure. */
static PyObject *begin(Scope *scope, PyObject *const *args, size_t count, PyObject *keywords)
{
    PyObject *token = NULL;
    raise_shield();
    if (is_inside_compiled_call() == false) {
        PyObject *first = is_given(scope->hook) ? scope->hook : scope->begin;
        bool is_answer = first == scope->hook;
        token = is_given(first) ? call(first, args, count, keywords) : NULL;
        if (is_answer && is_given(token) && is_given(scope->begin))
            Py_SETREF(token, token == Py_False ? NULL : call(scope->begin, &token, 1, NULL));
    }
    if (token == Py_None)
        Py_CLEAR(token);
    else if (!token && PyErr_Occurred())
        fail(scope);
    lower_shield();
    return token;
}

static void end(Scope *scope, PyObject *token)
{
    raise_shield();
    PyObject *result = call(scope->end, &token, 1, NULL);
    if (!result)
        fail(scope);
    Py_XDECREF(result);
    lower_shield();
}

/* Every scope ends, whatever another one raises. */
static PyObject *leave(Entered *self, PyObject *unused)
{
    PyObject *scopes = self->scopes, *token = NULL, *type = NULL, *error = NULL, *traceback = NULL;
    if (!scopes)
        Py_RETURN_NONE;
    self->scopes = NULL;
    for (int i = self->count - 1; i >= 0; i--) {
        Scope *scope = (Scope *)PyTuple_GET_ITEM(scopes, i);
        if (self->parts[i].span.record)
            close_span(&self->parts[i].span);
        Py_XSETREF(token, self->parts[i].token);
        if (token && is_given(scope->end)) {
            end(scope, token);
            if (PyErr_Occurred() && !type)
                PyErr_Fetch(&type, &error, &traceback);
            PyErr_Clear();
        }
    }
    if (self->frames)
        allow_frames(self->thread, -self->frames);
    Py_DECREF(scopes);
    if (type) {
        Py_XDECREF(token);
        PyErr_Restore(type, error, traceback);
        return NULL;
    }
    return token ? token : Py_NewRef(Py_None);
}

static PyObject *enter(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    if (count < 2 || !PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) > MOST_SCOPES || !PyLong_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "enter() takes a few scopes and a number of frames");
    Entered *self = spare ? spare : PyObject_Malloc(sizeof(Entered));
    if (!self)
        return PyErr_NoMemory();
    spare = spare ? spare->next_spare : NULL;
    PyObject_Init((PyObject *)self, &EnteredType);
    self->scopes = Py_NewRef(args[0]);
    self->thread = PyThreadState_Get();
    self->frames = PyLong_AsLong(args[1]);
    allow_frames(self->thread, self->frames);
    for (self->count = 0; self->count < PyTuple_GET_SIZE(self->scopes); self->count++) {
        Scope *scope = (Scope *)PyTuple_GET_ITEM(self->scopes, self->count);
        PyObject *token = NULL;
        if (!PyObject_TypeCheck(scope, &ScopeType)) {
            PyErr_SetString(PyExc_TypeError, "it is no scope");
            goto failed;
        }
        if (any_holds(scope->when) && !(token = begin(scope, args + 2, count - 2, keywords)) && PyErr_Occurred())
            goto failed;
        self->parts[self->count].token = token;
        self->parts[self->count].span.record = NULL;
        if (scope->code >= 0)
            open_span(&self->parts[self->count].span, scope->ring == PAUSES ? PAUSES : SPANS, scope->code);
    }
    return (PyObject *)self;
failed:
    Py_DECREF(self);
    return NULL;
}

/* A signal handler may raise between enter() and the wrapper's `try`. The scopes are then left here. */
static void Entered_dealloc(Entered *self)
{
    enum { MOST_SPARES = 32 };
    if (self->scopes && self->thread == PyThreadState_Get()) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        Py_XDECREF(leave(self, NULL));
        PyErr_Restore(type, error, traceback);
    } else if (self->scopes) { /* its thread did not come through a fork */
        for (int i = 0; i < self->count; i++)
            Py_XDECREF(self->parts[i].token);
        Py_DECREF(self->scopes);
    }
    self->count = spare ? spare->count + 1 : 1;
    self->next_spare = spare;
    if (self->count <= MOST_SPARES)
        spare = self;
    else
        PyObject_Free(self);
}

static PyObject *Entered_enter(Entered *self, PyObject *unused) { Py_RETURN_NONE; }

static PyObject *Entered_exit(Entered *self, PyObject *const *exception, Py_ssize_t count)
{
    PyObject *token = leave(self, NULL);
    if (token)
        Py_SETREF(token, Py_NewRef(Py_None));
    return token;
}

PyTypeObject EnteredType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "gpuprof_auto.inside.core._native.Entered",
    .tp_basicsize = sizeof(Entered),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)Entered_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"leave", FUNCTION(leave), METH_NOARGS, NULL},
        {"__enter__", FUNCTION(Entered_enter), METH_NOARGS, NULL},
        {"__exit__", FUNCTION(Entered_exit), METH_FASTCALL, NULL},
        {0},
    },
};

static int Scope_traverse(Scope *self, visitproc visit, void *arg)
{
    Py_VISIT(self->hook);
    Py_VISIT(self->begin);
    Py_VISIT(self->end);
    Py_VISIT(self->fail);
    return 0;
}

static int Scope_clear(Scope *self)
{
    Py_CLEAR(self->hook);
    Py_CLEAR(self->begin);
    Py_CLEAR(self->end);
    Py_CLEAR(self->fail);
    return 0;
}

static void Scope_dealloc(Scope *self)
{
    PyObject_GC_UnTrack(self);
    Scope_clear(self);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject ScopeType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "gpuprof_auto.inside.core._native.Scope",
    .tp_basicsize = sizeof(Scope),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)Scope_dealloc,
    .tp_traverse = (traverseproc)Scope_traverse,
    .tp_clear = (inquiry)Scope_clear,
    .tp_members = (PyMemberDef[]){
        {"code", T_INT, offsetof(Scope, code), 0, NULL},
        {"ring", T_INT, offsetof(Scope, ring), 0, NULL},
        {"when", T_INT, offsetof(Scope, when), 0, NULL},
        {"hook", T_OBJECT, offsetof(Scope, hook), 0, NULL},
        {"begin", T_OBJECT, offsetof(Scope, begin), 0, NULL},
        {"end", T_OBJECT, offsetof(Scope, end), 0, NULL},
        {"fail", T_OBJECT, offsetof(Scope, fail), 0, NULL},
        {0},
    },
};

static PyObject *set_condition(PyObject *module, PyObject *args)
{
    int condition, is_true;
    if (!PyArg_ParseTuple(args, "ip", &condition, &is_true))
        return NULL;
    conditions = is_true ? conditions | condition : conditions & ~condition;
    Py_RETURN_NONE;
}

static PyObject *holds(PyObject *module, PyObject *when)
{
    long bits = PyLong_AsLong(when);
    return bits == -1 && PyErr_Occurred() ? NULL : PyBool_FromLong(any_holds(bits));
}

static PyObject *watch_torch(PyObject *module, PyObject *args)
{
    PyObject *namespace, *frame_hook;
    if (!PyArg_ParseTuple(args, "O!O", &PyDict_Type, &namespace, &frame_hook))
        return NULL;
    Py_XSETREF(profiler_namespace, Py_NewRef(namespace));
    Py_XSETREF(dynamo_frame_hook, Py_NewRef(frame_hook));
    Py_RETURN_NONE;
}

PyMethodDef scope_functions[] = {
    {"enter", FUNCTION(enter), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"set_condition", set_condition, METH_VARARGS, NULL},
    {"holds", holds, METH_O, NULL},
    {"watch_torch", watch_torch, METH_VARARGS, NULL},
    {0},
};
