// What the two halves of the shim share. device.cpp serves Paddle's device interface, and
// kernels.cpp its kernels.
#pragma once

#include <Python.h>

#include <atomic>
#include <deque>
#include <string>

extern "C" {
#include "bridge.h"
}

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace shim {

struct Card {
  PyObject *object;  // the Device
  bridge_device *device;
  bridge_stream *first_stream;       // the host's default stream, which is Paddle's too
  std::atomic<int> streams{0};       // how many Paddle holds
  std::atomic<int64_t> reserved{0};  // as Paddle was last told
};

inline const bridge_table *host;
inline std::deque<Card> cards;

// Paddle's static destructors run after Python and the plugin have gone.
inline std::atomic<bool> closed;

// Throws what Paddle turns into a Python exception. `code` is a common::ErrorCode.
[[noreturn]] void fail(int code, const std::string &text);
// The same for a call into the host, unless that succeeded.
void check(dsdk_status status);
// Changes one of Paddle's memory statistics.
void count(const char *statistic, int card, int64_t bytes);
// Memory that any of the card's streams may use at once.
void *allocate(int card, size_t bytes);

}  // namespace shim
