/* Checks, before a captured function is replayed, that Python state is as its trace found it. */
#include "binding.h"

/* Both checks give 1 if they are sure, and otherwise 0, perhaps with an exception set. */

/* The tuple that the caller passes as `known`. */
enum { ABSENT, DICT_GET, GETATTR, KNOWN_COUNT };

static int slot_holds(PyObject *const *slot, PyObject *const *known) {
  PyObject *read = slot[0], *holder = slot[1], *name = slot[2], *value = slot[3], *now;
  if (read == known[DICT_GET] && PyDict_Check(holder)) {
    now = PyDict_GetItemWithError(holder, name);
    return now ? now == value : value == known[ABSENT] && !PyErr_Occurred();
  }
  now = read == known[GETATTR]
            ? PyObject_GetAttr(holder, name)
            : PyObject_Vectorcall(read, (PyObject *[]){holder, name, known[ABSENT]}, 3, NULL);
  int holds = now == value;
  Py_XDECREF(now);
  return holds;
}

static int dict_holds(PyObject *dict, bool by_key, PyObject *values) {
  if (PyDict_GET_SIZE(dict) != PyTuple_GET_SIZE(values)) return 0;
  PyObject *key, *value;
  for (Py_ssize_t cursor = 0, i = 0; PyDict_Next(dict, &cursor, &key, &value); i++) {
    if ((by_key ? key : value) != PyTuple_GET_ITEM(values, i)) return 0;
  }
  return 1;
}

static int series_holds(PyObject *const *series) {
  PyObject *view = series[0], *holder = series[2], *values = series[3], *now;
  if (!PyTuple_Check(values)) return 0;
  PyObject *dict = PyType_Check(holder) ? ((PyTypeObject *)holder)->tp_dict : holder;
  if (dict && PyDict_CheckExact(dict)) {
    return dict_holds(dict, !PyDictValues_Check(view), values);
  }
  PyObject *iterator = PyObject_GetIter(view);
  if (!iterator) return 0;
  Py_ssize_t count = 0, length = PyTuple_GET_SIZE(values);
  int holds = 1;
  for (; holds && (now = PyIter_Next(iterator)); count++) {
    PyObject *then = count < length ? PyTuple_GET_ITEM(values, count) : NULL;
    holds = now == then ||
            (then && series[1] == Py_True && PyObject_RichCompareBool(now, then, Py_EQ) == 1);
    Py_DECREF(now);
  }
  Py_DECREF(iterator);
  return holds && count == length && !PyErr_Occurred();
}

PyObject *first_in_doubt(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (count != 3 || !PyTuple_Check(args[0]) || !PyTuple_Check(args[2]) ||
      PyTuple_GET_SIZE(args[2]) != KNOWN_COUNT) {
    return PyErr_Format(PyExc_TypeError, "first_in_doubt takes a tuple, a position and a triple");
  }
  PyObject *const *known = &PyTuple_GET_ITEM(args[2], 0);
  size_t position = PyLong_AsSize_t(args[1]);
  if (PyErr_Occurred()) return NULL;
  for (; position < (size_t)PyTuple_GET_SIZE(args[0]); position++) {
    PyObject *place = PyTuple_GET_ITEM(args[0], position);
    if (!PyTuple_Check(place) || PyTuple_GET_SIZE(place) < 4) break;
    PyObject *const *fields = &PyTuple_GET_ITEM(place, 0);
    bool is_series = PyBool_Check(fields[1]);
    if (!(is_series ? series_holds(fields) : slot_holds(fields, known))) break;
  }
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
  PyErr_Clear();
  return PyLong_FromSize_t(position);
}
