#include "core.h"

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1};

PyMODINIT_FUNC PyInit__native(void)
{
    PyMethodDef *functions[] = {
        shield_functions, fault_functions, ring_functions, scope_functions, step_functions, progress_functions,
    };
    PyTypeObject *types[] = {&ScopeType, &EnteredType, &StepType, &ProgressType};
    if (prepare_scopes() < 0 || prepare_steps() < 0 || prepare_progress() < 0)
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof functions / sizeof *functions; i++)
        if (PyModule_AddFunctions(module, functions[i]) < 0)
            Py_CLEAR(module);
    for (size_t i = 0; module && i < sizeof types / sizeof *types; i++)
        if (PyModule_AddType(module, types[i]) < 0)
            Py_CLEAR(module);
    return module;
}
