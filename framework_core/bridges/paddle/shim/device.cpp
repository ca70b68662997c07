// Paddle's device interface, served by the host. A failure is thrown, since a C_Status would lose
// the plugin's message.
#include "shim.h"

#include <cstdlib>
#include <memory>
#include <mutex>
#include <set>

#include "paddle/common/errors.h"
#include "paddle/phi/backends/device_ext.h"

namespace shim {
namespace {

std::mutex streams_lock;
auto &collectives_streams = *new std::set<bridge_stream *>;

// Paddle records an event again and again, while another thread may wait for it. Each of the
// host's is recorded once, so this holds the latest.
using Event = std::shared_ptr<bridge_event>;

bridge_stream *ours(C_Stream stream) { return reinterpret_cast<bridge_stream *>(stream); }
Event latest(C_Event event) { return std::atomic_load(reinterpret_cast<Event *>(event)); }
Card &card_of(C_Device device) { return card_at(device->id); }

C_Status done(dsdk_status status) {
  check(status);
  return C_SUCCESS;
}

C_Status queried(dsdk_status status) { return status == DSDK_TIMEOUT ? C_FAILED : done(status); }

// Paddle waits for a stream around most copies, whatever they copy, and in destructors. So this
// leaves a failure of queued work with the values that depend on it.
// For the same reason Ctrl-C ends it without an error: what follows is in order on the stream.
C_Status wait(bridge_stream *stream) {
  if (closed) return C_SUCCESS;
  dsdk_status status = host->finish_stream(stream, is_interrupted);
  return interruption ? C_SUCCESS : done(status);
}

// Before a call that has to see the stream's end.
void wait_or_fail(bridge_stream *stream) {
  wait(stream);
  if (interruption) fail(common::UNAVAILABLE, "the wait for the device was interrupted");
}

// A call without a stream is complete when it returns.
template <typename Function>
C_Status blocking(C_Device device, Function call) {
  bridge_stream *stream = card_of(device).first_stream;
  check(call(stream));
  wait_or_fail(stream);
  return C_SUCCESS;
}

C_Status synchronize(C_Device device) {
  if (closed) return C_SUCCESS;
  wait(card_of(device).first_stream);
  if (interruption) return C_SUCCESS;
  check(host->synchronize(card_of(device).device));
  count_reserved(device->id);
  return C_SUCCESS;
}

void serve_devices(C_DeviceInterface &table) {
  table.initialize = table.finalize = [] { return C_SUCCESS; };
  table.init_device = table.deinit_device = [](C_Device) { return C_SUCCESS; };
  table.set_device = [](C_Device device) {
    if (static_cast<size_t>(device->id) >= cards.size()) return C_ERROR;
    current_card = device->id;
    // Opening takes the GIL, so it is best done before Paddle holds a lock of its own. Destructors
    // call this too: a card that fails to open says so when it is used.
    try {
      if (!closed) card_of(device);
    } catch (const std::exception &) {
    }
    return C_SUCCESS;
  };
  table.get_device = [](C_Device device) {
    device->id = current_card;
    return C_SUCCESS;
  };
  table.get_device_count = [](size_t *count) {
    *count = cards.size();
    return C_SUCCESS;
  };
  table.get_device_list = [](size_t *devices) {
    for (size_t i = 0; i < cards.size(); i++) devices[i] = i;
    return C_SUCCESS;
  };
  table.synchronize_device = synchronize;
  table.get_device_properties = [](C_Device device, void *properties) {
    describe_card(device->id, properties);
    return C_SUCCESS;
  };
  table.is_float16_supported = table.is_bfloat16_supported = [](C_Device, bool *supported) {
    *supported = true;
    return C_SUCCESS;
  };
}

void serve_memory(C_DeviceInterface &table) {
  table.device_memory_allocate = [](C_Device device, void **address, size_t bytes) {
    *address = allocate(device->id, bytes);
    return C_SUCCESS;
  };
  table.device_memory_deallocate = [](C_Device, void *address, size_t) {
    if (!closed) host->deallocate(address);
    return C_SUCCESS;
  };
  table.host_memory_allocate = [](C_Device, void **address, size_t bytes) {
    return (*address = std::malloc(bytes ? bytes : 1)) ? C_SUCCESS : C_FAILED;
  };
  table.host_memory_deallocate = [](C_Device, void *address, size_t) {
    std::free(address);
    return C_SUCCESS;
  };
  table.device_memory_stats = [](C_Device device, size_t *total, size_t *free) {
    bridge_memory memory = {};
    if (!closed) check(host->memory(card_of(device).device, &memory));
    *total = memory.total_bytes;
    *free = memory.free_bytes;
    return C_SUCCESS;
  };
  table.device_min_chunk_size = [](C_Device, size_t *bytes) {
    *bytes = 512;
    return C_SUCCESS;
  };
  table.device_memory_set = [](C_Device device, void *to, unsigned char value, size_t bytes) {
    to = settled(to, true);
    return blocking(device, [&](auto stream) { return host->fill(stream, to, value, bytes); });
  };
}

void serve_copies(C_DeviceInterface &table) {
  table.memory_copy_h2d = [](C_Device device, void *to, const void *from, size_t bytes) {
    to = settled(to, true);
    return blocking(device, [&](auto stream) { return host->upload(stream, to, from, bytes); });
  };
  table.memory_copy_d2h = [](C_Device device, void *to, const void *from, size_t bytes) {
    from = settled(from, false);
    wait_or_fail(card_of(device).first_stream);
    return done(host->download(card_of(device).first_stream, to, from, bytes));
  };
  table.memory_copy_d2d = [](C_Device device, void *to, const void *from, size_t bytes) {
    to = settled(to, true);
    from = settled(from, false);
    return blocking(device, [&](auto stream) { return host->copy(stream, to, from, bytes); });
  };
  table.memory_copy_p2p = [](C_Device target, C_Device source, void *to, const void *from,
                             size_t bytes) {
    to = settled(to, true);
    from = settled(from, false);
    wait_or_fail(card_of(source).first_stream);
    return blocking(target, [&](auto stream) { return host->copy(stream, to, from, bytes); });
  };
  table.async_memory_copy_h2d = [](C_Device, C_Stream stream, void *to, const void *from,
                                   size_t bytes) {
    to = settled(to, true);
    return done(host->upload(ours(stream), to, from, bytes));
  };
  table.async_memory_copy_d2h = [](C_Device, C_Stream stream, void *to, const void *from,
                                   size_t bytes) {
    from = settled(from, false);
    wait_or_fail(ours(stream));
    return done(host->download(ours(stream), to, from, bytes));
  };
  table.async_memory_copy_d2d = [](C_Device, C_Stream stream, void *to, const void *from,
                                   size_t bytes) {
    to = settled(to, true);
    from = settled(from, false);
    return done(host->copy(ours(stream), to, from, bytes));
  };
}

void serve_streams(C_DeviceInterface &table) {
  table.create_stream = [](C_Device device, C_Stream *result) {
    Card &card = card_of(device);
    bridge_stream *stream = card.first_stream;
    if (is_for_collectives || card.streams++) check(host->create_stream(card.device, &stream));
    std::lock_guard guard(streams_lock);
    if (is_for_collectives) collectives_streams.insert(stream);
    *result = reinterpret_cast<C_Stream>(stream);
    return C_SUCCESS;
  };
  table.destroy_stream = [](C_Device device, C_Stream stream) {
    if (closed || ours(stream) == card_of(device).first_stream) return C_SUCCESS;
    std::unique_lock guard(streams_lock);
    bool is_counted = !collectives_streams.erase(ours(stream));
    guard.unlock();
    host->destroy_stream(ours(stream));
    card_of(device).streams -= is_counted;
    return C_SUCCESS;
  };
  table.query_stream = [](C_Device device, C_Stream stream) {
    return queried(host->wait_stream(stream ? ours(stream) : card_of(device).first_stream, 0));
  };
  table.synchronize_stream = [](C_Device device, C_Stream stream) {
    if (closed) return C_SUCCESS;
    return wait(stream ? ours(stream) : card_of(device).first_stream);
  };
  table.stream_add_callback = [](C_Device device, C_Stream stream, C_Callback call, void *data) {
    C_Status status = wait(stream ? ours(stream) : card_of(device).first_stream);
    call(device, stream, data, &status);
    return status;
  };
}

void serve_events(C_DeviceInterface &table) {
  table.create_event = [](C_Device, C_Event *event) {
    *event = reinterpret_cast<C_Event>(new Event);
    return C_SUCCESS;
  };
  table.record_event = [](C_Device device, C_Stream stream, C_Event event) {
    if (closed) return C_SUCCESS;
    bridge_event *recorded;
    check(host->record_event(stream ? ours(stream) : card_of(device).first_stream, &recorded));
    Event owned(recorded, [](bridge_event *x) {
      if (!closed) host->destroy_event(x);
    });
    std::atomic_store(reinterpret_cast<Event *>(event), owned);
    return C_SUCCESS;
  };
  table.destroy_event = [](C_Device, C_Event event) {
    delete reinterpret_cast<Event *>(event);
    return C_SUCCESS;
  };
  // An executor's collector asks from its own thread, before it frees a tensor. That thread must
  // not reach the plugin, which may need the GIL: Paddle joins it while holding that. Nor does it
  // need to wait, since the host keeps memory until its work has finished.
  // A failure counts as complete: it is raised where its value is read.
  table.query_event = [](C_Device, C_Event event) {
    if (closed || !PyGILState_GetThisThreadState()) return C_SUCCESS;
    return host->wait_event(latest(event).get(), 0) == DSDK_TIMEOUT ? C_FAILED : C_SUCCESS;
  };
  table.synchronize_event = [](C_Device, C_Event event) {
    return closed ? C_SUCCESS : done(host->wait_event(latest(event).get(), UINT64_MAX));
  };
  table.stream_wait_event = [](C_Device device, C_Stream stream, C_Event event) {
    bridge_stream *waiting = stream ? ours(stream) : card_of(device).first_stream;
    return done(host->order_after(waiting, latest(event).get()));
  };
}

void serve_profiler(C_DeviceInterface &table) {
  table.profiler_initialize = [](C_Profiler, void **) { return C_SUCCESS; };
  table.profiler_prepare_tracing =
      table.profiler_finalize = [](C_Profiler, void *) { return C_SUCCESS; };
  table.profiler_start_tracing = [](C_Profiler, void *) {
    tell_tracer("start");
    return C_SUCCESS;
  };
  table.profiler_stop_tracing = [](C_Profiler, void *) {
    tell_tracer("stop");
    return C_SUCCESS;
  };
  table.profiler_collect_trace_data = [](C_Profiler collector, uint64_t, void *) {
    collect_trace(collector);
    return C_SUCCESS;
  };
}

// Reads (name, table's address, number of cards, default card), which `register` has left in sys.
bool read_offer() {
  PyObject *offer = PySys_GetObject("_device_sdk_paddle");
  unsigned long long address;
  const char *name;
  int count;
  if (!offer || !PyArg_ParseTuple(offer, "sKii", &name, &address, &count, &default_card)) {
    return false;
  }
  host = reinterpret_cast<const bridge_table *>(address);
  device_type = strdup(name);
  while (count--) cards.emplace_back();
  return true;
}

}  // namespace

void *allocate(int index, size_t bytes) {
  Card &card = card_at(index);
  // Paddle does not say for which stream. A cached block may still be in use on the first one.
  if (card.streams > 1) wait_or_fail(card.first_stream);
  void *address;
  check(host->push_stream(card.first_stream));
  dsdk_status status = host->allocate(card.device, bytes, &address);
  host->pop_stream(card.first_stream);
  check(status);
  return address;
}

}  // namespace shim

// Paddle calls this while it is being imported.
EXPORTED void InitPlugin(CustomRuntimeParams *params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  PyGILState_STATE state = PyGILState_Ensure();
  bool is_offered = shim::read_offer();
  PyErr_Clear();
  PyGILState_Release(state);
  if (!is_offered) return;
  params->device_type = const_cast<char *>(shim::device_type);
  params->sub_device_type = const_cast<char *>("device-sdk");
  shim::serve_devices(*params->interface);
  shim::serve_memory(*params->interface);
  shim::serve_copies(*params->interface);
  shim::serve_streams(*params->interface);
  shim::serve_events(*params->interface);
  shim::serve_profiler(*params->interface);
  shim::serve_collectives(*params->interface);
}

EXPORTED void dsdk_paddle_close() { shim::closed = true; }
