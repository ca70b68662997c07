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

PyObject *array_fake(PyTypeObject *type, PyObject *args) {
  Device *device;
  Layout *layout;
  if (!PyArg_ParseTuple(args, "O!O!", &DeviceType, &device, &LayoutType, &layout)) return NULL;
  host_resource *block;
  uint64_t bytes = (uint64_t)(layout->high - layout->low);
  CALL_DEVICE(device, host_fake(device->host, bytes, &block, &error));
  PyObject *fake = array_new(type, device, layout, block, -layout->low);
  if (!fake || !layout->formulas) return fake;
  PyObject *offset = PyNumber_Negative(PyTuple_GET_ITEM(layout->formulas, FORMULA_LOW));
  if (!offset) Py_CLEAR(fake);
  fake = array_shifted(fake, NULL, offset);
  Py_XDECREF(offset);
  return fake;
}

PyObject *array_embody(Array *self, PyObject *args) {
  Array *real;
  if (!PyArg_ParseTuple(args, "O!", &ArrayType, &real)) return NULL;
  if (!is_fake(self) || real->device != self->device || !layout_equal(real->layout, self->layout)) {
    return raise_error("InvalidArgumentError",
                       "only a fake tensor can become an array like itself");
  }
  host_resource *fake = self->block;
  self->block = host_retain(real->block);
  self->offset = real->offset;
  Py_CLEAR(self->formula);
  Py_SETREF(self->layout, (Layout *)Py_NewRef(real->layout));
  host_drop(fake);
  if (array_tracker(real)) {
    Py_XSETREF(self->base, (Array *)Py_NewRef(real->base ? real->base : real));
    Py_CLEAR(self->tracker);
  }
  Py_RETURN_NONE;
}

PyObject *array_note_write(Array *self, PyObject *unused) {
  if (!array_count_write(self)) return NULL;
  Py_RETURN_NONE;
}

PyObject *raise_fake(void) {
  return raise_error("CaptureError",
                     "this tensor has no values: it belongs to a trace that failed, or that is "
                     "going on in another thread; or it is sharded, and this needs a plain "
                     "tensor, such as its gather() or local()");
}
