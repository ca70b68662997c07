/* What capturing a graph needs: a tracer for each thread, and arrays that have no memory. */
#include "binding.h"

_Thread_local PyObject *tracer;

PyObject *swap_tracer(PyObject *module, PyObject *replacement) {
  PyObject *previous = tracer;
  tracer = replacement == Py_None ? NULL : Py_NewRef(replacement);
  return previous ? previous : Py_NewRef(Py_None);
}

PyObject *current_tracer(PyObject *module, PyObject *unused) {
  return Py_NewRef(tracer ? tracer : Py_None);
}

PyObject *array_phantom(PyTypeObject *type, PyObject *args) {
  Device *device;
  Layout *layout;
  if (!PyArg_ParseTuple(args, "O!O!", &DeviceType, &device, &LayoutType, &layout)) return NULL;
  host_resource *block;
  uint64_t bytes = (uint64_t)(layout->high - layout->low);
  CALL_DEVICE(device, host_phantom(device->host, bytes, &block, &error));
  return array_new(type, device, layout, block, -layout->low);
}

PyObject *array_embody(Array *self, PyObject *unused) {
  if (!is_phantom(self)) Py_RETURN_NONE;
  host_stream *stream = host_current_stream(self->device->host);
  CALL_DEVICE(self->device, host_embody(stream, self->block, &error));
  Py_RETURN_NONE;
}

PyObject *raise_phantom(void) {
  return raise_error("CaptureError",
                     "this tensor has no values: it belongs to a trace that failed, or that is "
                     "going on in another thread; or it is sharded, and this needs a plain "
                     "tensor, such as its gather() or local()");
}
