/* Executable: the descriptors of one call, and a kernel's or a compiler's answer to it. */
#include "binding.h"

static const int64_t no_strides[DSDK_MAX_RANK];

int read_numbers(PyObject *bytes, void *pointer) {
  const char *data = PyBytes_AsString(bytes);
  memcpy(pointer, &data, sizeof data);
  return data != NULL;
}

static bool read_tensor(PyObject *item, dsdk_tensor *tensor) {
  Layout *layout;
  Array *constant = NULL;
  unsigned long long alignment, offset = 0;
  if (!PyArg_ParseTuple(item, "O!KI|KOO&O&", &LayoutType, &layout, &alignment, &tensor->flags,
                        &offset, &constant, read_numbers, &tensor->expressions, read_numbers,
                        &tensor->strides)) {
    return false;
  }
  tensor->offset = offset;
  if (constant && PyObject_TypeCheck(constant, &ArrayType) && constant->block) {
    tensor->memory = constant->block->memory;
    tensor->offset += (uint64_t)constant->offset;
  }
  tensor->size = sizeof *tensor;
  tensor->dtype = layout->code;
  tensor->rank = (uint32_t)layout->rank;
  tensor->shape = layout_shape(layout);
  if (!tensor->strides) {
    tensor->strides = tensor->flags & DSDK_TENSOR_SCALAR ? no_strides : layout_strides(layout);
  }
  tensor->alignment = alignment;
  return true;
}

static bool read_attribute(PyObject *item, dsdk_attribute *attribute) {
  PyObject *value;
  if (!PyArg_ParseTuple(item, "sIO|O&", &attribute->name, &attribute->type, &value, read_numbers,
                        &attribute->expressions)) {
    return false;
  }
  attribute->size = sizeof *attribute;
  switch (attribute->type) {
    case DSDK_ATTRIBUTE_INT: attribute->int_value = PyLong_AsLongLong(value); break;
    case DSDK_ATTRIBUTE_FLOAT: attribute->float_value = PyFloat_AsDouble(value); break;
    case DSDK_ATTRIBUTE_STRING: attribute->string_value = PyUnicode_AsUTF8(value); break;
    default: /* packed int64 values; the data of a bytes object is aligned for them */
      attribute->ints = (const void *)PyBytes_AsString(value);
      if (attribute->ints) attribute->int_count = (uint64_t)PyBytes_GET_SIZE(value) / 8;
  }
  return !PyErr_Occurred();
}

static bool describe(Executable *self, PyObject *operands, PyObject *attributes) {
  size_t operand_count = (size_t)PyTuple_GET_SIZE(operands);
  size_t attribute_count = (size_t)PyTuple_GET_SIZE(attributes);
  /* Each list of pointers has a NULL on both sides, as at launch. */
  size_t pointer_count = operand_count + attribute_count + 4;
  self->storage = PyMem_Calloc(1, operand_count * sizeof(dsdk_tensor) +
                                      attribute_count * sizeof(dsdk_attribute) +
                                      pointer_count * sizeof(void *));
  if (!self->storage) return PyErr_NoMemory();
  dsdk_tensor *tensors = self->storage;
  dsdk_attribute *values = (dsdk_attribute *)(tensors + operand_count);
  const dsdk_tensor **tensor_list = (const dsdk_tensor **)(values + attribute_count) + 1;
  const dsdk_attribute **value_list = (const dsdk_attribute **)(tensor_list + operand_count + 2);
  for (size_t i = 0; i < operand_count; i++) {
    PyObject *item = PyTuple_GET_ITEM(operands, i);
    if (item != Py_None && !read_tensor(item, &tensors[i])) return false;
    tensor_list[i + (i >= self->host.call.input_count)] = item == Py_None ? NULL : &tensors[i];
  }
  for (size_t i = 0; i < attribute_count; i++) {
    if (!read_attribute(PyTuple_GET_ITEM(attributes, i), &values[i])) return false;
    value_list[i] = &values[i];
  }
  dsdk_call *call = &self->host.call;
  call->size = sizeof *call;
  call->output_count = (uint32_t)operand_count - call->input_count;
  call->attribute_count = (uint32_t)attribute_count;
  call->inputs = tensor_list;
  call->outputs = tensor_list + call->input_count + 1;
  call->attributes = value_list;
  return true;
}

PyObject *refusal(dsdk_status status, const host_error *error, Device *device) {
  if (status != DSDK_UNSUPPORTED) return raise_status(status, error, device);
  return PyUnicode_DecodeUTF8(error->text, (Py_ssize_t)strlen(error->text), "replace");
}

static PyObject *executable_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  unsigned input_count;
  unsigned short label;
  PyObject *operands, *attributes;
  if (!PyArg_ParseTuple(args, "HIO!O!", &label, &input_count, &PyTuple_Type, &operands,
                        &PyTuple_Type, &attributes)) {
    return NULL;
  }
  if (input_count > PyTuple_GET_SIZE(operands)) {
    return raise_error("InvalidArgumentError", "a call has fewer operands than inputs");
  }
  Executable *self = (Executable *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->owned = Py_NewRef(args);
  self->host.label = label;
  self->host.call.input_count = input_count;
  if (!describe(self, operands, attributes)) Py_CLEAR(self);
  return (PyObject *)self;
}

static PyObject *executable_prepare(Executable *self, PyObject *args) {
  Device *device;
  unsigned kernel;
  if (!PyArg_ParseTuple(args, "O!I", &DeviceType, &device, &kernel)) return NULL;
  if (kernel >= device->host->plugin->kernel_count) {
    return raise_error("OutOfRangeError", "%S has no kernel %u", device, kernel);
  }
  self->host.kernel = &device->host->plugin->kernels[kernel];
  CALL_HOST(device->host->plugin, host_prepare(device->host, &self->host, &error))
  return status == DSDK_OK ? Py_NewRef(Py_None) : refusal(status, &error, device);
}

static PyObject *executable_resized(Executable *self, PyObject *args) {
  Device *device;
  PyObject *operands, *attributes;
  const int64_t *values = NULL;
  if (!PyArg_ParseTuple(args, "O!OO|O&", &DeviceType, &device, &operands, &attributes, read_numbers,
                        &values)) {
    return NULL;
  }
  host_plugin *plugin = device->host->plugin;
  bool is_graph = self->host.kernel == &plugin->graph_kernel;
  if (!self->host.kernel || is_graph != (values && plugin->symbolic.specialize)) {
    return raise_error("InvalidArgumentError", "it is neither a kernel nor a symbolic graph");
  }
  Executable *other =
      (Executable *)PyObject_CallFunction((PyObject *)&ExecutableType, "HIOO", self->host.label,
                                          self->host.call.input_count, operands, attributes);
  if (!other) return NULL;
  other->host.kernel = self->host.kernel;
  other->host.checks_indices = self->host.checks_indices;
  CALL_HOST(plugin, is_graph
                        ? host_specialize(device->host, &other->host, &self->host, values, &error)
                        : host_prepare(device->host, &other->host, &error))
  if (status == DSDK_OK) return (PyObject *)other;
  Py_DECREF(other);
  return status == DSDK_UNSUPPORTED ? Py_NewRef(Py_False) : raise_status(status, &error, device);
}

static PyObject *executable_claim(Executable *self, PyObject *args) {
  Device *device;
  dsdk_node node = {.size = sizeof node, .call = &self->host.call};
  if (!PyArg_ParseTuple(args, "O!sI", &DeviceType, &device, &node.op, &node.op_version)) {
    return NULL;
  }
  if (!device->host->plugin->graph.claim) return PyUnicode_FromString("it has no compiler");
  uint64_t group = 0;
  CALL_HOST(device->host->plugin, host_claim(device->host, &node, &group, &error))
  return status == DSDK_OK ? PyLong_FromUnsignedLongLong(group) : refusal(status, &error, device);
}

static PyObject *executable_lend_workspace(Executable *self, PyObject *lent) {
  host_slot slot = {0};
  if (lent != Py_None) {
    const Array *array = (Array *)lent;
    if (!PyObject_TypeCheck(lent, &ArrayType) || !array->block ||
        (uint64_t)array->layout->high < self->host.workspace_bytes) {
      return raise_error("InvalidArgumentError", "a workspace is an array that is large enough");
    }
    slot = (host_slot){.block = array->block, .offset = (uint64_t)array->offset};
  }
  self->host.lent_workspace = slot;
  Py_XSETREF(self->lent, Py_NewRef(lent));
  Py_RETURN_NONE;
}

static void executable_dealloc(Executable *self) {
  if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
  host_drop(self->host.resource);
  PyMem_Free(self->storage);
  Py_XDECREF(self->lent);
  Py_DECREF(self->owned);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject ExecutableType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "device_sdk._native.Executable",
    .tp_basicsize = sizeof(Executable),
    .tp_new = executable_new,
    .tp_dealloc = (destructor)executable_dealloc,
    .tp_weaklistoffset = offsetof(Executable, weak_references),
    .tp_members =
        (PyMemberDef[]){
            {"checks_indices", T_BOOL, offsetof(Executable, host.checks_indices), 0, NULL},
            {"workspace_bytes", T_ULONGLONG, offsetof(Executable, host.workspace_bytes), READONLY,
             NULL},
            {0},
        },
    .tp_methods =
        (PyMethodDef[]){
            {"prepare", METHOD(executable_prepare), METH_VARARGS, NULL},
            {"resized", METHOD(executable_resized), METH_VARARGS, NULL},
            {"claim", METHOD(executable_claim), METH_VARARGS, NULL},
            {"lend_workspace", METHOD(executable_lend_workspace), METH_O, NULL},
            {0},
        },
};
