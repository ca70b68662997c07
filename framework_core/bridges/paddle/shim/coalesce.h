// coalesce_tensor moves tensors into one buffer. A lowering cannot give results that share memory.
#pragma once

#include "outputs.h"

namespace shim {

class Coalescing {
 public:
  Coalescing(const KernelCall &call, bridge_stream *stream) : call_(call), stream_(stream) {}

  void run() {
    const Group &inputs = call_.inputs[0], &outputs = call_.outputs[0];
    if (inputs.size() != outputs.size()) {
      fail(common::INVALID_ARGUMENT, "coalesce_tensor needs one output for each input");
    }
    auto dtype = get<phi::DataType>(DTYPE);
    std::vector<phi::DDim> shapes = part_shapes();
    std::vector<int64_t> starts{0};
    for (const phi::DDim &dims : shapes) starts.push_back(starts.back() + padded(dims, dtype));

    DenseTensor whole;
    describe(whole, dtype, common::make_ddim({starts.back()}));
    allocate_for(whole, call_.context->GetPlace());
    fill(whole, !get<bool>(COPIES) && get<bool>(FILLS) ? get<float>(CONSTANT) : 0);
    for (size_t i = 0; i < shapes.size(); i++) {
      DenseTensor part(whole.Holder(), phi::DenseTensorMeta(dtype, shapes[i], phi::DataLayout::NCHW,
                                                            starts[i] * phi::SizeOf(dtype)));
      if (get<bool>(COPIES)) {
        copy(*inputs[i], part);
      } else if (!get<bool>(FILLS) && get<bool>(KEEPS_OUTPUTS) && outputs[i]) {
        copy(*outputs[i], part);
      }
      if (outputs[i]) outputs[i]->ShareDataWith(part);
    }
    call_.outputs[1][0]->ShareDataWith(whole);
  }

 private:
  enum { DTYPE, COPIES, FILLS, KEEPS_OUTPUTS, CONSTANT, ALIGNS, ALIGNMENT, WIDTH, EXTENTS, RANKS };

  template <typename T>
  const T &get(int attribute) const {
    return paddle::get<T>(call_.attributes[attribute]);
  }

  // The attributes list the shapes, for inputs that have no memory yet.
  std::vector<phi::DDim> part_shapes() const {
    auto &extents = get<std::vector<int64_t>>(EXTENTS), &ranks = get<std::vector<int64_t>>(RANKS);
    std::vector<phi::DDim> shapes;
    size_t first = 0;
    for (const DenseTensor *x : call_.inputs[0]) {
      size_t i = shapes.size(), rank = i < ranks.size() ? ranks[i] : 0;
      bool is_listed = i < ranks.size() && rank <= extents.size() && first + rank <= extents.size();
      if (!x->initialized() && !is_listed) {
        fail(common::INVALID_ARGUMENT, "coalesce_tensor: an input has neither memory nor a shape");
      }
      shapes.push_back(x->initialized() ? x->dims() : phi::DDim(extents.data() + first, rank));
      first += rank;
    }
    return shapes;
  }

  // The number of elements from one part to the next.
  int64_t padded(const phi::DDim &dims, phi::DataType dtype) const {
    constexpr int64_t USUAL = 4096;  // as on the CPU
    int64_t count = common::product(dims), width = get<int>(WIDTH), unit = get<int>(ALIGNMENT);
    if (count <= 0) fail(common::INVALID_ARGUMENT, "coalesce_tensor: an input has no elements");
    if (width <= 0) width = phi::SizeOf(dtype);
    if (unit <= 0) unit = USUAL;
    return get<bool>(ALIGNS) ? (count * width + unit - 1) / unit * unit / width : count;
  }

  void fill(DenseTensor &whole, float value) const {
    if (value == 0) return check(host->fill(stream_, address_of(whole), 0, bytes_of(whole)));
    std::vector<float> values(whole.numel(), value);
    std::vector<char> bytes(bytes_of(whole));
    convert(values.data(), phi::DataType::FLOAT32, bytes.data(), whole.dtype(), whole.numel());
    check(host->upload(stream_, address_of(whole), bytes.data(), bytes.size()));
  }

  void copy(const DenseTensor &from, DenseTensor &to) const {
    if (!from.initialized()) return;
    if (from.dtype() != to.dtype() || from.numel() != to.numel()) {
      fail(common::INVALID_ARGUMENT,
           "coalesce_tensor: a tensor differs from its part of the buffer "
           "in dtype or size");
    }
    auto transfer = is_on_host(from) ? host->upload : host->copy;
    check(transfer(stream_, address_of(to), address_of(from), bytes_of(to)));
  }

  const KernelCall &call_;
  bridge_stream *stream_;
};

}  // namespace shim
