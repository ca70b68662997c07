/* What PyTorch demands of a device in C++. Ops that touch values are in Python.
 *
 * Reading PyTorch's headers is most of the build. So there are just two units, which compile side
 * by side: dispatch.cpp has what needs the dispatcher's headers, and device.cpp has all the rest.
 */
#pragma once

#include <ATen/core/TensorBase.h>

extern "C" {
#include "bridge.h"
}

namespace shim {

constexpr c10::DeviceType TYPE = c10::DeviceType::PrivateUse1;
constexpr int MAX_DEVICES = std::numeric_limits<c10::DeviceIndex>::max();

/* Set once, before PyTorch is told of the device. */
extern const bridge_table *host;
extern c10::DeviceIndex device_count;
/* The first that opens, which is every thread's current one at its start. */
extern c10::DeviceIndex first_device;

/* Calls a hook of native.py. Through PyTorch's dispatcher, its exception reaches the user whole. */
int64_t call_python(const char *hook, int64_t argument = 0);
/* Throws the host's explanation of a failure. */
void check(dsdk_status status);
/* A valid index. -1 stands for the thread's current device. */
c10::DeviceIndex resolve(c10::DeviceIndex index);
/* Opens the device on first use, and throws if that fails. */
bridge_device *device_at(c10::DeviceIndex index);
/* NULL until then. */
bridge_device *if_open(c10::DeviceIndex index);

c10::Allocator *allocator();
bool is_pinned(const void *address);
/* Takes over an address that the host has given out. */
c10::DataPtr own(void *address, size_t bytes, c10::DeviceIndex index);
/* Keeps the contents. Every view of the storage follows it. */
void resize(const c10::Storage &storage, size_t bytes);

/* kernels.h. Without `stride`, a new tensor is dense in its format. */
at::TensorBase allocate_tensor(at::IntArrayRef size, const at::IntArrayRef *stride,
                               std::optional<c10::ScalarType> dtype,
                               std::optional<c10::Device> device, std::optional<bool> pin,
                               std::optional<c10::MemoryFormat> format);
/* A tensor that owns the address of a block which an op has made. */
at::TensorBase adopt(void *address, size_t bytes, c10::DeviceIndex index, caffe2::TypeMeta dtype,
                     int64_t offset, at::IntArrayRef size, at::IntArrayRef stride);
void resize_(const at::TensorBase &self, at::IntArrayRef size,
             std::optional<c10::MemoryFormat> format);
void set_view(const at::TensorBase &self, c10::Storage storage, int64_t offset,
              at::IntArrayRef size, at::IntArrayRef stride);
void set_nothing(const at::TensorBase &self);
int64_t choose_attention(const at::TensorBase &query, const at::TensorBase &key,
                         const at::TensorBase &value, const at::TensorBase *mask, double dropout,
                         bool causal, bool grouped);

struct Replay;
/* Counts the call. Without a replay, `is_due` says whether to record one now. */
std::shared_ptr<Replay> find_replay(int64_t op, std::string_view key, bool *is_due);
void set_replay(std::string_view key, std::shared_ptr<Replay> replay);

void register_kernels();

}  // namespace shim
