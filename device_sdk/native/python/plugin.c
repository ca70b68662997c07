/* Plugin: a checked table, and the instance that is created from it. */
#include "binding.h"

bool config_init(Config *self, PyObject *options, const char *cache_dir) {
  Py_ssize_t count = PyDict_GET_SIZE(options), position = 0;
  dsdk_option *entries = PyMem_Calloc((size_t)count + 1, sizeof *entries + sizeof entries);
  if (!entries) return PyErr_NoMemory();
  const dsdk_option **pointers = (const dsdk_option **)(entries + count);
  PyObject *key, *value;
  for (int i = 0; PyDict_Next(options, &position, &key, &value); i++) {
    entries[i].size = sizeof *entries;
    if (!PyArg_Parse(key, "s", &entries[i].key) || !PyArg_Parse(value, "s", &entries[i].value)) {
      PyMem_Free(entries);
      return false;
    }
    pointers[i] = &entries[i];
  }
  self->storage = entries;
  self->config = (dsdk_config){.size = sizeof(dsdk_config),
                               .option_count = (uint32_t)count,
                               .options = pointers,
                               .cache_dir = cache_dir};
  return true;
}

static PyObject *text(const char *string) {
  return PyUnicode_DecodeUTF8(string, (Py_ssize_t)strlen(string), "replace");
}

PyObject *open_library(PyObject *module, PyObject *path) {
  PyObject *encoded;
  if (!PyUnicode_FSConverter(path, &encoded)) return NULL;
  const dsdk_core_table *table;
  CALL_UNLOCKED(NULL, host_open_library(PyBytes_AS_STRING(encoded), &table, &error))
  Py_DECREF(encoded);
  return status == DSDK_OK ? PyLong_FromVoidPtr((void *)table) : raise_status(status, &error, NULL);
}

static PyObject *plugin_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  unsigned long long address;
  if (!PyArg_ParseTuple(args, "K", &address)) return NULL;
  if (!address) return raise_error("PluginLoadError", "its core table is null");
  host_plugin *host;
  host_error error;
  host_error_init(&error);
  dsdk_status status = host_plugin_new((const void *)(uintptr_t)address, &host, &error);
  if (status != DSDK_OK) return raise_status(status, &error, NULL);
  Plugin *self = (Plugin *)type->tp_alloc(type, 0);
  if (self) self->host = host;
  return (PyObject *)self;
}

static PyObject *plugin_core(Plugin *self, PyObject *unused) {
  const dsdk_core_table *core = &self->host->core;
  PyObject *options = PyList_New(0);
  for (uint32_t i = 0; options && i < core->option_count; i++) {
    dsdk_option_spec spec;
    dsdk_read_struct(&spec, sizeof spec, core->options[i]);
    PyObject *item =
        Py_BuildValue("NNN", text(spec.key), text(spec.help), PyBool_FromLong(spec.per_device));
    if (!item || PyList_Append(options, item) < 0) Py_CLEAR(options);
    Py_XDECREF(item);
  }
  return Py_BuildValue("sN(ii)IN", core->name, text(core->version), core->abi_major,
                       core->abi_minor, core->threading, options);
}

static PyObject *plugin_create(Plugin *self, PyObject *args) {
  PyObject *options;
  const char *cache_dir;
  Config config;
  if (!PyArg_ParseTuple(args, "O!y", &PyDict_Type, &options, &cache_dir) ||
      !config_init(&config, options, cache_dir)) {
    return NULL;
  }
  CALL_UNLOCKED(NULL, host_plugin_create(self->host, &config.config, &error))
  PyMem_Free(config.storage);
  if (status != DSDK_OK) return raise_status(status, &error, NULL);
  watch_interrupts();
  return PyLong_FromUnsignedLong(self->host->device_count);
}

static PyObject *plugin_close(Plugin *self, PyObject *unused) {
  CALL_UNLOCKED(check_signals, host_plugin_close(self->host, &error))
  if (status != DSDK_OK) return raise_status(status, &error, self);
  Py_RETURN_NONE;
}

static PyObject *plugin_describe(Plugin *self, PyObject *args) {
  unsigned index;
  if (!PyArg_ParseTuple(args, "I", &index)) return NULL;
  dsdk_device_info info;
  CALL_HOST(self->host, host_describe(self->host, index, &info, &error))
  if (status != DSDK_OK) return raise_status(status, &error, NULL);
  return Py_BuildValue("NINy#KKIIINN", text(info.name), info.type, text(info.driver_version),
                       info.uuid, (Py_ssize_t)sizeof info.uuid, info.alignment, info.max_allocation,
                       info.flags, info.matmul_fraction_bits, info.index_bits, text(info.drops_nan),
                       text(info.drops_infinity));
}

static PyObject *plugin_kernels(Plugin *self, PyObject *unused) {
  PyObject *kernels = PyList_New(0);
  for (uint32_t i = 0; kernels && i < self->host->kernel_count; i++) {
    const dsdk_kernel *kernel = &self->host->kernels[i];
    PyObject *item = Py_BuildValue("INIII", i, text(kernel->op), kernel->op_version,
                                   kernel->accepts, kernel->alignment);
    if (!item || PyList_Append(kernels, item) < 0) Py_CLEAR(kernels);
    Py_XDECREF(item);
  }
  return kernels;
}

static PyObject *plugin_features(Plugin *self, PyObject *unused) {
  const dsdk_memory_table *memory = &self->host->memory;
  return Py_BuildValue("{sisisisisisisisi}", "streams", !!self->host->streams.create_stream, "copy",
                       !!memory->copy, "copy_peer", !!memory->copy_peer, "fill", !!memory->fill,
                       "pinned", !!memory->allocate_pinned, "map", !!memory->map, "import",
                       !!memory->import_memory, "statistics", !!memory->statistics);
}

static PyObject *plugin_compiler(Plugin *self, PyObject *unused) {
  const dsdk_graph_table *graph = &self->host->graph;
  if (!graph->compile) Py_RETURN_NONE;
  return Py_BuildValue("IIIIINN", graph->flags, graph->accepts, graph->alignment, graph->max_nodes,
                       graph->max_operands, PyBool_FromLong(graph->load != NULL),
                       PyBool_FromLong(self->host->symbolic.specialize != NULL));
}

static PyObject *plugin_extension(Plugin *self, PyObject *args) {
  const char *name;
  unsigned version;
  if (!PyArg_ParseTuple(args, "sI", &name, &version)) return NULL;
  const void *table = NULL;
  CALL_HOST(self->host, (table = host_extension(self->host, name, version), DSDK_OK))
  return status == DSDK_OK ? PyLong_FromVoidPtr((void *)table) : raise_status(status, &error, self);
}

static PyObject *plugin_host_allocations(Plugin *self, PyObject *unused) {
  return PyLong_FromLong(self->host->host_allocations);
}

PyTypeObject PluginType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "device_sdk._native.Plugin",
    .tp_basicsize = sizeof(Plugin),
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_new = plugin_new,
    .tp_methods =
        (PyMethodDef[]){
            {"_core", METHOD(plugin_core), METH_NOARGS, NULL},
            {"_create", METHOD(plugin_create), METH_VARARGS, NULL},
            {"_close", METHOD(plugin_close), METH_NOARGS, NULL},
            {"_describe", METHOD(plugin_describe), METH_VARARGS, NULL},
            {"_kernels", METHOD(plugin_kernels), METH_NOARGS, NULL},
            {"_features", METHOD(plugin_features), METH_NOARGS, NULL},
            {"_compiler", METHOD(plugin_compiler), METH_NOARGS, NULL},
            {"_extension", METHOD(plugin_extension), METH_VARARGS, NULL},
            {"_host_allocations", METHOD(plugin_host_allocations), METH_NOARGS, NULL},
            {0},
        },
};
