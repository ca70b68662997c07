/* The ops that touch only storages and metadata. */
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SDPBackend.h>
#include <c10/core/DeviceGuard.h>

#include "shim.h"

namespace shim {
namespace {

using at::IntArrayRef, at::TensorBase, std::optional;

constexpr c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

c10::Storage storage_of(void *address, size_t bytes, c10::DeviceIndex index) {
  return {c10::Storage::use_byte_size_t(), bytes, own(address, bytes, index), allocator(), true};
}

/* Grows the storage to hold a view. No stride means a dense one. */
void reserve(const c10::Storage &storage, const TensorBase &self, IntArrayRef size,
             IntArrayRef stride, int64_t offset) {
  at::detail::check_size_nonnegative(size);
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  for (int64_t step : stride) TORCH_CHECK(step >= 0, "negative strides are not supported");
  if (std::find(size.begin(), size.end(), 0) != size.end()) return;
  size_t item = self.itemsize();
  size_t bytes = stride.empty() ? at::detail::computeStorageNbytesContiguous(size, item, offset)
                                : at::detail::computeStorageNbytes(size, stride, item, offset);
  if (bytes > storage.nbytes()) resize(storage, bytes);
}

}  // namespace

TensorBase allocate_tensor(IntArrayRef size, const IntArrayRef *stride,
                           optional<c10::ScalarType> dtype, optional<c10::Device> device,
                           optional<bool> pin, optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(TYPE));
  c10::ScalarType type = c10::dtype_or_default(dtype);
  return stride ? at::detail::empty_strided_generic(size, *stride, allocator(), KEYS, type)
                : at::detail::empty_generic(size, allocator(), KEYS, type, format);
}

void resize_(const TensorBase &self, IntArrayRef size, optional<c10::MemoryFormat> format) {
  if (self.sizes() != size) {
    reserve(self.storage(), self, size, {}, self.storage_offset());
    self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  }
  if (format) {
    reserve(self.storage(), self, size, {}, self.storage_offset());
    self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
}

void set_view(const TensorBase &self, c10::Storage storage, int64_t offset, IntArrayRef size,
              IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on ",
              self.device(), " to a storage on ", storage.device());
  TORCH_CHECK(stride.empty() || stride.size() == size.size(), "size and stride differ in length");
  reserve(storage, self, size, stride, offset);
  c10::TensorImpl *impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
}

void set_nothing(const TensorBase &self) {
  set_view(self, storage_of(nullptr, 0, self.device().index()), 0, {0}, {});
}

TensorBase adopt(void *address, size_t bytes, c10::DeviceIndex index, caffe2::TypeMeta dtype,
                 int64_t offset, IntArrayRef size, IntArrayRef stride) {
  device_at(index); /* which a compiled graph may be the first to use */
  TensorBase result = at::detail::make_tensor_base<c10::TensorImpl>(
      storage_of(address, bytes, resolve(index)), KEYS, dtype);
  result.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  return result;
}

/* Keeps scaled_dot_product_attention whole, so that its memory is linear in the length.
 * PyTorch's CPU does so only for the plainest calls, and its "math" for the others has second
 * derivatives and draws a dropout mask only once. So those are kept whole only when they are long.
 */
int64_t choose_attention(const TensorBase &query, const TensorBase &key, const TensorBase &value,
                         const TensorBase *mask, double dropout, bool causal, bool grouped) {
  constexpr int64_t long_side = 512;
  bool masked = mask && mask->defined();
  bool whole = at::globalContext().userEnabledOverrideableSDP() && query.is_floating_point() &&
               !(masked && causal) && (query.dim() == 3 || query.dim() == 4);
  bool plain = dropout == 0 && query.dim() == 4 && !(masked && mask->requires_grad());
  for (const TensorBase *x : {&query, &key, &value}) {
    whole = whole && x->dim() == query.dim() && x->sym_numel() != 0 &&
            (x->dim() == 3 || x->sym_size(0) == query.sym_size(0));
  }
  whole = whole && key.sym_size(-3) == value.sym_size(-3) &&
          (key.sym_size(-3) == query.sym_size(-3) || key.sym_size(-3) == 1 ||
           (grouped && query.sym_size(-3) % key.sym_size(-3) == 0)) &&
          (plain || query.sym_size(-2) * key.sym_size(-2) > long_side * long_side);
  return static_cast<int64_t>(whole ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

}  // namespace shim
