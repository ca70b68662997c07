/* Device, Stream and Event. */
#include "binding.h"

typedef struct {
  PyObject_HEAD
  Device *device;
  host_stream *host;
} Stream;

typedef struct {
  PyObject_HEAD
  Device *device;
  host_resource *host;
} Event;

/* ---- Device -------------------------------------------------------------------------------- */

static PyObject *device_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  Plugin *plugin;
  unsigned index;
  PyObject *options;
  const char *cache_dir;
  Config config;
  if (!PyArg_ParseTuple(args, "O!IO!y", &PluginType, &plugin, &index, &PyDict_Type, &options,
                        &cache_dir) ||
      !config_init(&config, options, cache_dir)) {
    return NULL;
  }
  host_device *host = NULL;
  CALL_HOST(plugin->host, host_device_open(plugin->host, index, &config.config, &host, &error))
  PyMem_Free(config.storage);
  if (status != DSDK_OK) return raise_status(status, &error, NULL);
  Device *self = (Device *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->host = host;
  self->alignment_cap = host->info.alignment < 16 ? 16 : host->info.alignment;
  if (plugin->host->graph.alignment > self->alignment_cap) {
    self->alignment_cap = plugin->host->graph.alignment;
  }
  for (uint32_t i = 0; i < plugin->host->kernel_count; i++) {
    uint32_t wanted = plugin->host->kernels[i].alignment;
    if (wanted > self->alignment_cap) self->alignment_cap = wanted;
  }
  if (!announce_device(self)) Py_CLEAR(self);
  return (PyObject *)self;
}

static PyObject *device_synchronize(Device *self, PyObject *unused) {
  CALL_DEVICE(self, host_device_synchronize(self->host, &error));
  Py_RETURN_NONE;
}

static PyObject *device_empty_cache(Device *self, PyObject *unused) {
  CALL_DEVICE(self, host_empty_cache(self->host, &error));
  Py_RETURN_NONE;
}

static PyObject *device_statistics(Device *self, PyObject *unused) {
  host_statistics s;
  CALL_DEVICE(self, (s = host_memory_statistics(self->host), DSDK_OK));
  return Py_BuildValue("KKKKKK", s.allocated, s.peak_allocated, s.reserved, s.allocations,
                       s.cache_hits, s.retries);
}

static PyObject *device_capacity(Device *self, PyObject *unused) {
  uint64_t free_bytes, total_bytes;
  CALL_DEVICE(self, host_memory_capacity(self->host, &free_bytes, &total_bytes, &error));
  return Py_BuildValue("KK", free_bytes, total_bytes);
}

PyTypeObject DeviceType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "device_sdk._native.Device",
    .tp_basicsize = sizeof(Device),
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_new = device_new,
    .tp_members =
        (PyMemberDef[]){
            {"_address", T_ULONG, offsetof(Device, host), READONLY, NULL},
            {"_alignment_cap", T_ULONGLONG, offsetof(Device, alignment_cap), READONLY, NULL},
            {0},
        },
    .tp_methods =
        (PyMethodDef[]){
            {"synchronize", METHOD(device_synchronize), METH_NOARGS,
             "Waits for every stream of the device, and raises a failure of their work."},
            {"empty_cache", METHOD(device_empty_cache), METH_NOARGS,
             "Waits for the device, and gives all cached memory back to the plugin."},
            {"_statistics", METHOD(device_statistics), METH_NOARGS, NULL},
            {"_capacity", METHOD(device_capacity), METH_NOARGS, NULL},
            {"_start_profile", METHOD(device_start_profile), METH_VARARGS, NULL},
            {"_stop_profile", METHOD(device_stop_profile), METH_VARARGS, NULL},
            {"_take_profile", METHOD(device_take_profile), METH_NOARGS, NULL},
            {"_record_fallback", METHOD(device_record_fallback), METH_VARARGS, NULL},
            {0},
        },
};

/* ---- Stream -------------------------------------------------------------------------------- */

static PyObject *waited(dsdk_status status, const host_error *error, Device *device) {
  if (status != DSDK_OK && status != DSDK_TIMEOUT) return raise_status(status, error, device);
  return PyBool_FromLong(status == DSDK_OK);
}

static PyObject *stream_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  Device *device;
  int current;
  if (!PyArg_ParseTuple(args, "O!p", &DeviceType, &device, &current)) return NULL;
  host_stream *host = host_current_stream(device->host);
  if (current) {
    host->owners++;
  } else {
    CALL_DEVICE(device, host_stream_acquire(device->host, &host, &error));
  }
  Stream *self = (Stream *)type->tp_alloc(type, 0);
  if (!self) {
    host_stream_release(host);
    return NULL;
  }
  self->device = (Device *)Py_NewRef(device);
  self->host = host;
  return (PyObject *)self;
}

static void stream_dealloc(Stream *self) {
  host_stream_release(self->host);
  Py_DECREF(self->device);
  Py_TYPE(self)->tp_free(self);
}

static PyObject *stream_wait(Stream *self, PyObject *argument) {
  uint64_t timeout_ns = PyLong_AsUnsignedLongLongMask(argument);
  if (PyErr_Occurred()) return NULL;
  CALL_HOST(self->device->host->plugin, host_stream_wait(self->host, timeout_ns, &error))
  return waited(status, &error, self->device);
}

static PyObject *stream_order_after(Stream *self, PyObject *args) {
  Event *event;
  if (!PyArg_ParseTuple(args, "O!", &EventType, &event)) return NULL;
  /* Another device's event is waited for by the host, so it is that plugin which is called. */
  CALL_DEVICE(event->device, host_order_after(self->host, event->host, &error));
  Py_RETURN_NONE;
}

static PyObject *stream_push(Stream *self, PyObject *unused) {
  if (!host_push_stream(self->host)) return PyErr_NoMemory();
  Py_RETURN_NONE;
}

static PyObject *stream_pop(Stream *self, PyObject *unused) {
  host_pop_stream(self->host);
  Py_RETURN_NONE;
}

static PyObject *stream_index(Stream *self, void *closure) {
  return PyLong_FromUnsignedLong(self->host->index);
}

PyTypeObject StreamType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "device_sdk._native.Stream",
    .tp_basicsize = sizeof(Stream),
    .tp_new = stream_new,
    .tp_dealloc = (destructor)stream_dealloc,
    .tp_getset = (PyGetSetDef[]){{"index", (getter)stream_index, NULL, NULL, NULL}, {0}},
    .tp_methods =
        (PyMethodDef[]){
            {"wait", METHOD(stream_wait), METH_O, NULL},
            {"order_after", METHOD(stream_order_after), METH_VARARGS, NULL},
            {"push", METHOD(stream_push), METH_NOARGS, NULL},
            {"pop", METHOD(stream_pop), METH_NOARGS, NULL},
            {0},
        },
};

/* ---- Event --------------------------------------------------------------------------------- */

static PyObject *event_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  Stream *stream;
  if (!PyArg_ParseTuple(args, "O!", &StreamType, &stream)) return NULL;
  host_resource *host;
  CALL_DEVICE(stream->device, host_event_record(stream->host, &host, &error));
  Event *self = (Event *)type->tp_alloc(type, 0);
  if (!self) {
    host_drop(host);
    return NULL;
  }
  self->device = (Device *)Py_NewRef(stream->device);
  self->host = host;
  return (PyObject *)self;
}

static void event_dealloc(Event *self) {
  host_drop(self->host);
  Py_DECREF(self->device);
  Py_TYPE(self)->tp_free(self);
}

static PyObject *event_wait(Event *self, PyObject *argument) {
  uint64_t timeout_ns = PyLong_AsUnsignedLongLongMask(argument);
  if (PyErr_Occurred()) return NULL;
  CALL_HOST(self->device->host->plugin, host_event_wait(self->host, timeout_ns, &error))
  return waited(status, &error, self->device);
}

PyTypeObject EventType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "device_sdk._native.Event",
    .tp_basicsize = sizeof(Event),
    .tp_new = event_new,
    .tp_dealloc = (destructor)event_dealloc,
    .tp_methods = (PyMethodDef[]){{"wait", METHOD(event_wait), METH_O, NULL}, {0}},
};
