/* Program: what the planner makes of one call, in the form that the host replays. */
#include "binding.h"

enum { INLINE = 16 }; /* slots and cells that fit on the stack */

typedef struct {
  Py_ssize_t argument; /* the Python scalar that fills the cell, or -1 for `constant` */
  dsdk_dtype dtype;
  host_cell constant;
} Scalar;

struct Program {
  PyObject_HEAD
  host_program host;
  PyObject *steps;   /* (executable or callable, places); a place is None or a tuple */
  PyObject *results; /* places */
  PyObject *written; /* the positions of the arguments that `replay` counts a write to */
  host_place *places, *result_places;
  Scalar *scalars;
  Py_ssize_t scalar_count;
};

/* What a callback step needs to know about the run that it is part of. */
typedef struct {
  host_error error;
  Device *device;
} Run;

static Layout *layout_of(PyObject *place) { return (Layout *)PyTuple_GET_ITEM(place, 3); }

static PyObject *place_to_python(PyObject *described, const host_place *place, Device *device,
                                 const host_slot *slots, const host_cell *cells,
                                 PyTypeObject *type) {
  if (described == Py_None) return Py_NewRef(Py_None);
  Layout *layout = layout_of(described);
  if (place->cell >= 0) {
    return PyBytes_FromStringAndSize((const char *)cells[place->cell].bytes, layout->code.bits / 8);
  }
  const host_slot *slot = &slots[place->slot];
  long long offset = (long long)slot->offset + place->offset;
  return array_new(type, device, layout, host_retain(slot->block), offset);
}

static PyObject *places_to_python(PyObject *described, const host_place *places, Device *device,
                                  const host_slot *slots, const host_cell *cells,
                                  PyTypeObject *type) {
  PyObject *values = PyTuple_New(PyTuple_GET_SIZE(described));
  for (Py_ssize_t i = 0; values && i < PyTuple_GET_SIZE(described); i++) {
    PyObject *value =
        place_to_python(PyTuple_GET_ITEM(described, i), &places[i], device, slots, cells, type);
    if (value) {
      PyTuple_SET_ITEM(values, i, value);
    } else {
      Py_CLEAR(values);
    }
  }
  return values;
}

static dsdk_status call_python(const host_program *host, uint32_t index, const host_slot *slots,
                               const host_cell *cells, uint32_t *skipped, host_error *error) {
  const Program *self = (const Program *)((const char *)host - offsetof(Program, host));
  PyEval_RestoreThread(error->caller);
  PyObject *step = PyTuple_GET_ITEM(self->steps, index);
  PyObject *values = places_to_python(PyTuple_GET_ITEM(step, 1), host->steps[index].places,
                                      ((Run *)error)->device, slots, cells, &ArrayType);
  PyObject *result = values ? PyObject_Call(PyTuple_GET_ITEM(step, 0), values, NULL) : NULL;
  dsdk_status status = result ? DSDK_OK : HOST_INTERRUPTED;
  if (result && PyLong_CheckExact(result)) *skipped = (uint32_t)PyLong_AsUnsignedLongMask(result);
  Py_XDECREF(values);
  Py_XDECREF(result);
  PyEval_SaveThread();
  return status;
}

static bool bind(const Program *self, PyObject *const *arguments, host_slot *slots,
                 host_cell *cells) {
  for (uint32_t i = 0; i < self->host.argument_count; i++) {
    if (!PyObject_TypeCheck(arguments[i], &ArrayType)) continue;
    const Array *array = (const Array *)arguments[i];
    if (is_fake(array)) return raise_fake();
    slots[i] = (host_slot){.block = array->block, .offset = (uint64_t)array->offset};
  }
  for (Py_ssize_t i = 0; i < self->scalar_count; i++) {
    const Scalar *scalar = &self->scalars[i];
    cells[i] = scalar->constant;
    if (scalar->argument < 0) continue;
    if (!scalar_store(arguments[scalar->argument], scalar->dtype, &cells[i])) return false;
  }
  return true;
}

static PyObject *execute(Program *self, Device *device, host_slot *slots, const host_cell *cells,
                         PyTypeObject *type) {
  Run run;
  run.device = device;
  host_error_init(&run.error);
  host_plugin *plugin = device->host->plugin;
  dsdk_status status = host_enter(plugin, &run.error);
  if (status == DSDK_OK) {
    run.error.interrupted = check_signals;
    run.error.caller = PyEval_SaveThread();
    status = host_run(&self->host, host_current_stream(device->host), slots, cells, &run.error);
    host_leave(plugin);
    PyEval_RestoreThread(run.error.caller);
  }
  if (status != DSDK_OK) return raise_status(status, &run.error, device);
  switch (PyTuple_GET_SIZE(self->results)) {
    case 0: Py_RETURN_NONE;
    case 1:
      return place_to_python(PyTuple_GET_ITEM(self->results, 0), self->result_places, device, slots,
                             cells, type);
    default:
      return places_to_python(self->results, self->result_places, device, slots, cells, type);
  }
}

PyObject *program_run(Program *self, Device *device, PyObject *const *arguments,
                      PyTypeObject *result_type) {
  host_slot few_slots[INLINE];
  host_cell few_cells[INLINE];
  size_t slot_count = self->host.slot_count, cell_count = (size_t)self->scalar_count;
  host_slot *slots = slot_count <= INLINE ? few_slots : PyMem_New(host_slot, slot_count);
  host_cell *cells = cell_count <= INLINE ? few_cells : PyMem_New(host_cell, cell_count);
  PyObject *result = NULL;
  if (slots && cells) {
    memset(slots, 0, slot_count * sizeof *slots);
    if (bind(self, arguments, slots, cells)) {
      result = execute(self, device, slots, cells, result_type);
    }
    for (size_t i = self->host.argument_count; i < slot_count; i++) host_drop(slots[i].block);
  } else {
    PyErr_NoMemory();
  }
  if (slots != few_slots) PyMem_Free(slots);
  if (cells != few_cells) PyMem_Free(cells);
  return result;
}

const host_program *program_host(const Program *self) { return &self->host; }

bool program_is_native(const Program *self) {
  bool is_native = self->host.slot_count <= NATIVE_SLOTS && self->scalar_count <= NATIVE_SLOTS;
  for (uint32_t i = 0; i < self->host.step_count; i++)
    is_native &= !!self->host.steps[i].executable;
  for (Py_ssize_t i = 0; i < self->scalar_count; i++) is_native &= self->scalars[i].argument < 0;
  return is_native;
}

dsdk_status program_run_native(const Program *self, host_device *device, host_slot *slots,
                               void **results, host_error *error) {
  host_cell cells[NATIVE_SLOTS];
  for (Py_ssize_t i = 0; i < self->scalar_count; i++) cells[i] = self->scalars[i].constant;
  dsdk_status status = host_run(&self->host, host_current_stream(device), slots, cells, error);
  Py_ssize_t given = 0;
  for (; status == DSDK_OK && given < PyTuple_GET_SIZE(self->results); given++) {
    status =
        host_give_address(slots[self->result_places[given].slot].block, &results[given], error);
  }
  while (status != DSDK_OK && given--) host_take_address(results[given]);
  for (size_t i = self->host.argument_count; i < self->host.slot_count; i++) {
    host_drop(slots[i].block);
  }
  return status;
}

/* ---- Construction -------------------------------------------------------------------------- */

/* Reads places, and notes `step` as the last use of their slots. */
static bool read_places(Program *self, PyObject *described, host_place *places, uint32_t step) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(described); i++) {
    PyObject *item = PyTuple_GET_ITEM(described, i);
    host_place *place = &places[i];
    *place = (host_place){.slot = -1, .cell = -1};
    if (item == Py_None) continue;
    /* By hand, since a program with symbolic extents is built again for each shape. */
    if (PyTuple_Check(item) && PyTuple_GET_SIZE(item) == 4 &&
        Py_IS_TYPE(layout_of(item), &LayoutType)) {
      place->slot = (int32_t)PyLong_AsLong(PyTuple_GET_ITEM(item, 0));
      place->cell = (int32_t)PyLong_AsLong(PyTuple_GET_ITEM(item, 1));
      place->offset = PyLong_AsLongLong(PyTuple_GET_ITEM(item, 2));
    }
    if (PyErr_Occurred()) return false;
    if (place->slot >= (int32_t)self->host.slot_count || place->cell >= self->scalar_count ||
        (place->slot < 0) == (place->cell < 0)) {
      return raise_error("InvalidArgumentError", "%R is no place in this program", item);
    }
    const Layout *view = layout_of(item);
    place->low = view->low;
    place->high = view->high;
    place->dense = view->size * (view->code.bits / 8) == view->high - view->low;
    if (place->slot >= 0) ((uint32_t *)self->host.last_step)[place->slot] = step;
  }
  return true;
}

static bool read_steps(Program *self) {
  Py_ssize_t total = PyTuple_GET_SIZE(self->results);
  PyObject *action, *described;
  for (uint32_t i = 0; i < self->host.step_count; i++) {
    PyObject *step = PyTuple_GET_ITEM(self->steps, i);
    if (!PyArg_ParseTuple(step, "OO!", &action, &PyTuple_Type, &described)) return false;
    total += PyTuple_GET_SIZE(described);
  }
  host_step *steps = PyMem_New(host_step, self->host.step_count);
  host_place *places = self->places = PyMem_New(host_place, (size_t)total);
  self->host.steps = steps;
  if (!steps || !places) return PyErr_NoMemory();
  for (uint32_t i = 0; i < self->host.step_count; i++) {
    action = PyTuple_GET_ITEM(PyTuple_GET_ITEM(self->steps, i), 0);
    described = PyTuple_GET_ITEM(PyTuple_GET_ITEM(self->steps, i), 1);
    steps[i] = (host_step){
        .executable = Py_IS_TYPE(action, &ExecutableType) ? &((Executable *)action)->host : NULL,
        .place_count = (uint32_t)PyTuple_GET_SIZE(described),
        .places = places};
    if (!read_places(self, described, places, i)) return false;
    places += steps[i].place_count;
  }
  self->result_places = places;
  return read_places(self, self->results, places, UINT32_MAX);
}

static bool read_storage(Program *self, PyObject *temporaries, PyObject *scalars) {
  uint64_t *bytes = PyMem_Calloc(self->host.slot_count, sizeof *bytes);
  self->host.slot_bytes = bytes;
  self->host.last_step = PyMem_Calloc(self->host.slot_count, sizeof(uint32_t));
  self->scalars = PyMem_Calloc((size_t)self->scalar_count, sizeof(Scalar));
  if (!bytes || !self->host.last_step || !self->scalars) return PyErr_NoMemory();
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(temporaries); i++) {
    if (!PyArg_Parse(PyTuple_GET_ITEM(temporaries, i), "K",
                     &bytes[self->host.argument_count + i])) {
      return false;
    }
  }
  for (Py_ssize_t i = 0; i < self->scalar_count; i++) {
    Scalar *scalar = &self->scalars[i];
    PyObject *dtype, *value;
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(scalars, i), "nOO", &scalar->argument, &dtype, &value) ||
        !dtype_from_object(dtype, &scalar->dtype) ||
        (scalar->argument < 0 && !scalar_store(value, scalar->dtype, &scalar->constant))) {
      return false;
    }
  }
  return true;
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  unsigned argument_count;
  PyObject *temporaries, *scalars, *steps, *results, *written = NULL;
  if (!PyArg_ParseTuple(args, "IO!O!O!O!|O!", &argument_count, &PyTuple_Type, &temporaries,
                        &PyTuple_Type, &scalars, &PyTuple_Type, &steps, &PyTuple_Type, &results,
                        &PyTuple_Type, &written)) {
    return NULL;
  }
  Program *self = (Program *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->steps = Py_NewRef(steps);
  self->results = Py_NewRef(results);
  self->written = Py_XNewRef(written);
  self->scalar_count = PyTuple_GET_SIZE(scalars);
  self->host = (host_program){
      .step_count = (uint32_t)PyTuple_GET_SIZE(steps),
      .slot_count = argument_count + (uint32_t)PyTuple_GET_SIZE(temporaries),
      .argument_count = argument_count,
      .callback = call_python,
  };
  if (!read_storage(self, temporaries, scalars) || !read_steps(self)) Py_CLEAR(self);
  return (PyObject *)self;
}

static void program_dealloc(Program *self) {
  PyMem_Free((void *)self->host.steps);
  PyMem_Free((void *)self->host.slot_bytes);
  PyMem_Free((void *)self->host.last_step);
  PyMem_Free(self->places);
  PyMem_Free(self->scalars);
  Py_DECREF(self->steps);
  Py_DECREF(self->results);
  Py_XDECREF(self->written);
  Py_TYPE(self)->tp_free(self);
}

static PyObject *program_call(Program *self, PyObject *const *args, Py_ssize_t count) {
  if (count != (Py_ssize_t)self->host.argument_count + 1 ||
      !PyObject_TypeCheck(args[0], &DeviceType)) {
    return raise_error("DTypeError", "a program takes a device and %u arguments",
                       self->host.argument_count);
  }
  return program_run(self, (Device *)args[0], args + 1, &ArrayType);
}

/* With any other layout, a step would reach outside its operand. */
static bool check_layouts(Device *device, PyObject *arguments, PyObject *layouts) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(layouts) && i < PyTuple_GET_SIZE(arguments); i++) {
    PyObject *layout = PyTuple_GET_ITEM(layouts, i);
    if (!Py_IS_TYPE(layout, &LayoutType)) continue;
    Array *array = (Array *)PyTuple_GET_ITEM(arguments, i);
    if (!PyObject_TypeCheck(array, &ArrayType) || array->device != device ||
        !layout_equal(array->layout, (Layout *)layout)) {
      return raise_error("InvalidArgumentError", "the program's argument %zd must have %R on %S", i,
                         layout, device);
    }
  }
  return true;
}

static PyObject *program_replay(Program *self, PyObject *args) {
  Device *device;
  PyTypeObject *type;
  PyObject *arguments, *layouts = NULL;
  if (!PyArg_ParseTuple(args, "O!O!O!|O!", &DeviceType, &device, &PyType_Type, &type, &PyTuple_Type,
                        &arguments, &PyTuple_Type, &layouts)) {
    return NULL;
  }
  if (PyTuple_GET_SIZE(arguments) != (Py_ssize_t)self->host.argument_count ||
      !PyType_IsSubtype(type, &ArrayType)) {
    return raise_error("DTypeError", "a program takes a type of array and %u arguments",
                       self->host.argument_count);
  }
  if (layouts && !check_layouts(device, arguments, layouts)) return NULL;
  for (Py_ssize_t i = 0; self->written && i < PyTuple_GET_SIZE(self->written); i++) {
    PyObject *array =
        PyTuple_GetItem(arguments, PyLong_AsSsize_t(PyTuple_GET_ITEM(self->written, i)));
    if (!array) return NULL;
    if (PyObject_TypeCheck(array, &ArrayType) && !array_count_write((Array *)array)) return NULL;
  }
  return program_run(self, device, &PyTuple_GET_ITEM(arguments, 0), type);
}

PyTypeObject ProgramType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "device_sdk._native.Program",
    .tp_basicsize = sizeof(Program),
    .tp_new = program_new,
    .tp_dealloc = (destructor)program_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"run", METHOD(program_call), METH_FASTCALL, NULL},
            {"replay", METHOD(program_replay), METH_VARARGS, NULL},
            {0},
        },
};
