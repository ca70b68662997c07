/* What plugin.c needs from device.c, and the helpers that it offers. */
#pragma once

#include "device_sdk.h"

struct dsdk_plugin {
  const dsdk_host *host;
};

typedef struct {
  const char *name;
  uint32_t version;
  const void *table;
} extension;
extern const extension extensions[]; /* ends with a zeroed entry */

/* With no hardware, this returns DSDK_UNAVAILABLE and says how to get it. */
dsdk_status count_devices(const dsdk_config *config, uint32_t *count, dsdk_sink *sink);
/* Fills in an `info` of this header's size. */
void describe(uint32_t index, dsdk_device_info *info);
/* These are slots of dsdk_core_table. */
dsdk_status open_device(dsdk_plugin *plugin, uint32_t index, const dsdk_config *config,
                        dsdk_device **device, dsdk_sink *sink);
void close_device(dsdk_device *device);
dsdk_status allocate(dsdk_device *device, uint64_t bytes, dsdk_memory *memory, dsdk_sink *sink);
void deallocate(dsdk_device *device, dsdk_memory memory);
dsdk_status upload(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst, uint64_t dst_offset,
                   const void *src, uint64_t bytes, dsdk_sink *sink);
dsdk_status download(dsdk_device *device, dsdk_stream *stream, void *dst, dsdk_memory src,
                     uint64_t src_offset, uint64_t bytes, dsdk_sink *sink);

/* Zeroed host memory, or NULL. The host counts it, so conformance finds leaks. */
void *host_new(const dsdk_host *host, size_t bytes);
void host_delete(const dsdk_host *host, void *pointer);
/* Reads an option from 1 to `most`. If the user did not set it, `*value` stays. */
dsdk_status read_option(const dsdk_config *config, const char *key, long most, long *value,
                        dsdk_sink *sink);
