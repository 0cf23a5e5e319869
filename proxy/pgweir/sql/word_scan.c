/* A first pass for the keyword filter, at under half of its cost for each byte. word_scan.pyi describes the call. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

static PyObject *last_candidate(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    if (count != 6 || !PyBytes_Check(arguments[0]) || !PyBytes_Check(arguments[3]) || !PyBytes_Check(arguments[4]))
        return PyErr_Format(PyExc_TypeError, "expected bytes, two positions, two tables and a length");
    Py_ssize_t start = PyLong_AsSsize_t(arguments[1]), end = PyLong_AsSsize_t(arguments[2]);
    Py_ssize_t longest = PyLong_AsSsize_t(arguments[5]), mask = PyBytes_GET_SIZE(arguments[4]) - 1;
    if (PyErr_Occurred())
        return NULL;
    if (start < 0 || end > PyBytes_GET_SIZE(arguments[0]) || PyBytes_GET_SIZE(arguments[3]) != 256 || mask < 0 ||
        PyBytes_AS_STRING(arguments[3])[0])
        return PyErr_Format(PyExc_ValueError, "a position or a table's size is out of range");
    const unsigned char *text = (unsigned char *)PyBytes_AS_STRING(arguments[0]);
    const unsigned char *folded = (unsigned char *)PyBytes_AS_STRING(arguments[3]);
    const char *buckets = PyBytes_AS_STRING(arguments[4]);
    Py_ssize_t last = start;
    /* A bytes object ends in a zero byte, which ends any word. */
    for (Py_ssize_t at = start; at < end && text[at];) {
        if (folded[text[at]] <= '9') {
            at++;
            continue;
        }
        Py_ssize_t word = at;
        size_t hash = 0;
        for (unsigned letter; (letter = folded[text[at]]); at++)
            hash = hash * 31 + letter;
        if (buckets[hash & mask] || at - word > longest || text[at] == '&')
            last = at + 1;
    }
    return PyLong_FromSsize_t(Py_MIN(last, end));
}

static PyMethodDef functions[] = {
    {"last_candidate", (PyCFunction)(void (*)(void))last_candidate, METH_FASTCALL},
    {NULL},
};

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT, .m_name = "pgweir.sql.word_scan", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit_word_scan(void) {
    return PyModule_Create(&module_definition);
}
