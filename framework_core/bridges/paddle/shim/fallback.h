// Runs one of Paddle's CPU kernels on copies of a call's tensors.
//
// Paddle's own fallback cannot be counted, and loses an op in place on a view: it gives the view
// new memory. This one writes each result where the output already is.
#pragma once

#include "outputs.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/generator.h"

namespace shim {

inline bool is_half(phi::DataType dtype) {
  return dtype == phi::DataType::FLOAT16 || dtype == phi::DataType::BFLOAT16;
}

class CpuCall {
 public:
  enum Mode {
    COPIES,
    WIDENS,  // the kernel is the one for float32, and stands in for a half type
    SHARES,  // the kernel reads no element: it makes its outputs share the inputs' memory
  };

  // The device's, while this thread runs a CPU kernel for it.
  static inline thread_local std::shared_ptr<phi::Generator> generator;

  CpuCall(const KernelCall &call, bridge_stream *stream, Mode mode)
      : call_(call), stream_(stream), mode_(mode) {
    const phi::DeviceContext &usual = *phi::DeviceContextPool::Instance().Get(phi::CPUPlace());
    cpu_.SetAllocator(&usual.GetAllocator());
    cpu_.SetHostAllocator(&usual.GetHostAllocator());
    cpu_.SetZeroAllocator(&usual.GetZeroAllocator());
    cpu_.SetHostZeroAllocator(&usual.GetHostZeroAllocator());
    // A sampler draws from the device's generator, whose state is the one that a script restores.
    cpu_.SetGenerator(call.context->GetGenerator());
    cpu_.SetHostGenerator(call.context->GetGenerator());
    generator = {call.context->GetGenerator(), [](phi::Generator *) {}};
  }
  ~CpuCall() { generator = nullptr; }

  void run(const phi::Kernel &kernel) {
    phi::KernelContext context(&cpu_);
    for (const Group &group : call_.inputs) {
      paddle::small_vector<const phi::TensorBase *> copies;
      for (const DenseTensor *x : group) copies.push_back(is_copied(x) ? input(*x) : x);
      if (copies.empty()) copies.push_back(nullptr);
      context.EmplaceBackInputs(copies);
    }
    for (const phi::Attribute &attribute : call_.attributes) {
      auto *dtype = paddle::get_if<phi::DataType>(&attribute);
      context.EmplaceBackAttr(dtype ? phi::Attribute(working(*dtype)) : attribute);
    }
    for (const Group &group : call_.outputs) {
      paddle::small_vector<phi::TensorBase *> copies;
      for (DenseTensor *out : group) copies.push_back(is_copied(out) ? output(*out) : out);
      context.EmplaceBackOutputs(copies);
    }
    auto pairs = mastered();
    for (auto [parameter, master] : pairs) overwrite(*parameter, *master);
    kernel(&context);
    for (auto [parameter, master] : pairs) overwrite(*master, *parameter);
    for (auto &[out, copy] : outputs_) bring_back(*out, copy);
  }

 private:
  // A sparse tensor or a tensor array keeps its elements on the CPU all along.
  bool is_copied(const phi::TensorBase *x) const {
    return x && DenseTensor::classof(x) && mode_ != SHARES;
  }

  phi::DataType working(phi::DataType dtype) const {
    return mode_ == WIDENS && is_half(dtype) ? phi::DataType::FLOAT32 : dtype;
  }

  DenseTensor like(const DenseTensor &x) const {
    DenseTensor copy;
    describe(copy, working(x.dtype()), x.dims());
    copy.ResetLoD(x.lod());
    return copy;
  }

  DenseTensor converted(const DenseTensor &x, phi::DataType dtype) const {
    DenseTensor result = like(x);
    cpu_.Alloc(&result, dtype);
    if (x.numel()) convert(x.data(), x.dtype(), result.data(), dtype, x.numel());
    return result;
  }

  const DenseTensor *input(const DenseTensor &x) {
    bool is_here = x.has_allocation() && is_on_host(x), is_wider = working(x.dtype()) != x.dtype();
    if (is_here && !is_wider) return &x;
    if (x.initialized() && !is_dense(x)) {
      fail(common::UNIMPLEMENTED, "a CPU kernel cannot take this view: call contiguous() on it");
    }
    DenseTensor &copy = inputs_.emplace_back(&x, is_here ? x : like(x)).second;
    if (!is_here && (x.initialized() || x.numel() == 0)) cpu_.Alloc(&copy, x.dtype());
    if (!is_here && x.initialized() && x.numel()) {
      check(host->download(stream_, copy.data(), address_of(x), bytes_of(x)));
    }
    if (is_wider && copy.has_allocation()) copy = converted(copy, working(x.dtype()));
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

  // An optimizer's first output is its parameter and its last the float32 master, both in place.
  // Some kernels for float32 know of no master. So the parameter's copy starts as the master, and
  // becomes it afterwards. This gives the copies: a parameter's, and then its master's.
  std::vector<std::pair<DenseTensor *, DenseTensor *>> mastered() {
    std::vector<std::pair<DenseTensor *, DenseTensor *>> found;
    if (mode_ != WIDENS || call_.outputs.size() < 2) return found;
    auto copy_of = [&](const DenseTensor *x) -> DenseTensor * {
      for (auto &[out, copy] : outputs_) {
        if (out == x && copy.initialized()) return &copy;
      }
      return nullptr;
    };
    const Group &parameters = call_.outputs.front(), &masters = call_.outputs.back();
    for (size_t i = 0; i < std::min(parameters.size(), masters.size()); i++) {
      DenseTensor *parameter = copy_of(parameters[i]), *master = copy_of(masters[i]);
      if (parameter && master && is_half(parameters[i]->dtype()) &&
          masters[i]->dtype() == phi::DataType::FLOAT32 && master->dims() == parameter->dims()) {
        found.emplace_back(parameter, master);
      }
    }
    return found;
  }

  static void overwrite(DenseTensor &to, const DenseTensor &from) {
    std::memmove(to.data(), from.data(), bytes_of(from));
  }

  void bring_back(DenseTensor &out, DenseTensor copy) {
    if (!copy.has_allocation()) return;
    const phi::Place &place = call_.context->GetPlace();
    phi::LegacyLoD lod = copy.lod();
    if (!is_dense(copy)) copy = paddle::experimental::Trans2Contiguous(copy);
    if (copy.dtype() != out.dtype() && copy.dtype() == working(out.dtype())) {
      copy = converted(copy, out.dtype());
    }
    describe(out, copy.dtype(), copy.dims());
    out.ResetLoD(lod);
    if (!stays_in_place(out, place)) allocate_for(out, place);
    if (out.numel()) check(host->upload(stream_, address_of(out), copy.data(), bytes_of(out)));
  }

  const KernelCall &call_;
  bridge_stream *stream_;
  Mode mode_;
  phi::CPUContext cpu_{phi::CPUPlace()};
  std::deque<std::pair<const DenseTensor *, DenseTensor>> inputs_;
  std::deque<std::pair<DenseTensor *, DenseTensor>> outputs_;
};

}  // namespace shim
