/* Runs a recipe of device_sdk/symbolic/recipes.py, which fits a plan to new extents. */
#include "binding.h"

/* `call` is (the result's register, a function or None for a tuple, the arguments' registers...).
 */
static PyObject *run_call(PyObject *call, PyObject *registers) {
  PyObject *function = PyTuple_GET_ITEM(call, 1);
  PyObject *arguments = PyTuple_New(PyTuple_GET_SIZE(call) - 2);
  for (Py_ssize_t i = 0; arguments && i < PyTuple_GET_SIZE(arguments); i++) {
    PyObject *value = PyList_GetItem(registers, PyLong_AsSsize_t(PyTuple_GET_ITEM(call, i + 2)));
    if (value) {
      PyTuple_SET_ITEM(arguments, i, Py_NewRef(value));
    } else {
      Py_CLEAR(arguments);
    }
  }
  if (arguments && function != Py_None) {
    Py_SETREF(arguments, PyObject_Call(function, arguments, NULL));
  }
  return arguments;
}

PyObject *run_recipe(PyObject *module, PyObject *args) {
  PyObject *calls, *initial, *inputs, *made = NULL;
  Py_ssize_t wanted;
  if (!PyArg_ParseTuple(args, "O!O!nO!", &PyTuple_Type, &calls, &PyTuple_Type, &initial, &wanted,
                        &PyTuple_Type, &inputs)) {
    return NULL;
  }
  PyObject *registers = PySequence_List(initial);
  bool going = registers && PyList_SetSlice(registers, 0, PyTuple_GET_SIZE(inputs), inputs) == 0;
  for (Py_ssize_t i = 0; going && i < PyTuple_GET_SIZE(calls); i++) {
    PyObject *call = PyTuple_GET_ITEM(calls, i), *result = run_call(call, registers);
    if (result == Py_False) made = Py_NewRef(Py_None);
    Py_ssize_t target = PyLong_AsSsize_t(PyTuple_GET_ITEM(call, 0));
    going = result && PyList_SetItem(registers, target, result) == 0 && !made;
  }
  if (going) made = Py_XNewRef(PyList_GetItem(registers, wanted));
  Py_XDECREF(registers);
  return made;
}
