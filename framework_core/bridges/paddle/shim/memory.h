// The memory of Paddle's tensors, straight from the host's allocator.
//
// Paddle's own allocators cut up larger chunks, so tensors would not be at offset 0. They also hold
// a lock while they call the device: a thread that waits for it with the GIL would wait for ever.
#pragma once

#include "shim.h"

#include "paddle/phi/core/memory/allocation/allocator_facade.h"

namespace shim {

// Owns an address of the host's.
struct Adopted final : paddle::memory::allocation::Allocation {
  Adopted(void *address, size_t bytes, const phi::Place &place)
      : Allocation(address, bytes, place) {
    count("Allocated", place.GetDeviceId(), bytes);
  }
  ~Adopted() override {
    if (closed) return;
    host->deallocate(ptr_);
    count("Allocated", place_.GetDeviceId(), -static_cast<int64_t>(size_));
  }
};

class Allocator final : public paddle::memory::allocation::Allocator {
 public:
  static void install(const phi::Place &place) {
    using Slot = std::shared_ptr<paddle::memory::allocation::Allocator>;
    const Slot &slot = paddle::memory::allocation::AllocatorFacade::Instance().GetAllocator(place);
    const_cast<Slot &>(slot) = Slot(new Allocator(place));
  }

  bool IsAllocThreadSafe() const override { return true; }

 private:
  explicit Allocator(const phi::Place &place) : place_(place) {}

  phi::Allocation *AllocateImpl(size_t bytes) override {
    return new Adopted(allocate(place_.GetDeviceId(), bytes), bytes, place_);
  }
  void FreeImpl(phi::Allocation *allocation) override { delete allocation; }

  phi::Place place_;
};

}  // namespace shim
