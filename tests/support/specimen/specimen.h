/* A sound plugin with two devices, real streams and a few strided kernels. It is slow and plain,
 * so that one small edit gives it one real bug. */
#ifndef SPECIMEN_H
#define SPECIMEN_H

#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "device_sdk.h"

struct dsdk_device {
  const dsdk_host *host;
  uint64_t key; /* handles are pointers in a code of the device's own */
};

typedef dsdk_status (*work)(void *arguments);

/* Runs `function` in its turn, on a copy of `arguments`. */
dsdk_status enqueue(dsdk_stream *stream, work function, const void *arguments, size_t size,
                    dsdk_sink *sink);

static inline char *address(const dsdk_device *device, dsdk_memory memory, uint64_t offset) {
  return (char *)(uintptr_t)(memory ^ device->key) + offset;
}

extern const dsdk_stream_table stream_table;
const dsdk_kernel_table *kernel_table(void);

#endif
