/* Communicator: checks arrays against the ABI's promises, and describes them as collectives. */
#include "binding.h"

typedef struct {
  PyObject_HEAD
  Device *device;
  unsigned rank, rank_count;
  host_communicator host;
} Communicator;

PyObject *create_unique_id(PyObject *module, PyObject *args) {
  Device *device;
  if (!PyArg_ParseTuple(args, "O!", &DeviceType, &device)) return NULL;
  uint32_t bytes = device->host->plugin->collectives.unique_id_bytes;
  PyObject *result = PyBytes_FromStringAndSize(NULL, bytes);
  if (!result) return NULL;
  void *unique_id = memset(PyBytes_AS_STRING(result), 0, bytes);
  CALL_HOST(device->host->plugin, host_unique_id(device->host, unique_id, &error))
  if (status == DSDK_OK) return result;
  Py_DECREF(result);
  return raise_status(status, &error, device);
}

/* `context` is Communicator's adapter, which gives all the bytes, or the text of a failure. */
static dsdk_status share(void *context, const void *own, void *all, uint32_t bytes,
                         dsdk_sink *sink) {
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject *result = PyObject_CallFunction(context, "y#", bytes ? own : "", (Py_ssize_t)bytes);
  dsdk_status status = DSDK_OK;
  if (result && PyBytes_Check(result)) {
    if (bytes) memcpy(all, PyBytes_AS_STRING(result), (size_t)PyBytes_GET_SIZE(result));
  } else {
    const char *text = result ? PyUnicode_AsUTF8(result) : NULL;
    status = dsdk_fail(sink, DSDK_FAILED, "%s", text ? text : "the ranks could not share");
    PyErr_Clear();
  }
  Py_XDECREF(result);
  PyGILState_Release(state);
  return status;
}

static PyObject *communicator_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  Device *device;
  const char *unique_id, *job_ranks;
  Py_ssize_t length, job_ranks_length;
  PyObject *sharing;
  dsdk_membership membership = {.size = sizeof membership};
  if (!PyArg_ParseTuple(args, "O!y#IIIKz#zO", &DeviceType, &device, &unique_id, &length,
                        &membership.rank, &membership.rank_count, &membership.machine_count,
                        &membership.timeout_ns, &job_ranks, &job_ranks_length, &membership.address,
                        &sharing)) {
    return NULL;
  }
  membership.job_ranks = (const uint32_t *)job_ranks;
  membership.share = sharing == Py_None ? NULL : share;
  membership.share_context = sharing;
  uint32_t wanted = device->host->plugin->collectives.unique_id_bytes;
  if (wanted && length != wanted) {
    return raise_error("InvalidArgumentError", "a unique id of %S has %u bytes, not %zd", device,
                       wanted, length);
  }
  Communicator *self = (Communicator *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->device = (Device *)Py_NewRef(device);
  self->rank = membership.rank;
  self->rank_count = membership.rank_count;
  membership.unique_id = unique_id;
  CALL_HOST(device->host->plugin, host_join(device->host, &membership, &self->host, &error))
  if (status == DSDK_OK) return (PyObject *)self;
  Py_DECREF(self);
  return raise_status(status, &error, device);
}

static void communicator_dealloc(Communicator *self) {
  host_drop(self->host.resource);
  Py_DECREF(self->device);
  Py_TYPE(self)->tp_free(self);
}

/* ---- Describing a group -------------------------------------------------------------------- */

enum { NONE, ONE, EACH, AT_ROOT }; /* how many parts an operand has */

static const struct {
  char src, dst;
  bool reduces, has_peer;
} kinds[] = {
    [DSDK_COLLECTIVE_ALL_REDUCE] = {ONE, ONE, true, false},
    [DSDK_COLLECTIVE_REDUCE] = {ONE, AT_ROOT, true, true},
    [DSDK_COLLECTIVE_BROADCAST] = {AT_ROOT, ONE, false, true},
    [DSDK_COLLECTIVE_ALL_GATHER] = {ONE, EACH, false, false},
    [DSDK_COLLECTIVE_REDUCE_SCATTER] = {EACH, ONE, true, false},
    [DSDK_COLLECTIVE_ALL_TO_ALL] = {EACH, EACH, false, false},
    [DSDK_COLLECTIVE_SEND] = {ONE, NONE, false, true},
    [DSDK_COLLECTIVE_RECEIVE] = {NONE, ONE, false, true},
};

static bool refuse(const char *why) {
  return raise_error("InvalidArgumentError", "a collective %s", why);
}

/* `*array` is NULL where this rank has no such operand, whatever was given. */
static bool read_operand(const Communicator *self, PyObject *given, long long parts,
                         const Array **array) {
  *array = NULL;
  if (!parts) return true;
  if (!PyObject_TypeCheck(given, &ArrayType)) return refuse("lacks an array that its kind needs");
  *array = (const Array *)given;
  if (is_fake(*array)) return raise_fake();
  if ((*array)->device != self->device) return refuse("has an array of another device");
  if ((*array)->block && !(*array)->layout->contiguous) return refuse("needs dense arrays");
  return true;
}

static bool overlap(const Array *a, const Array *b) {
  return a && b && array_relation(a, b) != DISJOINT;
}

static bool is_in_place(const Communicator *self, uint32_t kind, const Array *src,
                        const Array *dst) {
  const Array *part = src->layout->size <= dst->layout->size ? src : dst;
  const Array *whole = part == src ? dst : src;
  long long before = part->layout->size == whole->layout->size ? 0 : self->rank;
  return kind != DSDK_COLLECTIVE_ALL_TO_ALL &&
         part->offset == whole->offset + before * part->layout->high;
}

/* `arrays` receives the source and the destination. */
static bool describe(const Communicator *self, PyObject *item, host_collective *result,
                     const Array **arrays) {
  if (!PyTuple_Check(item) || PyTuple_GET_SIZE(item) != 5) return refuse("has five fields");
  long kind = PyLong_AsLong(PyTuple_GET_ITEM(item, 0));
  long reduction = PyLong_AsLong(PyTuple_GET_ITEM(item, 3));
  long peer = PyLong_AsLong(PyTuple_GET_ITEM(item, 4));
  if (PyErr_Occurred()) return false;
  if (kind < 0 || kind > DSDK_COLLECTIVE_RECEIVE) return refuse("has an unknown kind");
  if (reduction < 0 || reduction > DSDK_REDUCTION_MAX) return refuse("has an unknown reduction");
  if (peer < 0 || peer >= self->rank_count) return refuse("names a rank that does not exist");
  if (kind >= DSDK_COLLECTIVE_SEND && peer == self->rank) return refuse("names its own rank");

  const long long parts[] = {[ONE] = 1, [EACH] = self->rank_count, [AT_ROOT] = peer == self->rank};
  long long src_parts = parts[(int)kinds[kind].src], dst_parts = parts[(int)kinds[kind].dst];
  if (!read_operand(self, PyTuple_GET_ITEM(item, 1), src_parts, &arrays[0]) ||
      !read_operand(self, PyTuple_GET_ITEM(item, 2), dst_parts, &arrays[1])) {
    return false;
  }
  const Array *src = arrays[0], *dst = arrays[1];
  dsdk_dtype dtype = (src ? src : dst)->layout->code;
  long long count = src ? src->layout->size / src_parts : dst->layout->size / dst_parts;
  if ((src && src->layout->size != count * src_parts) ||
      (dst && dst->layout->size != count * dst_parts)) {
    return refuse("has arrays whose sizes do not fit its kind");
  }
  if (dst && memcmp(&dst->layout->code, &dtype, sizeof dtype)) return refuse("has two dtypes");
  if (dst && dst->block && dst->block->constant) return refuse("cannot write to a constant");
  if (overlap(src, dst) && !is_in_place(self, (uint32_t)kind, src, dst)) {
    return refuse("has arrays that overlap, and are not in place");
  }

  uint64_t part_bytes = (uint64_t)count * (dtype.bits / 8);
  if (!kinds[kind].reduces) reduction = 0;
  if (dtype.code == DSDK_COMPLEX) {
    if (reduction) return raise_error("UnsupportedError", "a plugin only sums complex numbers");
    dtype = (dsdk_dtype){.code = DSDK_FLOAT, .bits = dtype.bits / 2, .lanes = 1};
    count *= 2;
  }
  *result = (host_collective){
      .call = {.size = sizeof result->call,
               .kind = (uint32_t)kind,
               .dtype = dtype,
               .reduction = (uint32_t)reduction,
               .peer = kinds[kind].has_peer ? (uint32_t)peer : 0,
               .count = (uint64_t)count,
               .src_offset = src ? (uint64_t)src->offset : 0,
               .dst_offset = dst ? (uint64_t)dst->offset : 0},
      .src = src ? src->block : NULL,
      .dst = dst ? dst->block : NULL,
      .src_bytes = part_bytes * (uint64_t)src_parts,
      .dst_bytes = part_bytes * (uint64_t)dst_parts,
  };
  return true;
}

static PyObject *launch(Communicator *self, PyObject *const *items, uint32_t count,
                        host_collective *group, const Array **arrays) {
  for (uint32_t i = 0; i < count; i++) {
    if (!describe(self, items[i], &group[i], arrays + 2 * i)) return NULL;
  }
  for (uint32_t i = 0; i < count; i++) {
    for (uint32_t other = 0; other < 2 * count; other++) {
      if (other / 2 != i && overlap(arrays[2 * i + 1], arrays[other])) {
        refuse("writes what another of its group uses");
        return NULL;
      }
    }
  }
  for (uint32_t i = 0; i < count; i++) {
    if (arrays[2 * i + 1] && !array_count_write(arrays[2 * i + 1])) return NULL;
  }
  host_stream *stream = host_current_stream(self->device->host);
  CALL_DEVICE(self->device, host_launch_group(&self->host, stream, group, count, &error));
  Py_RETURN_NONE;
}

static PyObject *communicator_launch(Communicator *self, PyObject *const *items, Py_ssize_t count) {
  if (tracer) return raise_error("CaptureError", "a captured function cannot hold a collective");
  if (count == 0) Py_RETURN_NONE;
  if (count == 1) return launch(self, items, 1, &(host_collective){0}, (const Array *[2]){0});
  if (count > HOST_MAX_GROUP) {
    return raise_error("InvalidArgumentError", "a group has at most %d collectives, not %zd",
                       HOST_MAX_GROUP, count);
  }
  host_collective *group = PyMem_Malloc((size_t)count * (sizeof *group + 2 * sizeof(Array *)));
  if (!group) return PyErr_NoMemory();
  PyObject *result = launch(self, items, (uint32_t)count, group, (const Array **)(group + count));
  PyMem_Free(group);
  return result;
}

static PyObject *communicator_abort(Communicator *self, PyObject *unused) {
  CALL_DEVICE(self->device, (host_abort(&self->host), DSDK_OK));
  Py_RETURN_NONE;
}

static PyObject *communicator_close(Communicator *self, PyObject *unused) {
  if (self->device->host->plugin->closing) Py_RETURN_NONE; /* which destroys it */
  CALL_DEVICE(self->device, host_leave_communicator(&self->host, &error));
  Py_RETURN_NONE;
}

static PyObject *communicator_digest(Communicator *self, void *closure) {
  return PyLong_FromUnsignedLongLong(self->host.digest);
}

PyTypeObject CommunicatorType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "device_sdk._native.Communicator",
    .tp_basicsize = sizeof(Communicator),
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_new = communicator_new,
    .tp_dealloc = (destructor)communicator_dealloc,
    .tp_members =
        (PyMemberDef[]){
            {"device", T_OBJECT, offsetof(Communicator, device), READONLY, NULL},
            {"rank", T_UINT, offsetof(Communicator, rank), READONLY, NULL},
            {"rank_count", T_UINT, offsetof(Communicator, rank_count), READONLY, NULL},
            {0},
        },
    .tp_getset = (PyGetSetDef[]){{"digest", (getter)communicator_digest, NULL, NULL, NULL}, {0}},
    .tp_methods =
        (PyMethodDef[]){
            {"launch", METHOD(communicator_launch), METH_FASTCALL, NULL},
            {"abort", METHOD(communicator_abort), METH_NOARGS, NULL},
            {"close", METHOD(communicator_close), METH_NOARGS, NULL},
            {0},
        },
};
