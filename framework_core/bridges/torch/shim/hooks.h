/* The current device and stream, events, generators, and PyTorch's hooks. */
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include <chrono>

#include "releases.h"
#include "shim.h"

namespace shim {
namespace {

/* How long a wait lasts before it looks for Ctrl-C. */
constexpr uint64_t SLICE_NS = 50'000'000;
/* PyTorch never gives a stream back, so streams are handed out in turn from a pool. */
constexpr c10::StreamId POOL = 8;

thread_local c10::DeviceIndex current_device = first_device;
thread_local std::array<c10::StreamId, MAX_DEVICES> current_streams{};

struct Streams {
  /* The first is the default stream. */
  std::array<std::atomic<bridge_stream *>, 1 + POOL> known{};
  std::atomic<uint32_t> taken{0};
};
Streams *streams;

bridge_stream *stream_of(const c10::Stream &stream) {
  bool inside = stream.id() >= 0 && stream.id() <= POOL;
  auto &known = streams[resolve(stream.device_index())].known;
  if (!known[0]) known[0] = host->current_stream(device_at(stream.device_index()));
  TORCH_CHECK(inside && known[stream.id()], "there is no ", stream);
  return known[stream.id()];
}

struct Event {
  bridge_event *handle;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
  ~Event() { host->destroy_event(handle); }
};

bridge_event *handle_of(void *event) {
  return event ? static_cast<Event *>(event)->handle : nullptr;
}

bool is_done(dsdk_status status) {
  if (status != DSDK_TIMEOUT) check(status);
  return status == DSDK_OK;
}

template <typename Handle>
void await(dsdk_status (*wait)(Handle *, uint64_t), Handle *handle) {
  while (!is_done(wait(handle, SLICE_NS))) call_python("handle_signals");
}

struct Guard final : GuardInterface {
  static c10::Stream named(c10::DeviceIndex index, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(TYPE, index), id);
  }

  c10::DeviceType type() const override { return TYPE; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  /* The dtypes of the catalogue. A tensor can hold the others, whose ops fall back. */
  c10::DeviceCapability getDeviceCapability(c10::Device device) const override {
    device_at(device.index());
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = 0;
    using enum c10::ScalarType;
    for (auto dtype : {Bool, Byte, Char, Short, Int, Long, UInt16, UInt32, UInt64, Half, BFloat16,
                       Float, Double, ComplexFloat, ComplexDouble}) {
      capability.capability_data.capability_bits |= uint64_t{1} << static_cast<int>(dtype);
    }
    return capability;
  }
  c10::Device getDevice() const override { return {TYPE, current_device}; }
  void setDevice(c10::Device device) const override { current_device = resolve(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < deviceCount()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {TYPE, std::exchange(current_device, resolve(device.index()))};
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    if (!if_open(index)) return;
    for (c10::StreamId id = 0; id <= POOL; id++) {
      if (!id || streams[resolve(index)].known[id]) synchronizeStream(named(resolve(index), id));
    }
    check(host->synchronize(if_open(index))); /* for the streams that PyTorch did not make */
  }

  c10::Stream getStream(c10::Device device) const override {
    c10::DeviceIndex index = resolve(device.index());
    return named(index, current_streams[index]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return named(resolve(device.index()), 0);
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    c10::DeviceIndex index = resolve(device.index());
    c10::StreamId id = 1 + streams[index].taken++ % POOL;
    if (bridge_stream *made, *none = nullptr; !streams[index].known[id]) {
      check(host->create_stream(device_at(index), &made));
      if (!streams[index].known[id].compare_exchange_strong(none, made)) host->destroy_stream(made);
    }
    return named(index, id);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream previous = getStream(stream.device());
    if (previous.id() == stream.id()) return previous;
    bridge_stream *next = stream_of(stream);
    if (previous.id()) host->pop_stream(stream_of(previous));
    current_streams[previous.device_index()] = 0;
    if (stream.id()) check(host->push_stream(next));
    current_streams[previous.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const c10::Stream &stream) const override {
    return !if_open(stream.device_index()) || is_done(host->wait_stream(stream_of(stream), 0));
  }
  void synchronizeStream(const c10::Stream &stream) const override {
    if (if_open(stream.device_index())) await(host->wait_stream, stream_of(stream));
  }

  void record(void **event, const c10::Stream &stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    if (is_timed(flag)) synchronizeStream(stream);
    bridge_event *handle;
    check(host->record_event(stream_of(stream), &handle));
    delete static_cast<Event *>(std::exchange(*event, new Event{handle}));
  }
  void destroyEvent(void *event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event *>(event);
  }
  void block(void *event, const c10::Stream &stream) const override {
    check(host->order_after(stream_of(stream), handle_of(event)));
  }
  bool queryEvent(void *event) const override {
    return is_done(host->wait_event(handle_of(event), 0));
  }
  void synchronizeEvent(void *event) const override { await(host->wait_event, handle_of(event)); }
  double elapsedTime(void *start, void *end, c10::DeviceIndex) const override {
    TORCH_CHECK(start && end, "both events must have been recorded");
    auto between = static_cast<Event *>(end)->time - static_cast<Event *>(start)->time;
    return std::chrono::duration<double, std::milli>(between).count();
  }
};

/* A Philox key, and how many blocks of its sequence have been used. */
struct Generator final : c10::GeneratorImpl {
  uint64_t words[2] = {c10::default_rng_seed_val, 0};

  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl({TYPE, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override { words[0] = seed, words[1] = 0; }
  uint64_t current_seed() const override { return words[0]; }
  void set_offset(uint64_t offset) override { words[1] = offset; }
  uint64_t get_offset() const override { return words[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return words[0];
  }
  void set_state(const c10::TensorImpl &state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof words, "this device's RNG state has 16 bytes");
    memcpy(words, state.data(), sizeof words);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase state = at::detail::empty_cpu({sizeof words}, c10::kByte);
    memcpy(state.mutable_data_ptr(), words, sizeof words);
    return state.getIntrusivePtr();
  }
  Generator *clone_impl() const override {
    auto *copy = new Generator(device_.index());
    memcpy(copy->words, words, sizeof words);
    return copy;
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  Guard guard;
  std::vector<at::Generator> generators;

  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return guard.deviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  void setCurrentDevice(c10::DeviceIndex index) const override { current_device = resolve(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return std::exchange(current_device, resolve(index));
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }
  const at::Generator &getDefaultGenerator(c10::DeviceIndex index) const override {
    return generators[resolve(index)];
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(resolve(index));
  }
  c10::Device getDeviceFromPtr(void *address) const override {
    bridge_device *owner = host->device_of(address);
    for (c10::DeviceIndex index = 0; owner && index < device_count; index++) {
      if (if_open(index) == owner) return {TYPE, index};
    }
    TORCH_CHECK(false, address, " is not an address of this device");
  }
  bool isPinnedPtr(const void *address) const override { return is_pinned(address); }
  c10::Allocator *getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage &storage, size_t bytes) const override {
    resize(storage, bytes);
  }
};

}  // namespace

c10::DeviceIndex resolve(c10::DeviceIndex index) {
  TORCH_CHECK(index < device_count, "there is no ", c10::Device(TYPE, index), ": the plugin has ",
              static_cast<int>(device_count), " device(s)");
  return index < 0 ? current_device : index;
}

void register_device() {
  auto *hooks = new Hooks;
  streams = new Streams[device_count];
  for (c10::DeviceIndex index = 0; index < hooks->deviceCount(); index++) {
    hooks->generators.push_back(hooks->getNewGenerator(index));
  }
  at::RegisterPrivateUse1HooksInterface(hooks);
  c10::impl::registerDeviceGuard(TYPE, &hooks->guard);
}

}  // namespace shim
