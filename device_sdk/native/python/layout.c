/* Layout: an immutable dtype, shape and strides. Layouts that address the same elements in the
 * same order are equal, because strides that make no difference are normalised.
 *
 * A symbolic layout shows Python its formulas, and the host its example. It equals another only if
 * it does so for all values of the symbols. */
#include "binding.h"

#define MAX_BYTES (INT64_C(1) << 62)

static bool read_integers(PyObject *tuple, int64_t *values) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); i++) {
    int overflow;
    values[i] = PyLong_AsLongLongAndOverflow(PyTuple_GET_ITEM(tuple, i), &overflow);
    if (overflow) values[i] = INT64_MAX;
    if (values[i] == -1 && PyErr_Occurred()) return false;
  }
  return true;
}

static PyObject *to_tuple(const int64_t *values, int count) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) {
    PyObject *value = PyLong_FromLongLong(values[i]);
    if (value) {
      PyTuple_SET_ITEM(tuple, i, value);
    } else {
      Py_CLEAR(tuple);
    }
  }
  return tuple;
}

/* Fills in the sizes, and normalises the strides. False if the layout is too large. */
static bool measure(Layout *self, bool strides_given) {
  int64_t *shape = self->words + 1, *strides = shape + self->rank;
  int64_t item = self->code.bits / 8, dense[DSDK_MAX_RANK], count = 1;
  bool empty = false, contiguous = true;
  for (int axis = self->rank - 1; axis >= 0; axis--) {
    dense[axis] = count;
    empty |= shape[axis] == 0;
    contiguous &= !strides_given || shape[axis] == 1 || strides[axis] == count;
    if (__builtin_mul_overflow(count, shape[axis] ? shape[axis] : 1, &count)) return false;
  }
  if (count > MAX_BYTES / item) return false;
  self->size = empty ? 0 : count;
  self->contiguous = empty || contiguous;
  self->low = 0;
  self->high = empty ? 0 : item;
  for (int axis = 0; axis < self->rank; axis++) {
    strides[axis] = self->contiguous ? dense[axis] : shape[axis] == 1 ? 0 : strides[axis];
    int64_t reach;
    if (empty) continue;
    if (__builtin_mul_overflow(strides[axis], (shape[axis] - 1) * item, &reach)) return false;
    if (reach >= MAX_BYTES || reach <= -MAX_BYTES) return false;
    *(reach < 0 ? &self->low : &self->high) += reach;
    if (self->high > MAX_BYTES || self->low < -MAX_BYTES) return false;
  }
  return true;
}

static bool fill(Layout *self, PyObject *shape, PyObject *strides) {
  if (!read_integers(shape, self->words + 1)) return false;
  if (strides && !read_integers(strides, self->words + 1 + self->rank)) return false;
  for (int axis = 0; axis < self->rank; axis++) {
    if (layout_shape(self)[axis] < 0) {
      return raise_error("InvalidArgumentError", "the shape %R has a negative extent", shape);
    }
  }
  if (!measure(self, strides != NULL)) {
    return raise_error("InvalidArgumentError", "the shape %R spans more than 2^62 bytes", shape);
  }
  return (self->shape = to_tuple(layout_shape(self), self->rank));
}

static bool has_symint(PyObject *tuple) {
  for (Py_ssize_t i = 0; tuple && i < PyTuple_GET_SIZE(tuple); i++) {
    if (is_symint(PyTuple_GET_ITEM(tuple, i))) return true;
  }
  return false;
}

static bool fill_symbolic(Layout *self, PyObject *shape, PyObject *strides) {
  PyObject *formulas,
      *measured = PyObject_CallFunction(measure_formulas, "iOO", self->code.bits / 8, shape,
                                        strides ? strides : Py_None);
  bool filled = measured && PyArg_ParseTuple(measured, "OOO", &shape, &strides, &formulas) &&
                fill(self, shape, strides == Py_None ? NULL : strides);
  if (filled && formulas != Py_None) {
    self->formulas = Py_NewRef(formulas);
    self->contiguous = PyTuple_GET_ITEM(formulas, FORMULA_DENSE) == Py_True;
    Py_SETREF(self->shape, Py_NewRef(PyTuple_GET_ITEM(formulas, FORMULA_SHAPE)));
  }
  Py_XDECREF(measured);
  return filled;
}

static PyObject *layout_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  PyObject *dtype, *shape, *strides = NULL;
  dsdk_dtype code;
  if (!PyArg_ParseTuple(args, "OO!|O!", &dtype, &PyTuple_Type, &shape, &PyTuple_Type, &strides) ||
      !dtype_from_object(dtype, &code)) {
    return NULL;
  }
  Py_ssize_t rank = PyTuple_GET_SIZE(shape);
  if (rank > DSDK_MAX_RANK) {
    return raise_error("UnsupportedError", "rank %zd is above the limit of %d", rank,
                       DSDK_MAX_RANK);
  }
  if (strides && PyTuple_GET_SIZE(strides) != rank) {
    return raise_error("InvalidArgumentError", "strides %R do not fit shape %R", strides, shape);
  }
  Layout *self = (Layout *)type->tp_alloc(type, 1 + 2 * rank);
  if (!self) return NULL;
  self->dtype = Py_NewRef(dtype);
  self->code = code;
  self->rank = (int)rank;
  self->words[0] = rank << 16 | code.code << 8 | code.bits;
  bool is_symbolic = has_symint(shape) || has_symint(strides);
  if (!(is_symbolic ? fill_symbolic : fill)(self, shape, strides)) Py_CLEAR(self);
  return (PyObject *)self;
}

static void layout_dealloc(Layout *self) {
  Py_XDECREF(self->dtype);
  Py_XDECREF(self->shape);
  Py_XDECREF(self->formulas);
  Py_TYPE(self)->tp_free(self);
}

static Py_hash_t layout_hash(Layout *self) {
  uint64_t hash = 0;
  for (Py_ssize_t i = 0; i < Py_SIZE(self); i++) {
    hash = (hash ^ (uint64_t)self->words[i]) * UINT64_C(0x9E3779B97F4A7C15);
    hash ^= hash >> 32;
  }
  return (Py_hash_t)(hash >> 1);
}

static PyObject *get_strides(Layout *self, void *closure) {
  if (self->formulas) return Py_NewRef(PyTuple_GET_ITEM(self->formulas, FORMULA_STRIDES));
  return to_tuple(layout_strides(self), self->rank);
}

static PyObject *formula_or(const Layout *self, int position, long long number) {
  return self->formulas ? Py_NewRef(PyTuple_GET_ITEM(self->formulas, position))
                        : PyLong_FromLongLong(number);
}

PyObject *layout_size(Layout *self, void *unused) {
  return formula_or(self, FORMULA_SIZE, self->size);
}
static PyObject *get_low(Layout *self, void *closure) {
  return formula_or(self, FORMULA_LOW, self->low);
}
static PyObject *get_high(Layout *self, void *closure) {
  return formula_or(self, FORMULA_HIGH, self->high);
}
static PyObject *get_symbolic(Layout *self, void *closure) {
  return PyBool_FromLong(self->formulas != NULL);
}

static PyObject *get_example(Layout *self, void *closure) {
  if (!self->formulas) return Py_NewRef(self);
  return PyObject_CallFunction((PyObject *)&LayoutType, "ONN", self->dtype,
                               to_tuple(layout_shape(self), self->rank),
                               to_tuple(layout_strides(self), self->rank));
}

static PyObject *layout_compare(Layout *a, Layout *b, int op) {
  if (!Py_IS_TYPE(b, &LayoutType) || (op != Py_EQ && op != Py_NE)) Py_RETURN_NOTIMPLEMENTED;
  bool equal = layout_equal(a, b);
  if (equal && a->formulas != b->formulas) {
    PyObject *same = PyObject_CallFunction(same_formulas, "(ON)(ON)", a->shape,
                                           get_strides(a, NULL), b->shape, get_strides(b, NULL));
    if (!same) return NULL;
    equal = same == Py_True;
    Py_DECREF(same);
  }
  return PyBool_FromLong(equal == (op == Py_EQ));
}

static PyObject *layout_repr(Layout *self) {
  PyObject *strides = get_strides(self, NULL);
  if (!strides) return NULL;
  PyObject *text = PyUnicode_FromFormat("Layout(%S, %R, %R)", self->dtype, self->shape, strides);
  Py_DECREF(strides);
  return text;
}

PyTypeObject LayoutType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "device_sdk._native.Layout",
    .tp_basicsize = sizeof(Layout),
    .tp_itemsize = sizeof(int64_t),
    .tp_new = layout_new,
    .tp_dealloc = (destructor)layout_dealloc,
    .tp_hash = (hashfunc)layout_hash,
    .tp_richcompare = (richcmpfunc)layout_compare,
    .tp_repr = (reprfunc)layout_repr,
    .tp_getset =
        (PyGetSetDef[]){
            {"strides", (getter)get_strides, NULL, NULL, NULL},
            {"size", (getter)layout_size, NULL, NULL, NULL},
            {"low", (getter)get_low, NULL, NULL, NULL},
            {"high", (getter)get_high, NULL, NULL, NULL},
            {"is_symbolic", (getter)get_symbolic, NULL, NULL, NULL},
            {"example", (getter)get_example, NULL, NULL, NULL},
            {0},
        },
    .tp_members =
        (PyMemberDef[]){
            {"dtype", T_OBJECT_EX, offsetof(Layout, dtype), READONLY, NULL},
            {"shape", T_OBJECT_EX, offsetof(Layout, shape), READONLY, NULL},
            {"contiguous", T_BOOL, offsetof(Layout, contiguous), READONLY, NULL},
            {0},
        },
};
