/* What differs between the releases of PyTorch for the bridge. Its Python is the same for all. */
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace shim {

/* The flag is one of two values in 2.13, and a set of bits in 2.16, where this is the timing bit.
 */
inline bool is_timed(c10::EventFlag flag) {
  return static_cast<int>(flag) & static_cast<int>(c10::EventFlag::BACKEND_DEFAULT);
}

struct GuardInterface : c10::impl::DeviceGuardImplInterface {
  /* It overrides a method that 2.13 does not have. */
  void waitStream(const c10::Stream &waiter, const c10::Stream &source) const {
    void *event = nullptr;
    record(&event, source, source.device_index(), c10::EventFlag::PYTORCH_DEFAULT);
    auto destroy = [&](void *done) { destroyEvent(done, source.device_index()); };
    block(std::unique_ptr<void, decltype(destroy)>(event, destroy).get(), waiter);
  }
};

}  // namespace shim
