// The memory of Paddle's tensors, straight from the host's allocator.
//
// Paddle's own allocators cut up larger chunks, so tensors would not be at offset 0. They also hold
// a lock while they call the device: a thread that waits for it with the GIL would wait for ever.
#pragma once

#include "shim.h"

#include "paddle/phi/core/memory/allocation/allocator_facade.h"

// Its header includes glog's, which the wheel lacks.
namespace paddle::memory {
void DeviceMemoryStatUpdate(const std::string &statistic, int card, int64_t increment);
}

namespace shim {

inline void count(const char *statistic, int card, int64_t bytes) {
  constexpr int COUNTED = 16;  // Paddle has no statistics for further cards
  if (card < COUNTED) paddle::memory::DeviceMemoryStatUpdate(statistic, card, bytes);
}

// Owns an address of the host's.
struct Adopted final : paddle::memory::allocation::Allocation {
  Adopted(void *address, size_t bytes, const phi::Place &place)
      : Allocation(address, bytes, place) {
    int index = place.GetDeviceId();
    count("Allocated", index, bytes);
    if ((cards[index].allocated += bytes) > cards[index].reserved) count_reserved(index);
  }
  ~Adopted() override {
    if (closed) return;
    host->deallocate(ptr_);
    cards[place_.GetDeviceId()].allocated -= size_;
    count("Allocated", place_.GetDeviceId(), -static_cast<int64_t>(size_));
  }
};

class Allocator final : public paddle::memory::allocation::Allocator {
 public:
  explicit Allocator(const phi::Place &place) : place_(place) {}

  bool IsAllocThreadSafe() const override { return true; }

 private:
  phi::Allocation *AllocateImpl(size_t bytes) override {
    return new Adopted(allocate(place_.GetDeviceId(), bytes), bytes, place_);
  }
  void FreeImpl(phi::Allocation *allocation) override { delete allocation; }

  uint64_t ReleaseImpl(const phi::Place &) override {
    Card &card = cards[place_.GetDeviceId()];
    if (closed || !card.is_open) return 0;
    count_reserved(place_.GetDeviceId());
    int64_t before = card.reserved;
    check(host->empty_cache(card.device));
    count_reserved(place_.GetDeviceId());
    return std::max<int64_t>(before - card.reserved, 0);
  }

  phi::Place place_;
};

}  // namespace shim
