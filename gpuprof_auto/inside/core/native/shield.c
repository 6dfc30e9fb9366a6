/* To the program, shielded Python is like one call of a C function: it uses none of the recursion
 * limit, and signal handlers run once it has returned. */

#include "core.h"

enum { FRAMES_FOR_A_HOOK = 200 }; /* enough to import a module */

static _Thread_local struct {
    int depth;
    PyObject *due;
} shield;

static int run_pending_call(void *callback)
{
    PyObject *result = PyObject_CallNoArgs(callback);
    int status = result ? 0 : -1;
    Py_DECREF((PyObject *)callback);
    Py_XDECREF(result);
    return status;
}

void raise_shield(void)
{
    if (shield.depth++ == 0)
        allow_frames(PyThreadState_Get(), FRAMES_FOR_A_HOOK);
}

void lower_shield(void)
{
    if (--shield.depth > 0)
        return;
    allow_frames(PyThreadState_Get(), -FRAMES_FOR_A_HOOK);
    if (shield.due && Py_AddPendingCall(run_pending_call, shield.due) == 0)
        shield.due = NULL;
}

static PyObject *shielded(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    if (count < 1)
        return PyErr_Format(PyExc_TypeError, "shielded() takes a function");
    raise_shield();
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, count - 1, keywords);
    lower_shield();
    return result;
}

static PyObject *is_shielded(PyObject *module, PyObject *frame) { return PyBool_FromLong(shield.depth); }

static PyObject *after_shield(PyObject *module, PyObject *callback)
{
    Py_XSETREF(shield.due, Py_NewRef(callback));
    Py_RETURN_NONE;
}

static PyObject *call_on_main_thread(PyObject *module, PyObject *callback)
{
    if (Py_AddPendingCall(run_pending_call, Py_NewRef(callback)) == 0)
        Py_RETURN_TRUE;
    Py_DECREF(callback);
    Py_RETURN_FALSE;
}

PyMethodDef shield_functions[] = {
    {"shielded", FUNCTION(shielded), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"is_shielded", is_shielded, METH_O, NULL},
    {"after_shield", after_shield, METH_O, NULL},
    {"call_on_main_thread", call_on_main_thread, METH_O, NULL},
    {0},
};
