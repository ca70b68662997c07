/* Op: the eager entry to an op. It turns a call into a key, and runs the program cached under it.
 *
 * The key holds all that planning may depend on: the op, the device, each operand's layout,
 * alignment and constness, the kind of each scalar, how outputs overlap operands, and the exact
 * bits of the keywords. Python is called only on a miss, or for an argument of an unusual type.
 *
 * A framework can put an interceptor in front of that, for autograd or autocast, and a tracer
 * behind the interceptor, in place of the program. A fake tensor with a method `_stand_in`, such as
 * a sharded tensor, takes the place of both tracer and program in the calls that it is part of. */
#include "binding.h"

/* How Python's operators call an op. They answer NotImplemented for foreign operands. */
enum { FUNCTION, OPERATOR, REFLECTED, IN_PLACE };

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject *name, *plans, *plan, *normalize;
  PyTypeObject *result_type;
  long long number;
  int mode;
} Op;

enum { KEY_WORDS = 640, KEYWORD_WORDS = 40, RECENT_BITS = 10 };

typedef struct {
  PyObject *arguments[HOST_MAX_OPERANDS]; /* operands, then outputs */
  Py_ssize_t operand_count, count;
  PyObject *out, *fake;
  Device *device;
  bool tracked;
  size_t length;
  int64_t key[KEY_WORDS];
} Call;

typedef enum { FAILED = -1, UNDERSTOOD, UNUSUAL } Reading;

/* Tags are negative, and the first word of a layout is not. */
enum { TAG_NONE = -16, TAG_BOOL, TAG_INT, TAG_FLOAT, TAG_COMPLEX, TAG_TEXT, TAG_INTS, TAG_DTYPE };

static void put(Call *call, int64_t word) { call->key[call->length++] = word; }

static Reading read_array(Op *self, Call *call, Array *array) {
  if (call->device && call->device != array->device) {
    raise_error("InvalidArgumentError",
                "%U: one operand is on %S and another on %S; move one with to_device", self->name,
                call->device, array->device);
    return FAILED;
  }
  call->device = array->device;
  call->tracked |= array_tracker(array) != NULL;
  if (is_fake(array) && (!call->fake || (Py_TYPE(array) != Py_TYPE(call->fake) &&
                                         !PyObject_HasAttrString(call->fake, "_stand_in")))) {
    call->fake = (PyObject *)array;
  }
  const Layout *layout = array->layout;
  for (Py_ssize_t i = 0; i < Py_SIZE(layout); i++) put(call, layout->words[i]);
  put(call, (int64_t)array_alignment(array) << 1 | (array->block && array->block->constant));
  return UNDERSTOOD;
}

static bool has_room(const Call *call) {
  if (call->count < HOST_MAX_OPERANDS && call->length + 2 * KEYWORD_WORDS < KEY_WORDS) return true;
  return raise_error("UnsupportedError", "the call has too many operands or keywords");
}

static Reading read_operand(Op *self, Call *call, PyObject *operand) {
  if (!has_room(call)) return FAILED;
  call->arguments[call->count++] = operand;
  if (PyObject_TypeCheck(operand, &ArrayType)) return read_array(self, call, (Array *)operand);
  int64_t tag = PyFloat_CheckExact(operand)     ? TAG_FLOAT
                : PyLong_CheckExact(operand)    ? TAG_INT
                : operand == Py_None            ? TAG_NONE
                : PyBool_Check(operand)         ? TAG_BOOL
                : PyComplex_CheckExact(operand) ? TAG_COMPLEX
                                                : 0;
  if (!tag && tracer && is_symint(operand)) tag = TAG_INT;
  if (!tag && tracer && (PyObject *)Py_TYPE(operand) == symfloat_type) tag = TAG_FLOAT;
  if (!tag && tracer && PyObject_HasAttrString(operand, "_traced_value")) tag = TAG_FLOAT;
  put(call, tag);
  return tag ? UNDERSTOOD : UNUSUAL;
}

static Reading read_output(Op *self, Call *call, PyObject *out) {
  if (!PyObject_TypeCheck(out, &ArrayType)) return UNUSUAL;
  uint64_t relations = 0;
  for (Py_ssize_t i = 0; i < call->count; i++) {
    PyObject *other = call->arguments[i];
    bool is_array = PyObject_TypeCheck(other, &ArrayType);
    relations = relations << 2 | (is_array ? array_relation((Array *)out, (Array *)other) : 0);
  }
  Reading reading = read_operand(self, call, out);
  put(call, (int64_t)relations);
  return reading;
}

static Reading read_integer(Call *call, PyObject *value) {
  int overflow;
  if (tracer && is_symint(value)) return UNDERSTOOD; /* a trace has no use for the key */
  if (!PyLong_CheckExact(value)) return UNUSUAL;
  put(call, PyLong_AsLongLongAndOverflow(value, &overflow));
  return overflow ? UNUSUAL : UNDERSTOOD;
}

static Reading read_text(Call *call, PyObject *value) {
  Py_ssize_t size;
  const char *text = PyUnicode_AsUTF8AndSize(value, &size);
  if (!text) return FAILED;
  if (size > 8 * (KEYWORD_WORDS - 4)) return UNUSUAL;
  put(call, size);
  call->key[call->length + (size_t)size / 8] = 0;
  memcpy(&call->key[call->length], text, (size_t)size);
  call->length += (size_t)size / 8 + 1;
  return UNDERSTOOD;
}

static Reading read_keyword(Call *call, PyObject *value) {
  if (value == Py_None) {
    put(call, TAG_NONE);
  } else if (PyBool_Check(value)) {
    put(call, TAG_BOOL);
    put(call, value == Py_True);
  } else if (PyFloat_CheckExact(value)) {
    put(call, TAG_FLOAT);
    memcpy(&call->key[call->length++], &((PyFloatObject *)value)->ob_fval, 8);
  } else if (PyUnicode_CheckExact(value)) {
    put(call, TAG_TEXT);
    return read_text(call, value);
  } else if (PyTuple_CheckExact(value) && PyTuple_GET_SIZE(value) <= KEYWORD_WORDS - 4) {
    put(call, TAG_INTS);
    put(call, PyTuple_GET_SIZE(value));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); i++) {
      if (read_integer(call, PyTuple_GET_ITEM(value, i))) return UNUSUAL;
    }
  } else if (PyLong_CheckExact(value) || is_symint(value)) {
    put(call, TAG_INT);
    return read_integer(call, value);
  } else {
    PyObject *code = PyDict_GetItem(dtype_codes, value);
    put(call, TAG_DTYPE);
    return code ? read_integer(call, code) : UNUSUAL;
  }
  return UNDERSTOOD;
}

static bool is_named(PyObject *name, const char *text) {
  return PyUnicode_CompareWithASCIIString(name, text) == 0;
}

static Reading read_call(Op *self, Call *call, PyObject *const *args, Py_ssize_t count,
                         PyObject *names) {
  Reading reading = UNDERSTOOD;
  call->operand_count = count;
  call->count = 0;
  call->out = self->mode == IN_PLACE && count ? args[0] : NULL;
  call->fake = NULL;
  call->device = NULL;
  call->tracked = false;
  call->length = 3;
  for (Py_ssize_t i = 0; i < count && !reading; i++) {
    reading = read_operand(self, call, args[self->mode == REFLECTED ? count - 1 - i : i]);
  }
  for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names) && !reading; i++) {
    PyObject *name = PyTuple_GET_ITEM(names, i), *value = args[count + i];
    if (is_named(name, "out")) {
      if (value != Py_None) call->out = value;
    } else if (is_named(name, "device")) {
      bool agrees = !call->device || (PyObject *)call->device == value;
      if (!PyObject_TypeCheck(value, &DeviceType) || !agrees) return UNUSUAL;
      call->device = (Device *)value;
    } else if (!has_room(call)) {
      return FAILED;
    } else if (!(reading = read_text(call, name))) {
      reading = read_keyword(call, value);
    }
  }
  if (call->out && !reading) {
    bool several = PyTuple_CheckExact(call->out);
    for (Py_ssize_t i = 0; i < (several ? PyTuple_GET_SIZE(call->out) : 1) && !reading; i++) {
      reading = read_output(self, call, several ? PyTuple_GET_ITEM(call->out, i) : call->out);
    }
  }
  if (reading) return reading;
  if (!call->device) return UNUSUAL;
  call->key[0] = self->number;
  call->key[1] = (int64_t)(intptr_t)call->device->host;
  call->key[2] = count << 8 | call->count;
  return UNDERSTOOD;
}

static PyObject *tuple_of(PyObject *const *items, Py_ssize_t count) {
  PyObject *tuple = PyTuple_New(count);
  for (Py_ssize_t i = 0; tuple && i < count; i++) PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
  return tuple;
}

static PyObject *dict_of(PyObject *names, PyObject *const *values) {
  PyObject *dict = PyDict_New();
  for (Py_ssize_t i = 0; dict && names && i < PyTuple_GET_SIZE(names); i++) {
    if (PyDict_SetItem(dict, PyTuple_GET_ITEM(names, i), values[i]) < 0) Py_CLEAR(dict);
  }
  return dict;
}

/* A bytes object remembers its hash, so finding a recent one is quicker than making another. */
static PyObject *key_of(const Call *call) {
  static PyObject *recent[1 << RECENT_BITS];
  uint64_t hash = 0;
  for (size_t i = 0; i < call->length; i++) hash = hash * 33 + (uint64_t)call->key[i];
  PyObject **key = &recent[hash * UINT64_C(0x9e3779b97f4a7c15) >> (64 - RECENT_BITS)];
  Py_ssize_t size = (Py_ssize_t)call->length * 8;
  if (!*key || PyBytes_GET_SIZE(*key) != size ||
      memcmp(PyBytes_AS_STRING(*key), call->key, (size_t)size)) {
    Py_XSETREF(*key, PyBytes_FromStringAndSize((const char *)call->key, size));
  }
  return Py_XNewRef(*key);
}

static PyObject *find_program(Op *self, Call *call, PyObject *names, PyObject *const *values) {
  PyObject *key = key_of(call);
  if (!key) return NULL;
  PyObject *program = Py_XNewRef(PyDict_GetItemWithError(self->plans, key));
  if (!program && !PyErr_Occurred()) {
    Py_ssize_t operands = call->operand_count;
    program = PyObject_CallFunction(
        self->plan, "OONNN", key, call->device, tuple_of(call->arguments, operands),
        tuple_of(call->arguments + operands, call->count - operands), dict_of(names, values));
  }
  Py_DECREF(key);
  return program;
}

_Thread_local int interception = INTERCEPT_TRACKED;

PyObject *swap_interception(PyObject *module, PyObject *args) {
  int mask, flags, previous = interception;
  if (!PyArg_ParseTuple(args, "ii", &mask, &flags)) return NULL;
  interception = (previous & ~mask) | (flags & mask);
  return PyLong_FromLong(previous);
}

/* The interceptor sees every call in the form of a function's, however it was written. */
static PyObject *intercept(Op *self, PyObject *function, Call *call, PyObject *names,
                           PyObject *const *values) {
  PyObject *keywords = dict_of(names, values);
  if (keywords && call->out && PyDict_SetItemString(keywords, "out", call->out) < 0) {
    Py_CLEAR(keywords);
  }
  if (!keywords) return NULL;
  int flags = interception;
  interception = 0;
  PyObject *result =
      PyObject_CallFunction(function, "ONOi", self->name,
                            tuple_of(call->arguments, call->operand_count), keywords, flags);
  interception = flags;
  Py_DECREF(keywords);
  return result;
}

static PyObject *delegate(Op *self, Call *call, PyObject *names, PyObject *const *values) {
  Py_ssize_t operands = call->operand_count;
  return PyObject_CallMethod(call->fake ? call->fake : tracer, call->fake ? "_stand_in" : "call",
                             "OONNNO", self->name, call->device,
                             tuple_of(call->arguments, operands),
                             tuple_of(call->arguments + operands, call->count - operands),
                             dict_of(names, values), self->result_type);
}

static PyObject *op_call(Op *self, PyObject *const *args, size_t flags, PyObject *names) {
  Py_ssize_t count = PyVectorcall_NARGS(flags);
  Call call;
  Reading reading = read_call(self, &call, args, count, names);
  if (reading == FAILED) return NULL;
  if (reading == UNUSUAL) {
    return PyObject_CallFunction(self->normalize, "ONN", self, tuple_of(args, count),
                                 dict_of(names, args + count));
  }
  if (interception & (INTERCEPT_ALL | (call.tracked ? INTERCEPT_TRACKED : 0))) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("_intercept"))) return NULL;
    PyObject *function = PyObject_GetAttr((PyObject *)self->result_type, name);
    if (function) {
      Py_SETREF(function, intercept(self, function, &call, names, args + count));
      return function;
    }
    PyErr_Clear(); /* its class has no interceptor */
  }
  PyObject *program = NULL;
  if (call.fake && !PyObject_HasAttrString(call.fake, "_stand_in")) call.fake = NULL;
  if (!tracer && !call.fake && !(program = find_program(self, &call, names, args + count)))
    return NULL;
  for (Py_ssize_t i = call.operand_count; i < call.count; i++) {
    if (array_count_write((Array *)call.arguments[i])) continue;
    Py_XDECREF(program);
    return NULL;
  }
  PyObject *result =
      program ? program_run((Program *)program, call.device, call.arguments, self->result_type)
              : delegate(self, &call, names, args + count);
  Py_XDECREF(program);
  if (result == Py_None && call.out) Py_SETREF(result, Py_NewRef(call.out));
  return result;
}

static PyObject *op_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  Op fields;
  if (!PyArg_ParseTuple(args, "ULO!iO!OO", &fields.name, &fields.number, &PyType_Type,
                        &fields.result_type, &fields.mode, &PyDict_Type, &fields.plans,
                        &fields.plan, &fields.normalize)) {
    return NULL;
  }
  if (!PyType_IsSubtype(fields.result_type, &ArrayType)) {
    return raise_error("DTypeError", "%R is not an Array", fields.result_type);
  }
  Op *self = (Op *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->vectorcall = (vectorcallfunc)op_call;
  self->name = Py_NewRef(fields.name);
  self->number = fields.number;
  self->result_type = (PyTypeObject *)Py_NewRef(fields.result_type);
  self->mode = fields.mode;
  self->plans = Py_NewRef(fields.plans);
  self->plan = Py_NewRef(fields.plan);
  self->normalize = Py_NewRef(fields.normalize);
  return (PyObject *)self;
}

static void op_dealloc(Op *self) {
  Py_DECREF(self->name);
  Py_DECREF(self->result_type);
  Py_DECREF(self->plans);
  Py_DECREF(self->plan);
  Py_DECREF(self->normalize);
  Py_TYPE(self)->tp_free(self);
}

static PyObject *op_bind(PyObject *self, PyObject *instance, PyObject *owner) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyObject *op_repr(Op *self) { return PyUnicode_FromFormat("<op %U>", self->name); }

PyTypeObject OpType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "device_sdk._native.Op",
    .tp_basicsize = sizeof(Op),
    .tp_flags = Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = op_new,
    .tp_dealloc = (destructor)op_dealloc,
    .tp_repr = (reprfunc)op_repr,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Op, vectorcall),
    .tp_descr_get = op_bind,
    .tp_members =
        (PyMemberDef[]){
            {"__name__", T_OBJECT_EX, offsetof(Op, name), READONLY, NULL},
            {"_mode", T_INT, offsetof(Op, mode), READONLY, NULL},
            {0},
        },
};
