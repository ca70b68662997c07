/* The ops that touch only storages and metadata. */
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "shim.h"

namespace shim {
namespace {

using at::IntArrayRef, at::Tensor, std::optional;

constexpr c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

Tensor empty(IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>,
             optional<c10::Device> device, optional<bool> pin, optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(TYPE));
  return at::detail::empty_generic(size, allocator(), KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<c10::Device> device, optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(TYPE));
  return at::detail::empty_strided_generic(size, stride, allocator(), KEYS,
                                           c10::dtype_or_default(dtype));
}

c10::Storage storage_of(void *address, size_t bytes, c10::DeviceIndex index) {
  return {c10::Storage::use_byte_size_t(), bytes, own(address, bytes, index), allocator(), true};
}

/* Grows the storage to hold a view. No stride means a dense one. */
void reserve(const c10::Storage &storage, const Tensor &self, IntArrayRef size, IntArrayRef stride,
             int64_t offset) {
  at::detail::check_size_nonnegative(size);
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  for (int64_t step : stride) TORCH_CHECK(step >= 0, "negative strides are not supported");
  if (std::find(size.begin(), size.end(), 0) != size.end()) return;
  size_t item = self.itemsize();
  size_t bytes = stride.empty() ? at::detail::computeStorageNbytesContiguous(size, item, offset)
                                : at::detail::computeStorageNbytes(size, stride, item, offset);
  if (bytes > storage.nbytes()) resize(storage, bytes);
}

const Tensor &resize_(const Tensor &self, IntArrayRef size, optional<c10::MemoryFormat> format) {
  if (self.sizes() != size) {
    reserve(self.storage(), self, size, {}, self.storage_offset());
    self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  }
  if (format) {
    reserve(self.storage(), self, size, {}, self.storage_offset());
    self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  return self;
}

Tensor &set_view(Tensor &self, c10::Storage storage, int64_t offset, IntArrayRef size,
                 IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on ",
              self.device(), " to a storage on ", storage.device());
  TORCH_CHECK(stride.empty() || stride.size() == size.size(), "size and stride differ in length");
  reserve(storage, self, size, stride, offset);
  c10::TensorImpl *impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  return self;
}

Tensor &set_nothing(Tensor &self) {
  return set_view(self, storage_of(nullptr, 0, self.device().index()), 0, {0}, {});
}

void record_stream(Tensor &, c10::Stream) {}

/* A tensor that owns the address of a block which an op has made. */
Tensor adopt(int64_t address, int64_t bytes, int64_t index, c10::ScalarType dtype, int64_t offset,
             IntArrayRef size, IntArrayRef stride) {
  device_at(index); /* which a compiled graph may be the first to use */
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      storage_of(reinterpret_cast<void *>(address), bytes, resolve(index)), KEYS,
      c10::scalarTypeToTypeMeta(dtype));
  result.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  return result;
}

at::Generator default_generator(int64_t index) {
  return at::detail::getPrivateUse1Hooks().getDefaultGenerator(index);
}

/* Keeps scaled_dot_product_attention whole, so that its memory is linear in the length.
 * PyTorch's CPU does so only for the plainest calls, and its "math" for the others has second
 * derivatives and draws a dropout mask only once. So those are kept whole only when they are long.
 */
int64_t choose_attention(const Tensor &query, const Tensor &key, const Tensor &value,
                         const optional<Tensor> &mask, double dropout, bool causal,
                         optional<double>, bool grouped) {
  constexpr int64_t long_side = 512;
  bool masked = mask && mask->defined();
  bool whole = at::globalContext().userEnabledOverrideableSDP() && query.is_floating_point() &&
               !(masked && causal) && (query.dim() == 3 || query.dim() == 4);
  bool plain = dropout == 0 && query.dim() == 4 && !(masked && mask->requires_grad());
  for (const Tensor *x : {&query, &key, &value}) {
    whole = whole && x->dim() == query.dim() && x->sym_numel() != 0 &&
            (x->dim() == 3 || x->sym_size(0) == query.sym_size(0));
  }
  whole = whole && key.sym_size(-3) == value.sym_size(-3) &&
          (key.sym_size(-3) == query.sym_size(-3) || key.sym_size(-3) == 1 ||
           (grouped && query.sym_size(-3) % key.sym_size(-3) == 0)) &&
          (plain || query.sym_size(-2) * key.sym_size(-2) > long_side * long_side);
  return static_cast<int64_t>(whole ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

}  // namespace

void register_kernels() {
  using torch::Library;
  auto &own = *new Library(Library::DEF, "device_sdk", std::nullopt, __FILE__, __LINE__);
  own.def("adopt", adopt);
  own.def("default_generator", default_generator);

  auto &aten = *new Library(Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, 0);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("resize_", resize_);
  aten.impl("set_", set_nothing);
  aten.impl("set_.source_Storage_storage_offset", set_view);
  aten.impl("set_.source_Storage", at::native::set_);
  aten.impl("set_.source_Tensor", at::native::set_tensor_);
  aten.impl("is_set_to", at::native::is_set_to);
  aten.impl("record_stream", record_stream);
  aten.impl("as_strided", at::native::as_strided_tensorimpl);
  aten.impl("view", at::native::view);
  aten.impl("_reshape_alias", at::native::_reshape_alias);
  aten.impl("unfold", at::native::unfold);
  aten.impl("view_as_real", at::native::view_as_real);
  aten.impl("view_as_complex", at::native::view_as_complex);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
}

}  // namespace shim
