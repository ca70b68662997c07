/* Recorded programs, which another framework's threads launch without Python. */
#include "binding.h"

/* What the plan took for granted about one argument. */
typedef struct {
  int64_t low, high;  /* its bytes, from its first element */
  uint64_t alignment; /* as array_alignment gives it */
  uint32_t first;     /* the first argument in the same block */
  int64_t gap;        /* in bytes, from that one */
  bool is_constant, is_written;
} Expected;

struct bridge_program {
  PyObject *program;
  Device *device;
  unsigned generation;
  uint32_t count;
  Expected arguments[];
};

static atomic_uint generation;

PyObject *expire_recorded(PyObject *module, PyObject *unused) {
  generation++;
  Py_RETURN_NONE;
}

PyObject *export_recorded(PyObject *module, PyObject *args) {
  PyObject *program, *arrays, *written;
  if (!PyArg_ParseTuple(args, "O!O!O", &ProgramType, &program, &PyTuple_Type, &arrays, &written)) {
    return NULL;
  }
  const host_program *host = program_host((Program *)program);
  uint32_t count = host->argument_count;
  bool fits = count && count == PyTuple_GET_SIZE(arrays);
  for (uint32_t i = 0; fits && i < count; i++) {
    fits = PyObject_TypeCheck(PyTuple_GET_ITEM(arrays, i), &ArrayType);
  }
  if (!fits) return raise_error("DTypeError", "the program takes %u arrays", count);
  if (!program_is_native((Program *)program)) return PyLong_FromLong(0);

  struct bridge_program *self = PyMem_Malloc(sizeof *self + count * sizeof(Expected));
  if (!self) return PyErr_NoMemory();
  Array *const *given = (Array *const *)&PyTuple_GET_ITEM(arrays, 0);
  *self = (struct bridge_program){Py_NewRef(program), (Device *)Py_NewRef(given[0]->device),
                                  generation, count};
  for (uint32_t i = 0; i < count; i++) {
    const Array *x = given[i];
    uint32_t first = 0;
    while (given[first]->block != x->block) first++;
    PyObject *position = PyLong_FromUnsignedLong(i);
    int is_written = position ? PySequence_Contains(written, position) : -1;
    Py_XDECREF(position);
    if (is_written < 0) {
      recorded_release(self);
      return NULL;
    }
    self->arguments[i] = (Expected){.low = x->layout->low,
                                    .high = x->layout->high,
                                    .alignment = array_alignment(x),
                                    .first = first,
                                    .gap = x->offset - given[first]->offset,
                                    .is_constant = x->block && x->block->constant,
                                    .is_written = is_written};
  }
  return PyLong_FromVoidPtr(self);
}

void recorded_release(struct bridge_program *self) {
  PyGILState_STATE state = PyGILState_Ensure();
  Py_DECREF(self->program);
  Py_DECREF(self->device);
  PyMem_Free(self);
  PyGILState_Release(state);
}

host_device *recorded_device(const struct bridge_program *self) { return self->device->host; }

/* The caller owns the allocations for the length of its call, so no reference is kept. */
static bool bind_addresses(const struct bridge_program *self, const void *const *addresses,
                           host_slot *slots) {
  for (uint32_t i = 0; i < self->count; i++) {
    const Expected *expected = &self->arguments[i];
    host_resource *block = slots[i].block = host_block_at(addresses[i], &slots[i].offset);
    host_drop(block);
    if (!block || block->device != self->device->host) return false;
    Array x = {.device = self->device, .offset = (long long)slots[i].offset};
    uint32_t first = 0;
    while (slots[first].block != block) first++;
    if (x.offset + expected->low < 0 || x.offset + expected->high > (int64_t)block->bytes ||
        array_alignment(&x) != expected->alignment || block->constant != expected->is_constant ||
        first != expected->first || x.offset - (int64_t)slots[first].offset != expected->gap) {
      return false;
    }
  }
  return true;
}

dsdk_status recorded_launch(const struct bridge_program *self, const void *const *arguments,
                            void **results, bool *served, host_error *error) {
  host_slot slots[NATIVE_SLOTS];
  memset(slots, 0, program_host((Program *)self->program)->slot_count * sizeof *slots);
  *served = self->generation == generation && !tracer && !(interception & INTERCEPT_ALL) &&
            bind_addresses(self, arguments, slots);
  if (!*served) return DSDK_OK;
  for (uint32_t i = 0; i < self->count; i++) {
    if (self->arguments[i].is_written) slots[i].block->writes++;
  }
  return program_run_native((Program *)self->program, self->device->host, slots, results, error);
}
