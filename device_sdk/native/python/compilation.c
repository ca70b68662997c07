/* Compilation: a graph as a plugin's compiler sees it, and the compiler's way back to the host.
 *
 * Progress and cancellation are plain atomics, so the compiler's threads never need the GIL. */
#include "binding.h"

typedef struct {
  PyObject_HEAD
  PyObject *owned; /* all that the records point into */
  Device *device;
  Executable *call;
  dsdk_graph graph;
  dsdk_node *nodes;     /* followed by the pointers to them */
  dsdk_symbol *symbols; /* likewise */
  _Atomic double fraction;
  atomic_bool cancelled;
  void *binary;
  uint64_t binary_bytes;
} Compilation;

static dsdk_status progress(void *context, double fraction) {
  Compilation *self = context;
  if (fraction >= 0 && fraction <= 1) self->fraction = fraction;
  return self->cancelled ? DSDK_CANCELLED : DSDK_OK;
}

/* Without memory for the copy there is merely nothing to cache. */
static void store(void *context, const void *binary, uint64_t bytes) {
  Compilation *self = context;
  free(self->binary);
  self->binary = binary && bytes ? malloc(bytes) : NULL;
  self->binary_bytes = bytes;
  if (self->binary) memcpy(self->binary, binary, bytes);
}

static bool read_symbols(Compilation *self, PyObject *symbols) {
  size_t count = (size_t)PyTuple_GET_SIZE(symbols);
  self->symbols = PyMem_Calloc(count + 1, sizeof *self->symbols + sizeof self->symbols);
  if (!self->symbols) return PyErr_NoMemory();
  const dsdk_symbol **pointers = (const dsdk_symbol **)(self->symbols + count);
  for (size_t i = 0; i < count; i++) {
    dsdk_symbol *symbol = &self->symbols[i];
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(symbols, i), "sLLL", &symbol->name, &symbol->min,
                          &symbol->max, &symbol->example)) {
      return false;
    }
    symbol->size = sizeof *symbol;
    pointers[i] = symbol;
  }
  self->graph.symbol_count = (uint32_t)count;
  self->graph.symbols = pointers;
  return true;
}

static bool read_nodes(Compilation *self, PyObject *nodes) {
  size_t count = (size_t)PyTuple_GET_SIZE(nodes);
  self->nodes = PyMem_Calloc(count + 1, sizeof *self->nodes + sizeof self->nodes);
  if (!self->nodes) return PyErr_NoMemory();
  const dsdk_node **pointers = (const dsdk_node **)(self->nodes + count);
  for (size_t i = 0; i < count; i++) {
    dsdk_node *node = &self->nodes[i];
    Executable *call;
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(nodes, i), "sIO!O&O&", &node->op, &node->op_version,
                          &ExecutableType, &call, read_numbers, &node->inputs, read_numbers,
                          &node->outputs)) {
      return false;
    }
    node->size = sizeof *node;
    node->call = &call->host.call;
    pointers[i] = node;
  }
  self->graph.node_count = (uint32_t)count;
  self->graph.nodes = pointers;
  return true;
}

static PyObject *compilation_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  Compilation *self = (Compilation *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->owned = Py_NewRef(args);
  dsdk_graph *graph = &self->graph;
  PyObject *nodes, *symbols = NULL;
  if (!PyArg_ParseTuple(args, "O!O!O!IO&O&O&|O!IO&", &DeviceType, &self->device, &ExecutableType,
                        &self->call, &PyTuple_Type, &nodes, &graph->value_count, read_numbers,
                        &graph->outputs, read_numbers, &graph->aliases, read_numbers,
                        &graph->constant_ids, &PyTuple_Type, &symbols, &graph->expression_count,
                        read_numbers, &graph->expressions) ||
      !read_nodes(self, nodes) || (symbols && !read_symbols(self, symbols))) {
    Py_DECREF(self);
    return NULL;
  }
  graph->size = sizeof *graph;
  graph->call = &self->call->host.call;
  return (PyObject *)self;
}

static PyObject *compilation_run(Compilation *self, PyObject *args) {
  const char *binary;
  Py_ssize_t bytes;
  if (!PyArg_ParseTuple(args, "z#", &binary, &bytes)) return NULL;
  host_device *device = self->device->host;
  if (!device->plugin->graph.compile || (binary && !device->plugin->graph.load)) {
    return PyUnicode_FromString("its graph table lacks that function");
  }
  dsdk_compilation services = {
      .size = sizeof services, .context = self, .progress = progress, .store = store};
  CALL_HOST(device->plugin, host_compile(device, &self->call->host, &self->graph, &services, binary,
                                         (uint64_t)bytes, &error))
  return status == DSDK_OK ? Py_NewRef(Py_None) : refusal(status, &error, self->device);
}

static PyObject *compilation_cancel(Compilation *self, PyObject *unused) {
  self->cancelled = true;
  Py_RETURN_NONE;
}

static PyObject *get_fraction(Compilation *self, void *closure) {
  return PyFloat_FromDouble(self->fraction);
}

static PyObject *get_binary(Compilation *self, void *closure) {
  if (!self->binary) Py_RETURN_NONE;
  return PyBytes_FromStringAndSize(self->binary, (Py_ssize_t)self->binary_bytes);
}

static void compilation_dealloc(Compilation *self) {
  free(self->binary);
  PyMem_Free(self->nodes);
  PyMem_Free(self->symbols);
  Py_DECREF(self->owned);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject CompilationType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "device_sdk._native.Compilation",
    .tp_basicsize = sizeof(Compilation),
    .tp_new = compilation_new,
    .tp_dealloc = (destructor)compilation_dealloc,
    .tp_getset =
        (PyGetSetDef[]){
            {"fraction", (getter)get_fraction, NULL, NULL, NULL},
            {"binary", (getter)get_binary, NULL, NULL, NULL},
            {0},
        },
    .tp_methods =
        (PyMethodDef[]){
            {"run", METHOD(compilation_run), METH_VARARGS, NULL},
            {"cancel", METHOD(compilation_cancel), METH_NOARGS, NULL},
            {0},
        },
};
