/* What PyTorch demands of a device in C++. Ops that touch values are in Python. */
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/ivalue.h>
#include <c10/core/Device.h>
#include <c10/core/Storage.h>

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

/* Calls an op of native.py. Through PyTorch's dispatcher, its exception reaches the user whole. */
std::vector<c10::IValue> call_python(const char *op, std::vector<c10::IValue> arguments = {});
/* Throws the host's explanation of a failure. */
void check(dsdk_status status);
/* A valid index. -1 stands for the thread's current device. */
c10::DeviceIndex resolve(c10::DeviceIndex index);
/* Opens the device on first use, and throws if that fails. */
bridge_device *device_at(c10::DeviceIndex index);
/* NULL until then. */
bridge_device *if_open(c10::DeviceIndex index);

c10::Allocator *allocator();
at::HostAllocator *pinned_allocator();
bool is_pinned(const void *address);
/* Takes over an address that the host has given out. */
c10::DataPtr own(void *address, size_t bytes, c10::DeviceIndex index);
/* Keeps the contents. Every view of the storage follows it. */
void resize(const c10::Storage &storage, size_t bytes);

void register_allocators();
void register_device();
void register_kernels();
void register_replays();

}  // namespace shim
