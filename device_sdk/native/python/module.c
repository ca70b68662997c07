/* The module itself, and how failures become exceptions. */
#include "binding.h"

#include <math.h>

PyObject *dtype_codes, *symint_type, *symfloat_type, *same_formulas, *measure_formulas;
static PyObject *errors, *status_exception;

bool dtype_from_object(PyObject *dtype, dsdk_dtype *code) {
  PyObject *packed = PyDict_GetItemWithError(dtype_codes, dtype);
  if (!packed) {
    if (!PyErr_Occurred()) raise_error("DTypeError", "%R is not a supported dtype", dtype);
    return false;
  }
  long value = PyLong_AsLong(packed);
  *code = (dsdk_dtype){.code = (uint8_t)(value >> 8), .bits = (uint8_t)value, .lanes = 1};
  return true;
}

PyObject *raise_error(const char *name, const char *format, ...) {
  PyObject *type = PyObject_GetAttrString(errors, name);
  if (!type) return NULL;
  va_list arguments;
  va_start(arguments, format);
  PyErr_FormatV(type, format, arguments);
  va_end(arguments);
  Py_DECREF(type);
  return NULL;
}

PyObject *raise_status(dsdk_status status, const host_error *error, void *where) {
  if (status == DSDK_CANCELLED) note_interrupt();
  if (PyErr_Occurred()) return NULL; /* from a signal handler or a callback step */
  PyObject *text = PyUnicode_DecodeUTF8(error->text, (Py_ssize_t)strlen(error->text), "replace");
  PyObject *exception = PyObject_CallFunction(status_exception, "iNOii", status, text,
                                              where ? where : Py_None, error->label, error->queued);
  if (exception) PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
  Py_XDECREF(exception);
  return NULL;
}

/* NumPy has no erf, and a Python call for each element would be most of a fallback's time. */
static PyObject *apply_erf(PyObject *module, PyObject *args) {
  Py_buffer buffer;
  int complement;
  if (!PyArg_ParseTuple(args, "w*p", &buffer, &complement)) return NULL;
  double *values = buffer.buf;
  for (size_t i = 0; i < (size_t)buffer.len / sizeof *values; i++) {
    values[i] = complement ? erfc(values[i]) : erf(values[i]);
  }
  PyBuffer_Release(&buffer);
  Py_RETURN_NONE;
}

static PyObject *import_name(const char *module_name, const char *name) {
  PyObject *module = PyImport_ImportModule(module_name);
  PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
  Py_XDECREF(module);
  return value;
}

PyMODINIT_FUNC PyInit__native(void) {
  static PyMethodDef functions[] = {
      {"open_library", open_library, METH_O, NULL},
      {"close_at_exit", close_at_exit, METH_VARARGS, NULL},
      {"swap_interception", swap_interception, METH_VARARGS, NULL},
      {"set_device_observer", set_device_observer, METH_O, NULL},
      {"bridge_table_address", bridge_table_address, METH_NOARGS, NULL},
      {"create_unique_id", create_unique_id, METH_VARARGS, NULL},
      {"export_recorded", export_recorded, METH_VARARGS, NULL},
      {"expire_recorded", expire_recorded, METH_NOARGS, NULL},
      {"apply_erf", apply_erf, METH_VARARGS, NULL},
      {"run_recipe", run_recipe, METH_VARARGS, NULL},
      {"swap_tracer", swap_tracer, METH_O, NULL},
      {"current_tracer", current_tracer, METH_NOARGS, NULL},
      {"first_in_doubt", METHOD(first_in_doubt), METH_FASTCALL, NULL},
      {0},
  };
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "device_sdk._native",
                                   .m_size = -1, .m_methods = functions};
  PyTypeObject *types[] = {&LayoutType,  &PluginType, &DeviceType,      &StreamType,
                           &EventType,   &ArrayType,  &ExecutableType,  &CompilationType,
                           &ProgramType, &OpType,     &CommunicatorType};
  if (!(errors = PyImport_ImportModule("device_sdk.errors")) ||
      !(status_exception = import_name("device_sdk.status", "exception")) ||
      !(symint_type = import_name("device_sdk.symbolic.integers", "SymInt")) ||
      !(symfloat_type = import_name("device_sdk.symbolic.reals", "SymFloat")) ||
      !(same_formulas = import_name("device_sdk.symbolic.integers", "same")) ||
      !(measure_formulas = import_name("device_sdk.symbolic.layouts", "measure")) ||
      !(dtype_codes = import_name("device_sdk.dtypes", "PACKED_CODES"))) {
    return NULL;
  }
  PyObject *module = PyModule_Create(&definition);
  for (size_t i = 0; module && i < sizeof types / sizeof *types; i++) {
    if (PyModule_AddType(module, types[i]) < 0) Py_CLEAR(module);
  }
  return module;
}
