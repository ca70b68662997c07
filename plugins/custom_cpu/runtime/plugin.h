/* The state of a plugin and of its devices. There is no other, so plugins can coexist. */
#ifndef RUNTIME_PLUGIN_H
#define RUNTIME_PLUGIN_H

#include <stdatomic.h>

#include "device_sdk.h"
#include "runtime/pool.h"
#include "runtime/trace.h"

typedef struct simd_path simd_path;

struct dsdk_plugin {
  const dsdk_host *host;
  const simd_path *simd;
  thread_pool *pool;
  dsdk_kernel_table *kernels;
};

/* Devices share the plugin's threads. Each has a memory budget of its own. */
struct dsdk_device {
  const dsdk_host *host;
  const simd_path *simd;
  thread_pool *pool;
  uint64_t capacity;
  _Atomic uint64_t allocated, packed_bytes; /* the first includes the second */
  pthread_mutex_t packing;                  /* held while a constant is packed */
  tracer tracer;
};

#endif
