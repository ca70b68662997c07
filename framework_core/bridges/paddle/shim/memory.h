// The memory of Paddle's tensors, straight from the host's allocator.
//
// Paddle's own allocators cut up larger chunks, so tensors would not be at offset 0. They also hold
// a lock while they call the device: a thread that waits for it with the GIL would wait for ever.
#pragma once

#include "shim.h"

#include <mutex>
#include <unordered_set>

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

// First asked before the thread reaches a plugin, which would give it a state if it is in Python.
inline bool is_paddles_thread() {
  thread_local bool answer = !PyGILState_GetThisThreadState();
  return answer;
}

// Owns an address of the host's. The result of a recorded kernel has a placeholder at first.
class Adopted final : public paddle::memory::allocation::Allocation {
 public:
  static inline std::atomic<int64_t> serials{1};
  // How many predictors are loading their parameters: in all, and on this thread.
  static inline std::atomic<int> loading;
  static inline thread_local int loading_here;

  const int64_t serial = serials++;

  Adopted(void *address, size_t bytes, const phi::Place &place)
      : Allocation(address, bytes, place) {
    if (!is_placeholder(address)) adopt(address);
  }
  ~Adopted() override {
    if (closed || !is_real_) return;
    if (is_watched_) {
      std::lock_guard guard(lock_);
      watched_.erase(serial);
    }
    host->deallocate(ptr_);
    cards[place_.GetDeviceId()].allocated -= size_;
    count("Allocated", place_.GetDeviceId(), -static_cast<int64_t>(size_));
  }

  void adopt(void *address) {
    ptr_ = address;
    is_real_ = true;
    int index = place_.GetDeviceId();
    count("Allocated", index, size_);
    if ((cards[index].allocated += size_) > cards[index].reserved) count_reserved(index);
  }

  // From the half of the address space that no process has. None is given twice.
  static void *placeholder(size_t bytes) {
    static std::atomic<uintptr_t> next{uintptr_t{1} << 63};
    return reinterpret_cast<void *>(next.fetch_add((bytes / 512 + 1) * 512));
  }
  static bool is_placeholder(const void *x) { return reinterpret_cast<uintptr_t>(x) >> 63; }

  // The serial, of which `is_alive` can then be asked. It is negated for a predictor's parameter.
  int64_t watched_serial() {
    if (!is_watched_.exchange(true)) {
      std::lock_guard guard(lock_);
      watched_.insert(serial);
    }
    return is_parameter_ ? -serial : serial;
  }
  static bool is_alive(int64_t serial) {
    std::lock_guard guard(lock_);
    return watched_.count(std::abs(serial));
  }

 private:
  static inline std::mutex lock_;
  static inline auto &watched_ = *new std::unordered_set<int64_t>;

  // A predictor also uploads parameters from threads of its own.
  const bool is_parameter_ = loading && (loading_here || is_paddles_thread());
  bool is_real_ = false;
  std::atomic<bool> is_watched_{false};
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
