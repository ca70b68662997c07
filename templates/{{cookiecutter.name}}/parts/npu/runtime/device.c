/* The device and its memory. */
#include "runtime/device.h"

#include "kernels/registry.h"

const dsdk_option_spec *const options[] = {
    &(dsdk_option_spec){.size = sizeof(dsdk_option_spec),
                        .per_device = 1,
                        .key = "memory_mib",
                        .help = "the simulated memory, in MiB (default 2048)"},
};

dsdk_status checked(npu_result result, dsdk_sink *sink) {
  if (result == NPU_SUCCESS) return DSDK_OK;
  if (result == NPU_NOT_READY) return DSDK_TIMEOUT;
  dsdk_status status = result == NPU_NO_MEMORY ? DSDK_OUT_OF_MEMORY : DSDK_FAILED;
  return dsdk_fail(sink, status, "%s", npu_describe(result));
}

dsdk_status count_devices(const dsdk_config *config, uint32_t *count, dsdk_sink *sink) {
  *count = 1;
  return DSDK_OK;
}

void describe(uint32_t index, dsdk_device_info *info) {
  info->type = DSDK_DEVICE_SIMULATED;
  snprintf(info->name, sizeof info->name, "Simulated NPU");
  snprintf(info->driver_version, sizeof info->driver_version, NPU_DRIVER_VERSION);
  info->alignment = NPU_ALIGNMENT;
  info->max_allocation = NPU_MAX_ALLOCATION;
}

dsdk_status open_device(dsdk_plugin *plugin, uint32_t index, const dsdk_config *config,
                        dsdk_device **device, dsdk_sink *sink) {
  long mebibytes = 2048;
  dsdk_status status = read_option(config, "memory_mib", 65536, &mebibytes, sink);
  if (status != DSDK_OK) return status;
  if (!(*device = host_new(plugin->host, sizeof **device))) return checked(NPU_NO_RESOURCES, sink);
  (*device)->host = plugin->host;
  status = checked(npu_open((uint64_t)mebibytes << 20, &(*device)->context), sink);
  if (status != DSDK_OK) host_delete(plugin->host, *device);
  return status;
}

void close_device(dsdk_device *device) {
  npu_close(device->context);
  host_delete(device->host, device);
}

dsdk_status allocate(dsdk_device *device, uint64_t bytes, dsdk_memory *memory, dsdk_sink *sink) {
  return checked(npu_alloc(device->context, bytes, memory), sink);
}

void deallocate(dsdk_device *device, dsdk_memory memory) { npu_free(device->context, memory); }

dsdk_status upload(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst, uint64_t dst_offset,
                   const void *src, uint64_t bytes, dsdk_sink *sink) {
  return queued(device, stream, npu_write(device->context, dst + dst_offset, src, bytes), sink);
}

dsdk_status download(dsdk_device *device, dsdk_stream *stream, void *dst, dsdk_memory src,
                     uint64_t src_offset, uint64_t bytes, dsdk_sink *sink) {
  return queued(device, stream, npu_read(device->context, dst, src + src_offset, bytes), sink);
}

static dsdk_status statistics(dsdk_device *device, uint64_t *free_bytes, uint64_t *total_bytes,
                              dsdk_sink *sink) {
  npu_memory_info(device->context, free_bytes, total_bytes);
  return DSDK_OK;
}

static const dsdk_memory_table memory_table = {.size = sizeof memory_table,
                                               .statistics = statistics};

const extension extensions[] = {
    {DSDK_MEMORY_EXTENSION, DSDK_MEMORY_VERSION, &memory_table},
    {DSDK_STREAM_EXTENSION, DSDK_STREAM_VERSION, &stream_table},
    {DSDK_KERNEL_EXTENSION, DSDK_KERNEL_VERSION, &kernel_table},
    {DSDK_OP_EXTENSION, DSDK_OP_VERSION, &op_table},
    {0},
};
