// Paddle's tensors and attributes as Python objects. All of it needs the GIL.
#pragma once

#include <unordered_map>

#include "calls.h"
#include "shim.h"

namespace shim {

// The functions of calls.py and graphs/, and the tracer of profiling.py.
struct Hooks {
  PyObject *dtype, *layout, *at, *absent, *uploaded, *fit, *adopt, *store, *fall_back, *explain,
      *convert, *step, *flush, *forget, *tracer, *open;
};
inline Hooks hooks;

// It also suspends the frame hook of jit.to_static, which would trace the bridge's own Python.
struct Gil {
  PyGILState_STATE state = PyGILState_Ensure();
  PyInterpreterState *python = PyInterpreterState_Get();
  _PyFrameEvalFunction hook = _PyInterpreterState_GetEvalFrameFunc(python);
  Gil() { _PyInterpreterState_SetEvalFrameFunc(python, _PyEval_EvalFrameDefault); }
  ~Gil() {
    if (hook != _PyEval_EvalFrameDefault) _PyInterpreterState_SetEvalFrameFunc(python, hook);
    PyGILState_Release(state);
  }
};

[[noreturn]] void fail_as_python_did();

// Owns a new reference. A null one throws Python's exception.
class Ref {
 public:
  Ref() = default;
  explicit Ref(PyObject *object) : object_(object) {
    if (!object) fail_as_python_did();
  }
  Ref(const Ref &other) : object_(Py_XNewRef(other.object_)) {}
  Ref &operator=(Ref other) {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }
  operator PyObject *() const { return object_; }

 private:
  PyObject *object_ = nullptr;
};

inline Ref borrowed(PyObject *object) { return Ref(Py_NewRef(object)); }

template <typename... Objects>
Ref invoke(PyObject *function, const Objects &...objects) {
  PyObject *arguments[] = {objects..., nullptr};
  return Ref(PyObject_Vectorcall(function, arguments, sizeof...(objects), nullptr));
}

template <typename Items, typename Convert>
Ref tuple_of(const Items &items, Convert convert) {
  Ref tuple(PyTuple_New(items.size()));
  for (size_t i = 0; i < static_cast<size_t>(items.size()); i++) {
    PyTuple_SET_ITEM(static_cast<PyObject *>(tuple), i, Py_NewRef(convert(items[i])));
  }
  return tuple;
}

struct ToPython {
  Ref operator()(bool x) const { return Ref(PyBool_FromLong(x)); }
  Ref operator()(int x) const { return Ref(PyLong_FromLong(x)); }
  Ref operator()(int64_t x) const { return Ref(PyLong_FromLongLong(x)); }
  Ref operator()(float x) const { return Ref(PyFloat_FromDouble(x)); }
  Ref operator()(double x) const { return Ref(PyFloat_FromDouble(x)); }
  Ref operator()(const std::string &x) const {
    return Ref(PyUnicode_DecodeUTF8(x.data(), x.size(), "replace"));
  }
  Ref operator()(const phi::IntArray &x) const { return (*this)(x.GetData()); }
  Ref operator()(phi::DataType x) const {
    if (x == phi::DataType::UNDEFINED) return borrowed(Py_None);
    return invoke(hooks.dtype, (*this)(phi::DataTypeToString(x)));
  }
  Ref operator()(const phi::Scalar &x) const {
    switch (x.dtype()) {
      case phi::DataType::BOOL: return (*this)(x.to<bool>());
      case phi::DataType::FLOAT16:
      case phi::DataType::BFLOAT16:
      case phi::DataType::FLOAT32:
      case phi::DataType::FLOAT64: return (*this)(x.to<double>());
      case phi::DataType::COMPLEX64:
      case phi::DataType::COMPLEX128: {
        auto z = x.to<phi::dtype::complex<double>>();
        return Ref(PyComplex_FromDoubles(z.real, z.imag));
      }
      default: return (*this)(x.to<int64_t>());
    }
  }
  template <typename T>
  Ref operator()(const std::vector<T> &items) const {
    return tuple_of(items, [this](const T &x) { return (*this)(x); });
  }
  template <typename T>
  Ref operator()(const T &) const {  // no lowering reads a layout or a place
    return borrowed(Py_None);
  }
};

// The Layout of these dimensions: dense, unless there are strides.
inline Ref layout_of(phi::DataType dtype, const phi::DDim &dims, const phi::DDim *strides) {
  static auto &known = *new std::unordered_map<std::string, Ref>;
  static std::string key;
  key.assign({static_cast<char>(dtype), static_cast<char>(strides != nullptr)});
  for (const phi::DDim *each : {&dims, strides}) {
    if (each) key.append(reinterpret_cast<const char *>(each->Get()), 8 * each->size());
  }
  if (auto found = known.find(key); found != known.end()) return found->second;
  std::string kept = key;  // Python may let another thread in
  ToPython convert;
  Ref steps = strides ? tuple_of(*strides, convert) : borrowed(Py_None);
  Ref layout = invoke(hooks.layout, convert(dtype), tuple_of(dims, convert), steps);
  if (known.size() == 8192) known.clear();
  return known[kept] = layout;
}

inline phi::DDim dims_of(PyObject *shape) {
  std::vector<int64_t> dims;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(shape); i++) {
    dims.push_back(PyLong_AsLongLong(PyTuple_GET_ITEM(shape, i)));
  }
  return common::make_ddim(dims);
}

// What Paddle expects of an output. It is None where that is left to the kernel.
inline Ref expected_of(const DenseTensor &out) {
  const phi::DDim &dims = out.dims();
  bool is_open = dims.size() < 0 || out.dtype() == phi::DataType::UNDEFINED;
  for (int i = 0; i < dims.size(); i++) is_open |= dims[i] < 0;
  return is_open ? borrowed(Py_None) : layout_of(out.dtype(), dims, nullptr);
}

inline char *address_of(const DenseTensor &x) {
  return static_cast<char *>(x.Holder()->ptr()) + x.meta().offset;
}

inline bool is_on_host(const DenseTensor &x) {
  return x.place().GetType() != phi::AllocationType::CUSTOM;
}

inline bool is_ours(const phi::Place &place) {
  return place.GetType() == phi::AllocationType::CUSTOM && place.GetDeviceType() == device_type &&
         static_cast<size_t>(place.GetDeviceId()) < cards.size();
}

inline bool is_dense(const DenseTensor &x) {
  return x.strides().size() != x.dims().size() || x.meta().is_contiguous();
}

inline Ref tensor_of(const DenseTensor *x, PyObject *device) {
  if (!x) return borrowed(Py_None);
  if (!x->initialized()) return invoke(hooks.absent, device, expected_of(*x));
  Ref layout = layout_of(x->dtype(), x->dims(), is_dense(*x) ? nullptr : &x->strides());
  Ref address(PyLong_FromVoidPtr(address_of(*x)));
  return invoke(is_on_host(*x) ? hooks.uploaded : hooks.at, device, address, layout);
}

// Between two dtypes in the CPU's memory. Paddle's own conversion to float16 does not round.
inline void convert(const void *from, phi::DataType source, void *to, phi::DataType target,
                    int64_t count) {
  Gil gil;
  ToPython object;
  invoke(hooks.convert, Ref(PyLong_FromVoidPtr(const_cast<void *>(from))), object(source),
         Ref(PyLong_FromVoidPtr(to)), object(target), object(count));
}

// A tuple for a list, and else the one tensor's object.
template <typename Convert>
Ref object_of(const Group &group, Kind kind, Convert convert) {
  if (kind == Kind::LIST || kind == Kind::OPTIONAL_LIST) return tuple_of(group, convert);
  return convert(group.empty() ? nullptr : group[0]);
}

}  // namespace shim
