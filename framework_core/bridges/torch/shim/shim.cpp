/* The entry point. The parts are one unit, because PyTorch's headers take long to read. */
#include "shim.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "allocators.h"
#include "device.h"
#include "kernels.h"
#include "replays.h"

namespace shim {

const bridge_table *host;
c10::DeviceIndex device_count, first_device;

static std::array<std::atomic<bridge_device *>, MAX_DEVICES> devices{};

std::vector<c10::IValue> call_python(const char *op, std::vector<c10::IValue> arguments) {
  /* Straight to the kernel, past whatever traces the caller. */
  c10::Dispatcher::singleton().findSchemaOrThrow(op, "").redispatchBoxed(
      c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments);
  return arguments;
}

void check(dsdk_status status) {
  if (status == DSDK_OK) return;
  std::string text = host->failure();
  TORCH_CHECK_WITH(OutOfMemoryError, status != DSDK_OUT_OF_MEMORY, text);
  if (status == DSDK_INDEX_ERROR) call_python("device_sdk::raise_out_of_range", {text});
  TORCH_CHECK(false, text);
}

bridge_device *if_open(c10::DeviceIndex index) { return devices[resolve(index)]; }

bridge_device *device_at(c10::DeviceIndex index) {
  if (bridge_device *known = if_open(index)) return known;
  int64_t address = call_python("device_sdk::open_device", {int64_t{resolve(index)}})[0].toInt();
  return devices[resolve(index)] = reinterpret_cast<bridge_device *>(address);
}

}  // namespace shim

/* Returns NULL, or why it failed. */
extern "C" __attribute__((visibility("default"))) const char *device_sdk_attach(
    const bridge_table *table, int count, int first) {
  static std::string failure;
  if (at::isPrivateUse1HooksRegistered() || c10::impl::hasDeviceGuardImpl(shim::TYPE)) {
    return "another extension has taken its one slot for a device";
  }
  try {
    shim::host = table;
    shim::first_device = static_cast<c10::DeviceIndex>(first);
    shim::device_count = static_cast<c10::DeviceIndex>(std::min(count, shim::MAX_DEVICES));
    shim::register_allocators();
    shim::register_device();
    shim::register_kernels();
    shim::register_replays();
    return nullptr;
  } catch (const std::exception &error) {
    return (failure = error.what()).c_str();
  }
}
