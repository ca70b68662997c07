// Gives a kernel's results to Paddle.
#pragma once

#include "memory.h"
#include "objects.h"

// The wheel lacks its header.
namespace paddle::experimental {
phi::DenseTensor Trans2Contiguous(const phi::DenseTensor &tensor);
}

namespace shim {

inline bridge_stream *stream_of(const phi::DeviceContext &context) {
  void *raw = static_cast<const phi::CustomContext &>(context).stream();
  return raw ? static_cast<bridge_stream *>(raw)
             : card_at(context.GetPlace().GetDeviceId()).first_stream;
}

class OnStream {
 public:
  explicit OnStream(bridge_stream *stream) : stream_(stream) { check(host->push_stream(stream)); }
  ~OnStream() { host->pop_stream(stream_); }

 private:
  bridge_stream *stream_;
};

inline size_t bytes_of(const DenseTensor &x) { return x.numel() * phi::SizeOf(x.dtype()); }

// Whether `out` has memory that others may see, as in an op in place.
inline bool stays_in_place(const DenseTensor &out, const phi::Place &place) {
  const auto &holder = out.Holder();
  return out.initialized() && out.numel() && holder->place() == place &&
         holder->size() >= out.meta().offset + bytes_of(out) &&
         !(holder.use_count() == 1 && dynamic_cast<Adopted *>(holder.get()));
}

inline void hold(DenseTensor &out, void *address, const phi::Place &place) {
  out.clear();
  out.ResetHolder(std::make_shared<Adopted>(address, bytes_of(out), place));
}

// On the current stream.
inline void allocate_for(DenseTensor &out, const phi::Place &place) {
  void *address;
  check(host->allocate(card_at(place.GetDeviceId()).device, bytes_of(out), &address));
  hold(out, address, place);
}

inline void describe(DenseTensor &out, phi::DataType dtype, const phi::DDim &dims) {
  out.set_type(dtype);
  out.Resize(dims);
  out.set_strides(phi::DenseTensorMeta::calc_strides(dims));
}

// Makes `out` describe the result, and returns that with the shape that they agree on.
inline Ref fitted(DenseTensor &out, PyObject *result) {
  static PyObject *attribute = PyUnicode_InternFromString("_layout");
  Ref expected = expected_of(out), layout(PyObject_GetAttr(result, attribute));
  if (PyObject_RichCompareBool(layout, expected, Py_EQ) == 1) {
    out.set_strides(phi::DenseTensorMeta::calc_strides(out.dims()));
    return borrowed(result);
  }
  Ref answer = invoke(hooks.fit, result, expected);
  PyObject *x, *shape;
  const char *dtype;
  if (!PyArg_ParseTuple(answer, "OsO!", &x, &dtype, &PyTuple_Type, &shape)) fail_as_python_did();
  describe(out, phi::StringToDataType(dtype), dims_of(shape));
  return borrowed(x);
}

inline PyObject *item_of(PyObject *results, size_t index) {
  if (!PyTuple_Check(results) && !PyList_Check(results)) return index ? Py_None : results;
  bool is_given = index < static_cast<size_t>(PySequence_Fast_GET_SIZE(results));
  return is_given ? PySequence_Fast_GET_ITEM(results, index) : Py_None;
}

// Writes in place come last, since another result may be a view of what they overwrite.
inline void deliver(const KernelCall &call, PyObject *results) {
  const phi::Place &place = call.context->GetPlace();
  Few<std::pair<DenseTensor *, Ref>> writes;
  for (size_t i = 0; i < call.outputs.size(); i++) {
    PyObject *group = call.outputs.size() == 1 ? results : item_of(results, i);
    for (size_t j = 0; j < call.outputs[i].size(); j++) {
      DenseTensor *out = call.outputs[i][j];
      PyObject *result = item_of(group, j);
      if (!out || result == Py_None) continue;
      Ref x = fitted(*out, result);
      if (stays_in_place(*out, place)) {
        writes.emplace_back(out, x);
      } else {
        hold(*out, PyLong_AsVoidPtr(invoke(hooks.adopt, x)), place);
      }
    }
  }
  for (auto &[out, x] : writes) invoke(hooks.store, x, Ref(PyLong_FromVoidPtr(address_of(*out))));
}

}  // namespace shim
