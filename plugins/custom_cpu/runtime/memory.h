/* Device memory, which here is ordinary memory. */
#pragma once

#include <stdbool.h>
#include <sys/queue.h>

#include "device_sdk.h"

typedef struct packed_copy packed_copy;

/* What a dsdk_memory handle points to. */
typedef struct allocation {
  char *data;
  uint64_t bytes;
  void (*release)(void *owner); /* with `owner`, for imported memory */
  void *owner;
  bool imported;
  packed_copy *_Atomic copies; /* see packed.h */
  LIST_ENTRY(allocation) constants;
} allocation;

static inline allocation *allocation_of(dsdk_memory memory) {
  return (allocation *)(uintptr_t)memory;
}

static inline char *memory_address(dsdk_memory memory, uint64_t offset) {
  return allocation_of(memory)->data + offset;
}

/* Memory that counts against the device's budget, or NULL. */
char *memory_take(dsdk_device *device, uint64_t bytes);
void memory_give_back(dsdk_device *device, char *data, uint64_t bytes);

extern const dsdk_memory_table memory_table;

/* The core table's share. */
dsdk_status memory_allocate(dsdk_device *device, uint64_t bytes, dsdk_memory *memory,
                            dsdk_sink *sink);
void memory_deallocate(dsdk_device *device, dsdk_memory memory);
dsdk_status memory_upload(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                          uint64_t dst_offset, const void *src, uint64_t bytes, dsdk_sink *sink);
dsdk_status memory_download(dsdk_device *device, dsdk_stream *stream, void *dst, dsdk_memory src,
                            uint64_t src_offset, uint64_t bytes, dsdk_sink *sink);
