/* The device and its memory. There are no streams, so every call is done when it returns. */
#include "runtime/device.h"

const dsdk_option_spec *const options[] = {
    &(dsdk_option_spec){.size = sizeof(dsdk_option_spec),
                        .per_device = 1,
                        .key = "memory_mib",
                        .help = "the simulated memory, in MiB (default 4096)"},
};

const extension extensions[] = {
    {DSDK_GRAPH_EXTENSION, DSDK_GRAPH_VERSION, &graph_table},
    {DSDK_SYMBOLIC_EXTENSION, DSDK_SYMBOLIC_VERSION, &symbolic_table},
    {0},
};

dsdk_status checked(ipu_result result, dsdk_sink *sink) {
  switch (result) {
    case IPU_SUCCESS: return DSDK_OK;
    case IPU_NO_MEMORY: return dsdk_fail(sink, DSDK_OUT_OF_MEMORY, "%s", ipu_describe(result));
    /* The host then compiles anew, in place of loading. */
    case IPU_BAD_IMAGE: return dsdk_fail(sink, DSDK_UNSUPPORTED, "%s", ipu_describe(result));
    default: return dsdk_fail(sink, DSDK_FAILED, "%s", ipu_describe(result));
  }
}

dsdk_status count_devices(const dsdk_config *config, uint32_t *count, dsdk_sink *sink) {
  *count = 1;
  return DSDK_OK;
}

void describe(uint32_t index, dsdk_device_info *info) {
  info->type = DSDK_DEVICE_SIMULATED;
  snprintf(info->name, sizeof info->name, "Simulated IPU");
  snprintf(info->driver_version, sizeof info->driver_version, IPU_DRIVER_VERSION);
  info->alignment = IPU_ALIGNMENT;
}

dsdk_status open_device(dsdk_plugin *plugin, uint32_t index, const dsdk_config *config,
                        dsdk_device **device, dsdk_sink *sink) {
  long mebibytes = 4096;
  dsdk_status status = read_option(config, "memory_mib", 65536, &mebibytes, sink);
  if (status != DSDK_OK) return status;
  if (!(*device = host_new(plugin->host, sizeof **device))) return checked(IPU_NO_RESOURCES, sink);
  (*device)->host = plugin->host;
  status = checked(ipu_attach((uint64_t)mebibytes << 20, &(*device)->chip), sink);
  if (status != DSDK_OK) host_delete(plugin->host, *device);
  return status;
}

void close_device(dsdk_device *device) {
  ipu_detach(device->chip);
  host_delete(device->host, device);
}

dsdk_status allocate(dsdk_device *device, uint64_t bytes, dsdk_memory *memory, dsdk_sink *sink) {
  return checked(ipu_alloc(device->chip, bytes, memory), sink);
}

void deallocate(dsdk_device *device, dsdk_memory memory) { ipu_free(device->chip, memory); }

dsdk_status upload(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst, uint64_t dst_offset,
                   const void *src, uint64_t bytes, dsdk_sink *sink) {
  ipu_write(device->chip, dst + dst_offset, src, bytes);
  return DSDK_OK;
}

dsdk_status download(dsdk_device *device, dsdk_stream *stream, void *dst, dsdk_memory src,
                     uint64_t src_offset, uint64_t bytes, dsdk_sink *sink) {
  ipu_read(device->chip, dst, src + src_offset, bytes);
  return DSDK_OK;
}
