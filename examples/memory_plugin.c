/* A complete plugin with memory and no kernel: every model runs on it, through host fallback.
 *
 *   cc -shared -fPIC -Idevice_sdk/include examples/memory_plugin.c -o libram.so
 *   device-sdk check ./libram.so
 */
#include <stdlib.h>

#include "device_sdk.h"

#define MAX_ALLOCATION (UINT64_C(1) << 32)

/* Host memory stands in for the device's, so a handle is a pointer and there is no other state. */
static char *pointer_of(dsdk_memory memory) { return (char *)(uintptr_t)memory; }

static dsdk_status create_plugin(const dsdk_host *host, const dsdk_config *config,
                                 dsdk_plugin **plugin, uint32_t *device_count, dsdk_sink *sink) {
  *device_count = 1;
  return DSDK_OK;
}

static void destroy_plugin(dsdk_plugin *plugin) {}

static dsdk_status describe_device(dsdk_plugin *plugin, uint32_t index, dsdk_device_info *info,
                                   dsdk_sink *sink) {
  static const dsdk_device_info ours = {
      .size = sizeof ours,
      .type = DSDK_DEVICE_SIMULATED,
      .name = "Host memory",
      .driver_version = "none",
      .uuid = "ram in C",
      .alignment = _Alignof(max_align_t),
      .max_allocation = MAX_ALLOCATION,
  };
  dsdk_write_struct(info, &ours);
  return DSDK_OK;
}

static dsdk_status open_device(dsdk_plugin *plugin, uint32_t index, const dsdk_config *config,
                               dsdk_device **device, dsdk_sink *sink) {
  *device = NULL;
  return DSDK_OK;
}

static void close_device(dsdk_device *device) {}

static dsdk_status allocate(dsdk_device *device, uint64_t bytes, dsdk_memory *memory,
                            dsdk_sink *sink) {
  void *pointer = bytes <= MAX_ALLOCATION ? malloc(bytes) : NULL;
  if (!pointer) return dsdk_fail(sink, DSDK_OUT_OF_MEMORY, "the memory is full");
  *memory = (uintptr_t)pointer;
  return DSDK_OK;
}

static void deallocate(dsdk_device *device, dsdk_memory memory) { free(pointer_of(memory)); }

static dsdk_status upload(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                          uint64_t dst_offset, const void *src, uint64_t bytes, dsdk_sink *sink) {
  memcpy(pointer_of(dst) + dst_offset, src, bytes);
  return DSDK_OK;
}

static dsdk_status download(dsdk_device *device, dsdk_stream *stream, void *dst, dsdk_memory src,
                            uint64_t src_offset, uint64_t bytes, dsdk_sink *sink) {
  memcpy(dst, pointer_of(src) + src_offset, bytes);
  return DSDK_OK;
}

const dsdk_core_table *dsdk_plugin_entry(void) {
  static const dsdk_core_table table = {
      .size = sizeof table,
      .abi_major = DSDK_ABI_MAJOR,
      .abi_minor = DSDK_ABI_MINOR,
      .name = "ram",
      .version = "1.0",
      .create_plugin = create_plugin,
      .destroy_plugin = destroy_plugin,
      .describe_device = describe_device,
      .open_device = open_device,
      .close_device = close_device,
      .allocate = allocate,
      .deallocate = deallocate,
      .upload = upload,
      .download = download,
  };
  return &table;
}
