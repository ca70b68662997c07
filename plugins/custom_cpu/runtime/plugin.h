/* The state of a plugin and of its devices. There is no other, so plugins can coexist. */
#pragma once

#include <stdatomic.h>

#include "device_sdk.h"
#include "kernels/simd/path.h"
#include "runtime/packed.h"
#include "runtime/pool.h"
#include "runtime/stream.h"
#include "runtime/trace.h"

struct dsdk_plugin {
  const dsdk_host *host;
  simd_path simd;
  thread_pool *pool;
  dsdk_kernel_table *kernels;
};

/* Devices share the plugin's threads. Each has a memory budget of its own. */
struct dsdk_device {
  const dsdk_host *host;
  const simd_path *simd;
  thread_pool *pool;
  uint64_t capacity, packing_limit;
  _Atomic uint64_t allocated; /* with the packed copies */
  _Atomic uint64_t imported;  /* which is outside the budget */
  packed_store packed;
  tracer tracer;
  failure_list failures;
};
