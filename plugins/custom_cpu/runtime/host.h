/* Statuses, and host memory for the plugin's own objects. The host counts that, so leaks are seen.
 */
#pragma once

#include "device_sdk.h"

#define CACHE_LINE 64

/* Returns a failure from the calling function, which must have nothing to clean up. */
#define TRY(call)                           \
  do {                                      \
    dsdk_status status_ = (call);           \
    if (status_ != DSDK_OK) return status_; \
  } while (0)

/* Zeroed memory, or NULL. */
static inline void *host_allocate(const dsdk_host *host, size_t bytes) {
  void *pointer = host->allocate(host->context, bytes, _Alignof(max_align_t));
  return pointer ? memset(pointer, 0, bytes) : NULL;
}

static inline void host_free(const dsdk_host *host, void *pointer) {
  if (pointer) host->deallocate(host->context, pointer);
}

static inline dsdk_status out_of_host_memory(dsdk_sink *sink) {
  return dsdk_fail(sink, DSDK_OUT_OF_MEMORY, "the host is out of memory");
}
