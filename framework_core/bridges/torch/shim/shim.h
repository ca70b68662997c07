/* What PyTorch demands of a device in C++. Ops that touch values are in Python. */
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Storage.h>

extern "C" {
#include "bridge.h"
}

namespace shim {

constexpr c10::DeviceType TYPE = c10::DeviceType::PrivateUse1;

/* Both are set once, before PyTorch is told of the device. */
extern const bridge_table *host;
extern std::vector<bridge_device *> devices;

/* Throws the host's explanation of a failure. */
void check(dsdk_status status);
/* A valid index into `devices`. -1 stands for the thread's current device. */
c10::DeviceIndex resolve(c10::DeviceIndex index);

c10::Allocator *allocator();
c10::Allocator *pinned_allocator();
bool is_pinned(const void *address);
/* Takes over an address that the host has given out. */
c10::DataPtr own(void *address, size_t bytes, c10::DeviceIndex index);
/* Keeps the contents. Every view of the storage follows it. */
void resize(const c10::Storage &storage, size_t bytes);

void register_device();
void register_kernels();

}  // namespace shim
