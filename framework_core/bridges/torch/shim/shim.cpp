/* The entry point. The parts are one unit, because PyTorch's headers take long to read. */
#include "shim.h"

#include "allocators.h"
#include "device.h"
#include "kernels.h"

namespace shim {

const bridge_table *host;
std::vector<bridge_device *> devices;

void check(dsdk_status status) {
  TORCH_CHECK_WITH(OutOfMemoryError, status != DSDK_OUT_OF_MEMORY, host->failure());
  TORCH_CHECK(status == DSDK_OK, host->failure());
}

}  // namespace shim

/* Returns NULL, or why it failed. */
extern "C" __attribute__((visibility("default"))) const char *device_sdk_attach(
    const bridge_table *table, bridge_device **devices, int count) {
  static std::string failure;
  if (at::isPrivateUse1HooksRegistered() || c10::impl::hasDeviceGuardImpl(shim::TYPE)) {
    return "another extension has taken its one slot for a device";
  }
  try {
    shim::host = table;
    shim::devices.assign(devices, devices + count);
    shim::register_device();
    shim::register_kernels();
    return nullptr;
  } catch (const std::exception &error) {
    return (failure = error.what()).c_str();
  }
}
