/* The cards, and what they offer. */
#include "runtime/device.h"

#include "kernels/registry.h"

const dsdk_option_spec *const options[] = {
    &(dsdk_option_spec){.size = sizeof(dsdk_option_spec),
                        .key = "cards",
                        .help = "the number of simulated cards (default 2)"},
};

const extension extensions[] = {
    {DSDK_MEMORY_EXTENSION, DSDK_MEMORY_VERSION, &memory_table},
    {DSDK_STREAM_EXTENSION, DSDK_STREAM_VERSION, &stream_table},
    {DSDK_KERNEL_EXTENSION, DSDK_KERNEL_VERSION, &kernel_table},
    {DSDK_OP_EXTENSION, DSDK_OP_VERSION, &op_table},
    {DSDK_PROFILER_EXTENSION, DSDK_PROFILER_VERSION, &profiler_table},
    {DSDK_COLLECTIVE_EXTENSION, DSDK_COLLECTIVE_VERSION, &collective_table},
    {0},
};

dsdk_status checked(mlu_result result, dsdk_sink *sink) {
  switch (result) {
    case MLU_SUCCESS: return DSDK_OK;
    case MLU_NOT_READY: return DSDK_TIMEOUT;
    case MLU_NO_MEMORY: return dsdk_fail(sink, DSDK_OUT_OF_MEMORY, "%s", mlu_describe(result));
    case MLU_BAD_INDEX: return dsdk_fail(sink, DSDK_INDEX_ERROR, "%s", mlu_describe(result));
    default: return dsdk_fail(sink, DSDK_FAILED, "%s", mlu_describe(result));
  }
}

dsdk_status count_devices(const dsdk_config *config, uint32_t *count, dsdk_sink *sink) {
  long cards = 2;
  dsdk_status status = read_option(config, "cards", MLU_MAX_CARDS, &cards, sink);
  if (status == DSDK_OK) *count = (uint32_t)cards;
  return status;
}

void describe(uint32_t index, dsdk_device_info *info) {
  info->type = DSDK_DEVICE_SIMULATED;
  snprintf(info->name, sizeof info->name, "Simulated MLU, card %u", index);
  snprintf(info->driver_version, sizeof info->driver_version, MLU_DRIVER_VERSION);
  info->alignment = MLU_ALIGNMENT;
}

dsdk_status open_device(dsdk_plugin *plugin, uint32_t index, const dsdk_config *config,
                        dsdk_device **device, dsdk_sink *sink) {
  if (!(*device = host_new(plugin->host, sizeof **device))) return checked(MLU_NO_RESOURCES, sink);
  (*device)->host = plugin->host;
  dsdk_status status = checked(mlu_open(index, &(*device)->card), sink);
  if (status != DSDK_OK) host_delete(plugin->host, *device);
  return status;
}

void close_device(dsdk_device *device) {
  mlu_close(device->card);
  host_delete(device->host, device);
}
