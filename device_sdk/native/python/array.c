/* Array: a view of device memory. It can be subclassed, and a framework's tensor does. */
#include "binding.h"

PyObject *array_new(PyTypeObject *type, Device *device, Layout *layout, host_resource *block,
                    long long offset) {
  Array *self = (Array *)type->tp_alloc(type, 0);
  if (!self || layout->size == 0) {
    host_drop(block);
    block = NULL;
  }
  if (!self) return NULL;
  self->device = (Device *)Py_NewRef(device);
  self->layout = (Layout *)Py_NewRef(layout);
  self->block = block;
  self->offset = block ? offset : 0;
  return (PyObject *)self;
}

static PyObject *get_offset(const Array *self, void *closure) {
  return self->formula ? Py_NewRef(self->formula) : PyLong_FromLongLong(self->offset);
}

PyObject *array_shifted(PyObject *array, const Array *from, PyObject *shift) {
  if (!array || !((Array *)array)->block) return array;
  PyObject *offset = from ? get_offset(from, NULL) : PyLong_FromLong(0);
  if (offset && shift) Py_SETREF(offset, PyNumber_Add(offset, shift));
  if (!offset) Py_CLEAR(array);
  if (offset && is_symint(offset)) ((Array *)array)->formula = Py_NewRef(offset);
  Py_XDECREF(offset);
  return array;
}

static void array_dealloc(Array *self) {
  host_drop(self->block);
  Py_XDECREF(self->formula);
  Py_XDECREF(self->base);
  Py_XDECREF(self->tracker);
  Py_DECREF(self->layout);
  Py_DECREF(self->device);
  Py_TYPE(self)->tp_free(self);
}

int array_relation(const Array *a, const Array *b) {
  if (!a->block || !b->block) return DISJOINT;
  int64_t gap = b->offset - a->offset;
  if (a->block != b->block) { /* two blocks may be the same host memory */
    if (!a->block->shared_at || !b->block->shared_at) return DISJOINT;
    gap += (intptr_t)b->block->shared_at - (intptr_t)a->block->shared_at;
  } else if (a->formula || b->formula || a->layout->formulas || b->layout->formulas) {
    bool alike = a->formula == b->formula && a->layout->formulas == b->layout->formulas;
    return alike && gap == 0 && layout_equal(a->layout, b->layout) ? IDENTICAL : OVERLAPPING;
  } else if (gap == 0 && layout_equal(a->layout, b->layout)) {
    return IDENTICAL;
  }
  bool apart = a->layout->high <= gap + b->layout->low || gap + b->layout->high <= a->layout->low;
  return apart ? DISJOINT : OVERLAPPING;
}

uint64_t array_alignment(const Array *array) {
  uint64_t lowest = (uint64_t)(array->offset & -array->offset);
  return lowest < array->device->alignment_cap ? lowest : array->device->alignment_cap;
}

bool array_count_write(const Array *a) {
  if (a->read_only) {
    return raise_error("InvalidArgumentError",
                       "cannot write to a read-only tensor, whose memory others share: copy it");
  }
  if (a->block) a->block->writes++;
  return true;
}

static host_stream *stream_of(const Array *array) {
  return host_current_stream(array->device->host);
}

/* The bytes from the view's lowest address to its highest. */
static uint64_t span_start(const Array *a) { return (uint64_t)(a->offset + a->layout->low); }
static uint64_t span_bytes(const Array *a) { return (uint64_t)(a->layout->high - a->layout->low); }

static bool check_span(const Array *self, uint64_t bytes) {
  if (bytes == span_bytes(self)) return true;
  return raise_error("InvalidArgumentError", "%llu bytes were given for a view that spans %llu",
                     (unsigned long long)bytes, (unsigned long long)span_bytes(self));
}

static PyObject *array_allocate(PyTypeObject *type, PyObject *args) {
  Device *device;
  Layout *layout;
  if (!PyArg_ParseTuple(args, "O!O!", &DeviceType, &device, &LayoutType, &layout)) return NULL;
  if (tracer) return PyObject_CallMethod(tracer, "allocate", "OOO", type, device, layout);
  host_resource *block;
  uint64_t bytes = (uint64_t)(layout->high - layout->low);
  CALL_DEVICE(device, host_allocate(host_current_stream(device->host), bytes, &block, &error));
  return array_new(type, device, layout, block, -layout->low);
}

static PyObject *array_view(Array *self, PyObject *args) {
  Layout *layout;
  PyObject *given = NULL;
  long long shift = 0;
  if (!PyArg_ParseTuple(args, "O!|O", &LayoutType, &layout, &given)) return NULL;
  bool is_symbolic = given && is_symint(given);
  if (given) {
    PyObject *number = is_symbolic ? PyObject_GetAttrString(given, "example") : Py_NewRef(given);
    shift = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    if (shift == -1 && PyErr_Occurred()) return NULL;
  }
  long long bytes = self->block ? (long long)self->block->bytes : 0;
  bool inside = shift >= -bytes && shift <= bytes;
  long long offset = inside ? self->offset + shift : 0;
  inside &= offset + layout->low >= 0 && offset + layout->high <= bytes;
  if (layout->size && (!inside || offset % (layout->code.bits / 8))) {
    return raise_error("InvalidArgumentError", "%R is misaligned or outside its %lld bytes", layout,
                       bytes);
  }
  Array *view =
      (Array *)array_new(Py_TYPE(self), self->device, layout, host_retain(self->block), offset);
  if (view) view->read_only = self->read_only;
  if (view && (!array_tracker(self) || interception & INTERCEPT_TRACKED)) {
    view->base = (Array *)Py_NewRef(self->base ? self->base : self);
  }
  return is_symbolic || self->formula ? array_shifted((PyObject *)view, self, given)
                                      : (PyObject *)view;
}

static PyObject *array_alias(Array *self, PyObject *unused) {
  PyObject *alias =
      array_new(Py_TYPE(self), self->device, self->layout, host_retain(self->block), self->offset);
  if (!alias) return NULL;
  ((Array *)alias)->formula = Py_XNewRef(self->formula);
  ((Array *)alias)->read_only = self->read_only;
  return alias;
}

static PyObject *array_read_only(Array *self, PyObject *unused) {
  PyObject *alias = array_alias(self, NULL);
  if (alias) ((Array *)alias)->read_only = true;
  return alias;
}

static PyObject *transfer(Array *self, Py_buffer *host, bool upload) {
  uint64_t bytes = (uint64_t)host->len, start = span_start(self);
  if (!check_span(self, bytes)) return NULL;
  host_stream *stream = stream_of(self);
  if (upload && !array_count_write(self)) return NULL;
  CALL_DEVICE(self->device,
              upload ? host_upload(stream, self->block, start, host->buf, bytes, &error)
                     : host_download(stream, host->buf, self->block, start, bytes, &error));
  Py_RETURN_NONE;
}

static PyObject *with_buffer(Array *self, PyObject *object, bool upload) {
  if (tracer) {
    if (upload && !array_count_write(self)) return NULL;
    return PyObject_CallMethod(tracer, upload ? "upload" : "download", "OO", self, object);
  }
  if (is_fake(self)) return raise_fake();
  Py_buffer host;
  if (PyObject_GetBuffer(object, &host, upload ? PyBUF_SIMPLE : PyBUF_WRITABLE) < 0) return NULL;
  PyObject *result = transfer(self, &host, upload);
  PyBuffer_Release(&host);
  return result;
}

static PyObject *array_upload(Array *self, PyObject *src) { return with_buffer(self, src, true); }
static PyObject *array_download(Array *self, PyObject *dst) {
  return with_buffer(self, dst, false);
}

/* For an optional memory operation: False if the plugin does not offer it. */
static PyObject *was_done(dsdk_status status, const host_error *error, Device *device) {
  bool answered = status == DSDK_OK || (status == DSDK_UNSUPPORTED && !error->queued);
  return answered ? PyBool_FromLong(status == DSDK_OK) : raise_status(status, error, device);
}

static PyObject *array_copy_from(Array *self, PyObject *args) {
  Array *src;
  if (!PyArg_ParseTuple(args, "O!", &ArrayType, &src) || !check_span(self, span_bytes(src))) {
    return NULL;
  }
  if (!self->block) Py_RETURN_TRUE;
  if (tracer || is_fake(self) || is_fake(src)) Py_RETURN_FALSE;
  if (array_relation(self, src) != DISJOINT) Py_RETURN_FALSE;
  if (!array_count_write(self)) return NULL;
  CALL_HOST(self->device->host->plugin,
            host_copy(stream_of(self), self->block, span_start(self), src->block, span_start(src),
                      span_bytes(src), &error))
  return was_done(status, &error, self->device);
}

static PyObject *array_fill(Array *self, PyObject *args) {
  unsigned char value;
  if (!PyArg_ParseTuple(args, "b", &value)) return NULL;
  if (!self->block) Py_RETURN_TRUE;
  if (tracer || is_fake(self)) Py_RETURN_FALSE;
  if (!array_count_write(self)) return NULL;
  CALL_HOST(self->device->host->plugin, host_fill(stream_of(self), self->block, span_start(self),
                                                  value, span_bytes(self), &error))
  return was_done(status, &error, self->device);
}

/* The caller may write as well as read, so work that only reads the array is waited for too. */
static dsdk_status map_when_idle(const Array *self, void **pointer, host_error *error) {
  HOST_TRY(host_map(self->block, pointer, error));
  HOST_TRY(host_stream_finish(stream_of(self), HOST_FOR_EVER, error));
  return host_await(self->block, span_start(self), span_bytes(self), error);
}

static PyObject *array_map(Array *self, PyObject *unused) {
  if (tracer) return PyObject_CallMethod(tracer, "refuse_read", "O", self);
  if (is_fake(self)) return raise_fake();
  void *pointer = NULL;
  if (self->block) CALL_DEVICE(self->device, map_when_idle(self, &pointer, &error));
  return PyLong_FromUnsignedLongLong((uintptr_t)pointer + (uint64_t)self->offset);
}

static PyObject *array_await(Array *self, PyObject *unused) {
  if (self->block) {
    CALL_DEVICE(self->device, host_await(self->block, span_start(self), span_bytes(self), &error));
  }
  Py_RETURN_NONE;
}

static PyObject *array_salvage(Array *self, PyObject *unused) {
  uint64_t start = span_start(self), bytes = span_bytes(self);
  if (self->block) CALL_DEVICE(self->device, (host_salvage(self->block, start, bytes), DSDK_OK));
  Py_RETURN_NONE;
}

/* A plugin may let go of imported memory on any thread, and must not wait for the GIL there. */
typedef struct loan {
  Py_buffer buffer;
  struct loan *next;
} loan;
static _Atomic(loan *) returned_loans;

static int close_loans(void *unused) {
  for (loan *next, *l = atomic_exchange(&returned_loans, NULL); l; l = next) {
    next = l->next;
    PyBuffer_Release(&l->buffer);
    free(l);
  }
  return 0;
}

static void return_loan(void *owner) {
  loan *l = owner, *head = returned_loans;
  do {
    l->next = head;
  } while (!atomic_compare_exchange_weak(&returned_loans, &head, l));
  if (!head) Py_AddPendingCall(close_loans, NULL);
}

static PyObject *array_import(PyTypeObject *type, PyObject *args) {
  Device *device;
  close_loans(NULL); /* in case the queue of pending calls was ever full */
  loan *l = malloc(sizeof *l);
  if (!l) return PyErr_NoMemory();
  Layout *bytes;
  if (!PyArg_ParseTuple(args, "O!O!w*", &DeviceType, &device, &LayoutType, &bytes, &l->buffer)) {
    free(l);
    return NULL;
  }
  if (bytes->high - bytes->low != l->buffer.len) {
    return_loan(l);
    return raise_error("InvalidArgumentError", "%R does not span the buffer", bytes);
  }
  host_resource *block = NULL;
  bool lent = false;
  CALL_HOST(device->host->plugin,
            (lent = true, host_import(device->host, l->buffer.buf, (uint64_t)l->buffer.len,
                                      return_loan, l, &block, &error)))
  if (!lent) return_loan(l);
  if (status != DSDK_OK) return raise_status(status, &error, device);
  return array_new(type, device, bytes, block, -bytes->low);
}

static PyObject *array_freeze(Array *self, PyObject *unused) {
  if (self->block) self->block->constant = true;
  Py_RETURN_NONE;
}

static PyObject *array_relate(Array *self, PyObject *args) {
  Array *other;
  if (!PyArg_ParseTuple(args, "O!", &ArrayType, &other)) return NULL;
  return PyLong_FromLong(array_relation(self, other));
}

static PyObject *get_shape(Array *self, void *closure) { return Py_NewRef(self->layout->shape); }
static PyObject *get_dtype(Array *self, void *closure) { return Py_NewRef(self->layout->dtype); }
static PyObject *get_ndim(Array *self, void *closure) {
  return PyLong_FromLong(self->layout->rank);
}
static PyObject *get_size(Array *self, void *closure) { return layout_size(self->layout, NULL); }
static PyObject *get_alignment(Array *self, void *closure) {
  return PyLong_FromUnsignedLongLong(array_alignment(self));
}
static PyObject *get_constant(Array *self, void *closure) {
  return PyBool_FromLong(self->block && self->block->constant);
}
static PyObject *get_shared(Array *self, void *closure) {
  return PyBool_FromLong(self->block && self->block->shared_at);
}
static PyObject *get_writes(Array *self, void *closure) {
  return PyLong_FromUnsignedLongLong(self->block ? self->block->writes : 0);
}
static PyObject *get_block(Array *self, void *closure) { return PyLong_FromVoidPtr(self->block); }
static PyObject *get_bytes(Array *self, void *closure) {
  return PyLong_FromUnsignedLongLong(self->block ? self->block->bytes : 0);
}
static PyObject *get_sharers(Array *self, void *closure) {
  return PyLong_FromLong(self->block ? self->block->references : 0);
}
static PyObject *get_fake(Array *self, void *closure) { return PyBool_FromLong(is_fake(self)); }
static PyObject *get_tracker(Array *self, void *closure) {
  PyObject *tracker = array_tracker(self);
  return Py_NewRef(tracker ? tracker : Py_None);
}

static int set_tracker(Array *self, PyObject *tracker, void *closure) {
  Py_CLEAR(self->base);
  Py_XSETREF(self->tracker, tracker == Py_None ? NULL : Py_XNewRef(tracker));
  return 0;
}

PyTypeObject ArrayType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "device_sdk._native.Array",
    .tp_basicsize = sizeof(Array),
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_dealloc = (destructor)array_dealloc,
    .tp_members =
        (PyMemberDef[]){
            {"device", T_OBJECT_EX, offsetof(Array, device), READONLY, NULL},
            {"_layout", T_OBJECT_EX, offsetof(Array, layout), READONLY, NULL},
            {"_is_read_only", T_BOOL, offsetof(Array, read_only), READONLY, NULL},
            {"_base", T_OBJECT, offsetof(Array, base), READONLY, NULL},
            {0},
        },
    .tp_getset =
        (PyGetSetDef[]){
            {"shape", (getter)get_shape, NULL, NULL, NULL},
            {"dtype", (getter)get_dtype, NULL, NULL, NULL},
            {"ndim", (getter)get_ndim, NULL, NULL, NULL},
            {"size", (getter)get_size, NULL, NULL, NULL},
            {"_offset", (getter)get_offset, NULL, NULL, NULL},
            {"_alignment", (getter)get_alignment, NULL, NULL, NULL},
            {"_constant", (getter)get_constant, NULL, NULL, NULL},
            {"_is_shared", (getter)get_shared, NULL, NULL, NULL},
            {"_writes", (getter)get_writes, NULL, NULL, NULL},
            {"_block", (getter)get_block, NULL, NULL, NULL},
            {"_bytes", (getter)get_bytes, NULL, NULL, NULL},
            {"_sharers", (getter)get_sharers, NULL, NULL, NULL},
            {"_is_fake", (getter)get_fake, NULL, NULL, NULL},
            {"_tracker", (getter)get_tracker, (setter)set_tracker, NULL, NULL},
            {0},
        },
    .tp_methods =
        (PyMethodDef[]){
            {"_allocate", METHOD(array_allocate), METH_VARARGS | METH_CLASS, NULL},
            {"_import", METHOD(array_import), METH_VARARGS | METH_CLASS, NULL},
            {"_fake", METHOD(array_fake), METH_VARARGS | METH_CLASS, NULL},
            {"_embody", METHOD(array_embody), METH_VARARGS, NULL},
            {"_note_write", METHOD(array_note_write), METH_NOARGS, NULL},
            {"_at", METHOD(array_at), METH_FASTCALL | METH_CLASS, NULL},
            {"_give_address", METHOD(array_give_address), METH_NOARGS, NULL},
            {"_view", METHOD(array_view), METH_VARARGS, NULL},
            {"_alias", METHOD(array_alias), METH_NOARGS, NULL},
            {"_read_only", METHOD(array_read_only), METH_NOARGS, NULL},
            {"_upload", METHOD(array_upload), METH_O, NULL},
            {"_download", METHOD(array_download), METH_O, NULL},
            {"_copy_from", METHOD(array_copy_from), METH_VARARGS, NULL},
            {"_fill", METHOD(array_fill), METH_VARARGS, NULL},
            {"_map", METHOD(array_map), METH_NOARGS, NULL},
            {"_await", METHOD(array_await), METH_NOARGS, NULL},
            {"_salvage", METHOD(array_salvage), METH_NOARGS, NULL},
            {"_freeze", METHOD(array_freeze), METH_NOARGS, NULL},
            {"_relation", METHOD(array_relate), METH_VARARGS, NULL},
            {0},
        },
};
