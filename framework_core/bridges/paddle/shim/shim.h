// What the parts of the shim share. device.cpp serves Paddle's device interface, kernels.cpp its
// kernels, and distributed.cpp its collectives.
#pragma once

#include <Python.h>

#include <atomic>
#include <deque>
#include <string>

extern "C" {
#include "bridge.h"
}

#define EXPORTED extern "C" __attribute__((visibility("default")))

struct C_DeviceInterface;
namespace phi {
class DeviceContext;
}

namespace shim {

struct Card {
  std::atomic<bool> is_open{false};  // the next four are set from then on
  PyObject *object;                  // the Device
  bridge_device *device;
  bridge_stream *first_stream;  // the host's default stream, which is Paddle's too
  std::string name;
  std::atomic<int> streams{0};                     // how many Paddle holds for kernels
  std::atomic<int64_t> allocated{0}, reserved{0};  // as Paddle was last told
};

inline const bridge_table *host;
inline const char *device_type;
inline std::deque<Card> cards;
inline int default_card;
inline thread_local int current_card = default_card;
// Whether the streams that this thread makes are a group's. A slot puts those behind the first.
inline thread_local bool is_for_collectives;

// Paddle's static destructors run after Python and the plugin have gone.
inline std::atomic<bool> closed;

// What a signal's handler has raised within a call of Paddle's, most often KeyboardInterrupt.
// Paddle cannot carry it, so it waits here until that call has ended.
inline thread_local PyObject *interruption;
// Runs Python's signal handlers, and says whether there is an interruption.
int is_interrupted();

// Throws what Paddle turns into a Python exception. `code` is a common::ErrorCode.
[[noreturn]] void fail(int code, const std::string &text);
// The same for a call into the host, unless that succeeded.
void check(dsdk_status status);
// Opens the card on first use, so that a broken one fails only those who ask for it.
Card &card_at(int index);
// The address to use for a copy, once the recorded kernels that it must follow have been queued.
void *settled(const void *address, bool writes);
// For Paddle's profiler. `method` is start or stop, and `collector` is a C_Profiler.
void tell_tracer(const char *method);
void collect_trace(void *collector);
// Fills in a phi::DeviceProp.
void describe_card(int index, void *properties);
// Tells Paddle how much memory the host has taken from the plugin.
void count_reserved(int card);
// Memory that any of the card's streams may use at once.
void *allocate(int card, size_t bytes);
// Fills in the slots of collectives.
void serve_collectives(C_DeviceInterface &table);
// The group that Paddle has chosen for a kernel. The reference is borrowed.
PyObject *group_of(const phi::DeviceContext &context);

}  // namespace shim
