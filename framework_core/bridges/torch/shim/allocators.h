/* The allocators. The host does the caching; this counts what PyTorch's storages hold. */
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "shim.h"

namespace shim {
namespace {

using c10::CachingAllocator::Stat, c10::CachingDeviceAllocator::DeviceStats;

/* Never destroyed, because tensors may outlive the library's statics. */
struct Books {
  std::mutex lock;
  std::map<c10::DeviceIndex, DeviceStats> statistics;
  std::map<const char *, size_t> pinned;
  at::HostStats host_statistics;
} &books = *new Books;

struct Allocation {
  void *address;
  size_t bytes;
  c10::DeviceIndex index;
};

/* Counts an allocation, or with a `sign` of -1 its release. */
void count(const Allocation &allocation, int64_t sign) {
  std::unique_lock held(books.lock);
  DeviceStats &statistics = books.statistics[allocation.index];
  auto change = sign > 0 ? &Stat::increase : &Stat::decrease;
  (statistics.allocation[0].*change)(1);
  (statistics.allocated_bytes[0].*change)(allocation.bytes);
  auto total = static_cast<size_t>(statistics.allocated_bytes[0].current);
  held.unlock();
  c10::reportMemoryUsageToProfiler(allocation.address, sign * int64_t(allocation.bytes), total,
                                   total, {TYPE, allocation.index});
}

void release(void *context) {
  std::unique_ptr<Allocation> allocation(static_cast<Allocation *>(context));
  host->deallocate(allocation->address);
  count(*allocation, -1);
}

bridge_memory memory_of(c10::DeviceIndex index) {
  bridge_memory memory;
  check(host->memory(device_at(index), &memory));
  return memory;
}

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    void *address;
    c10::DeviceIndex index = resolve(-1);
    check(host->allocate(device_at(index), bytes, &address));
    return own(address, bytes, index);
  }
  void copy_data(void *dst, const void *src, size_t bytes) const override {
    check(host->copy(nullptr, dst, src, bytes));
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {
    for (c10::DeviceIndex index = 0; index < device_count; index++) {
      if (bridge_device *device = if_open(index)) check(host->empty_cache(device));
    }
  }
  /* The host knows which streams use an allocation. */
  void recordStream(const c10::DataPtr &, c10::Stream) override {}
  DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    auto reserved = static_cast<int64_t>(if_open(index) ? memory_of(index).reserved : 0);
    std::lock_guard held(books.lock);
    DeviceStats &statistics = books.statistics[resolve(index)];
    statistics.reserved_bytes[0].current = reserved;
    statistics.reserved_bytes[0].peak = std::max(statistics.reserved_bytes[0].peak, reserved);
    return statistics;
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override {
    reset(index, &Stat::reset_accumulated);
  }
  void resetPeakStats(c10::DeviceIndex index) override { reset(index, &Stat::reset_peak); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    bridge_memory memory = memory_of(index);
    TORCH_CHECK_NOT_IMPLEMENTED(memory.total_bytes, "the plugin does not report its capacity");
    return {memory.free_bytes, memory.total_bytes};
  }

  static void reset(c10::DeviceIndex index, void (Stat::*how)()) {
    std::lock_guard held(books.lock);
    DeviceStats &all = books.statistics[resolve(index)];
    for (auto *each : {&all.allocation, &all.allocated_bytes, &all.reserved_bytes}) {
      ((*each)[0].*how)();
    }
  }
};

/* Ordinary host memory, with no cache: an upload has read its source when it returns. */
struct PinnedMemory final : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    void *address = c10::alloc_cpu(bytes);
    std::lock_guard held(books.lock);
    if (address) {
      books.pinned[static_cast<char *>(address)] = bytes;
      books.host_statistics.allocations.increase(1);
      books.host_statistics.allocated_bytes.increase(bytes);
    }
    return {address, address, unpin, c10::Device(c10::kCPU)};
  }
  void copy_data(void *dst, const void *src, size_t bytes) const override {
    default_copy_data(dst, src, bytes);
  }
  bool record_event(void *address, void *, c10::Stream) override { return is_pinned(address); }
  void empty_cache() override {}
  at::HostStats get_stats() override {
    std::lock_guard held(books.lock);
    return books.host_statistics;
  }
  void reset_accumulated_stats() override { reset(&Stat::reset_accumulated); }
  void reset_peak_stats() override { reset(&Stat::reset_peak); }

  static void reset(void (Stat::*how)()) {
    std::lock_guard held(books.lock);
    (books.host_statistics.allocations.*how)();
    (books.host_statistics.allocated_bytes.*how)();
  }
  static void unpin(void *address) {
    std::lock_guard held(books.lock);
    if (auto entry = books.pinned.extract(static_cast<char *>(address))) {
      books.host_statistics.allocations.decrease(1);
      books.host_statistics.allocated_bytes.decrease(entry.mapped());
    }
    c10::free_cpu(address);
  }
};

}  // namespace

c10::Allocator *allocator() {
  static auto *one = new DeviceMemory;
  return one;
}

at::HostAllocator *pinned_allocator() {
  static auto *one = new PinnedMemory;
  return one;
}

void register_allocators() {
  c10::SetAllocator(TYPE, allocator());
  at::setHostAllocator(TYPE, pinned_allocator());
  /* A loader forks its workers while its other thread pins, and they free what they inherit. */
  auto unlock = [] { books.lock.unlock(); };
  pthread_atfork([] { books.lock.lock(); }, unlock, unlock);
}

bool is_pinned(const void *address) {
  auto *byte = static_cast<const char *>(address);
  std::lock_guard held(books.lock);
  auto next = books.pinned.upper_bound(byte);
  return next != books.pinned.begin() && byte < std::prev(next)->first + std::prev(next)->second;
}

c10::DataPtr own(void *address, size_t bytes, c10::DeviceIndex index) {
  if (!address) return {nullptr, c10::Device(TYPE, index)};
  auto *allocation = new Allocation{address, bytes, index};
  count(*allocation, 1);
  return {address, allocation, release, c10::Device(TYPE, index)};
}

void resize(const c10::Storage &storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr fresh = allocator()->allocate(bytes);
  if (storage.data()) {
    allocator()->copy_data(fresh.get(), storage.data(), std::min(bytes, storage.nbytes()));
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

}  // namespace shim
