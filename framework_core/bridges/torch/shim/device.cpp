/* The entry point, and the parts that do without the dispatcher. */
#include "allocators.h"
#include "hooks.h"
#include "kernels.h"
#include "profiler.h"
#include "replay_table.h"
#include "shim.h"

namespace shim {

const bridge_table *host;
c10::DeviceIndex device_count, first_device;

static std::array<std::atomic<bridge_device *>, MAX_DEVICES> devices{};

void check(dsdk_status status) {
  if (status == DSDK_OK) return;
  std::string text = host->failure();
  TORCH_CHECK_WITH(OutOfMemoryError, status != DSDK_OUT_OF_MEMORY, text);
  if (status == DSDK_INDEX_ERROR) {
    call_python("raise_out_of_range", reinterpret_cast<int64_t>(text.c_str()));
  }
  TORCH_CHECK(false, text);
}

bridge_device *if_open(c10::DeviceIndex index) { return devices[resolve(index)]; }

bridge_device *device_at(c10::DeviceIndex index) {
  if (bridge_device *known = if_open(index)) return known;
  int64_t address = call_python("open_device", resolve(index));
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
    shim::register_profiler();
    return nullptr;
  } catch (const std::exception &error) {
    return (failure = error.what()).c_str();
  }
}
