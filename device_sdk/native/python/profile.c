/* The methods of Device that the profiler uses. */
#include "binding.h"

static PyObject *observer;

PyObject *set_device_observer(PyObject *module, PyObject *function) {
  Py_XSETREF(observer, function == Py_None ? NULL : Py_NewRef(function));
  Py_RETURN_NONE;
}

bool announce_device(Device *device) {
  if (!observer) return true;
  PyObject *function = Py_NewRef(observer);
  PyObject *result = PyObject_CallOneArg(function, (PyObject *)device);
  Py_DECREF(function);
  Py_XDECREF(result);
  return result != NULL;
}

PyObject *device_start_profile(Device *self, PyObject *args) {
  unsigned long long capacity;
  if (!PyArg_ParseTuple(args, "K", &capacity)) return NULL;
  CALL_DEVICE(self, host_profile_start(self->host, capacity, &error));
  Py_RETURN_NONE;
}

PyObject *device_stop_profile(Device *self, PyObject *args) {
  int wait;
  if (!PyArg_ParseTuple(args, "p", &wait)) return NULL;
  CALL_HOST(self->host->plugin, host_profile_stop(self->host, wait, &error))
  /* DSDK_FAILED is for a plugin that is closed, or from before a fork: it records nothing. */
  if (status == DSDK_OK || status == DSDK_FAILED) Py_RETURN_NONE;
  return raise_status(status, &error, self);
}

static PyObject *log_to_python(const host_log *log) {
  return PyBytes_FromStringAndSize(log->bytes, (Py_ssize_t)log->used);
}

PyObject *device_take_profile(Device *self, PyObject *unused) {
  PyThreadState *thread = PyEval_SaveThread();
  host_trace trace = host_profile_take(self->host);
  PyEval_RestoreThread(thread);
  const host_clock *clocks = trace.clocks;
  PyObject *result = Py_BuildValue(
      "NNNNKKNy", log_to_python(&trace.calls), log_to_python(&trace.work),
      log_to_python(&trace.memory), log_to_python(&trace.names), trace.dropped, trace.peak,
      trace.calibrated ? Py_BuildValue("(KK)(KK)", clocks[0].host, clocks[0].ticks, clocks[1].host,
                                       clocks[1].ticks)
                       : Py_NewRef(Py_None),
      trace.failure);
  host_trace_free(&trace);
  return result;
}

PyObject *device_record_fallback(Device *self, PyObject *args) {
  unsigned short label;
  unsigned long long start;
  if (!PyArg_ParseTuple(args, "HK", &label, &start)) return NULL;
  CALL_DEVICE(self, (host_profile_span(self->host, HOST_RECORD_FALLBACK, label, start), DSDK_OK));
  Py_RETURN_NONE;
}
