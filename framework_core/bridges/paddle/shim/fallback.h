// Runs one of Paddle's CPU kernels on copies of a call's tensors.
//
// Paddle's own fallback cannot be counted, and loses an op in place on a view: it gives the view
// new memory. This one writes each result where the output already is.
#pragma once

#include "outputs.h"
#include "paddle/phi/backends/context_pool.h"

namespace shim {

class CpuCall {
 public:
  CpuCall(const Call &call, bridge_stream *stream) : call_(call), stream_(stream) {}

  void run(const phi::Kernel &kernel) {
    phi::KernelContext context(cpu_);
    for (const Group &group : call_.inputs) {
      paddle::small_vector<const phi::TensorBase *> copies;
      for (const DenseTensor *x : group) copies.push_back(x ? input(*x) : nullptr);
      if (copies.empty()) copies.push_back(nullptr);
      context.EmplaceBackInputs(copies);
    }
    for (const phi::Attribute &attribute : call_.attributes) context.EmplaceBackAttr(attribute);
    for (const Group &group : call_.outputs) {
      paddle::small_vector<phi::TensorBase *> copies;
      for (DenseTensor *out : group) copies.push_back(out ? output(*out) : nullptr);
      context.EmplaceBackOutputs(copies);
    }
    kernel(&context);
    for (auto &[out, copy] : outputs_) bring_back(*out, copy);
  }

 private:
  static DenseTensor like(const DenseTensor &x) {
    DenseTensor copy;
    describe(copy, x.dtype(), x.dims());
    copy.ResetLoD(x.lod());
    return copy;
  }

  const DenseTensor *input(const DenseTensor &x) {
    if (x.has_allocation() && is_on_host(x)) return &x;
    if (x.initialized() && x.strides().size() == x.dims().size() && !x.meta().is_contiguous()) {
      fail(common::UNIMPLEMENTED, "a CPU kernel cannot take this view: call contiguous() on it");
    }
    DenseTensor &copy = inputs_.emplace_back(&x, like(x)).second;
    if (x.initialized() || x.numel() == 0) cpu_->Alloc(&copy, x.dtype());
    if (x.initialized() && x.numel()) {
      check(host->download(stream_, copy.data(), address_of(x), bytes_of(x)));
    }
    return &copy;
  }

  // A kernel that works in place may count on finding its input in its output.
  DenseTensor *output(DenseTensor &out) {
    DenseTensor &copy = outputs_.emplace_back(&out, like(out)).second;
    for (auto &[x, held] : inputs_) {
      if (out.initialized() && x->initialized() && address_of(*x) == address_of(out)) {
        copy.ShareBufferWith(held, /*only_buffer=*/true);
      }
    }
    return &copy;
  }

  void bring_back(DenseTensor &out, const DenseTensor &copy) {
    if (!copy.has_allocation()) return;
    const phi::Place &place = call_.context->GetPlace();
    describe(out, copy.dtype(), copy.dims());
    out.ResetLoD(copy.lod());
    if (!stays_in_place(out, place)) {
      void *address;
      check(host->allocate(cards[place.GetDeviceId()].device, bytes_of(out), &address));
      hold(out, address, place);
    }
    if (out.numel()) check(host->upload(stream_, address_of(out), copy.data(), bytes_of(out)));
  }

  const Call &call_;
  bridge_stream *stream_;
  phi::DeviceContext *cpu_ = phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
  std::deque<std::pair<const DenseTensor *, DenseTensor>> inputs_;
  std::deque<std::pair<DenseTensor *, DenseTensor>> outputs_;
};

}  // namespace shim
