/* The core table: devices and their memory. */
#include <stdlib.h>

#include "kernels/kernels.h"
#include "runtime/runtime.h"

#define PLUGIN_NAME "{{cookiecutter.name}}"

struct dsdk_plugin {
  const dsdk_host *host;
};

dsdk_status checked(npu_result result, dsdk_sink *sink) {
  if (result == NPU_SUCCESS) return DSDK_OK;
  dsdk_status status = result == NPU_NOT_READY   ? DSDK_TIMEOUT
                       : result == NPU_NO_MEMORY ? DSDK_OUT_OF_MEMORY
                                                 : DSDK_FAILED;
  return dsdk_fail(sink, status, "%s", npu_describe(result));
}

static dsdk_status create_plugin(const dsdk_host *host, const dsdk_config *config,
                                 dsdk_plugin **plugin, uint32_t *device_count, dsdk_sink *sink) {
  /* With a real driver, count the cards here, and return DSDK_UNAVAILABLE if there is none. */
  *device_count = 1;
  *plugin = host->allocate(host->context, sizeof **plugin, _Alignof(dsdk_plugin));
  if (!*plugin) return checked(NPU_NO_RESOURCES, sink);
  (*plugin)->host = host;
  return DSDK_OK;
}

static void destroy_plugin(dsdk_plugin *plugin) {
  plugin->host->deallocate(plugin->host->context, plugin);
}

static dsdk_status describe_device(dsdk_plugin *plugin, uint32_t index, dsdk_device_info *info,
                                   dsdk_sink *sink) {
  dsdk_device_info ours = {
      .size = sizeof ours,
      .type = DSDK_DEVICE_SIMULATED,
      .name = "Simulated NPU",
      .driver_version = NPU_DRIVER_VERSION,
      .alignment = NPU_ALIGNMENT,
  };
  /* A real card has a serial number to put here. */
  snprintf((char *)ours.uuid, sizeof ours.uuid, "%02x%.13s", index & 0xFF, PLUGIN_NAME);
  dsdk_write_struct(info, &ours);
  return DSDK_OK;
}

static dsdk_status open_device(dsdk_plugin *plugin, uint32_t index, const dsdk_config *config,
                               dsdk_device **device, dsdk_sink *sink) {
  const char *text = dsdk_find_option(config, "memory_mib", "4096");
  char *end;
  long mebibytes = strtol(text, &end, 10);
  if (*end || mebibytes < 1 || mebibytes > 65536) {
    return dsdk_fail(sink, DSDK_INVALID_ARGUMENT, "memory_mib must be 1 to 65536, not \"%s\"",
                     text);
  }
  dsdk_device ours = {.host = plugin->host};
  npu_result result = npu_open((uint64_t)mebibytes << 20, &ours.context);
  if (result != NPU_SUCCESS) return checked(result, sink);
  *device = ours.host->allocate(ours.host->context, sizeof ours, _Alignof(dsdk_device));
  if (!*device) {
    npu_close(ours.context);
    return checked(NPU_NO_RESOURCES, sink);
  }
  **device = ours;
  return DSDK_OK;
}

static void close_device(dsdk_device *device) {
  npu_close(device->context);
  device->host->deallocate(device->host->context, device);
}

static dsdk_status allocate(dsdk_device *device, uint64_t bytes, dsdk_memory *memory,
                            dsdk_sink *sink) {
  return checked(npu_alloc(device->context, bytes, memory), sink);
}

static void deallocate(dsdk_device *device, dsdk_memory memory) {
  npu_free(device->context, memory);
}

static dsdk_status upload(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                          uint64_t dst_offset, const void *src, uint64_t bytes, dsdk_sink *sink) {
  return queued(device, stream, npu_write(device->context, dst + dst_offset, src, bytes), sink);
}

static dsdk_status download(dsdk_device *device, dsdk_stream *stream, void *dst, dsdk_memory src,
                            uint64_t src_offset, uint64_t bytes, dsdk_sink *sink) {
  return queued(device, stream, npu_read(device->context, dst, src + src_offset, bytes), sink);
}

static const void *get_extension(dsdk_plugin *plugin, const char *name, uint32_t version) {
  if (strcmp(name, DSDK_STREAM_EXTENSION) == 0 && version == DSDK_STREAM_VERSION) {
    return &stream_table;
  }
  if (strcmp(name, DSDK_KERNEL_EXTENSION) == 0 && version == DSDK_KERNEL_VERSION) {
    return kernel_table();
  }
  return NULL;
}

static const dsdk_option_spec memory_option = {
    .size = sizeof memory_option,
    .per_device = 1,
    .key = "memory_mib",
    .help = "the simulated memory, in MiB (default 4096)",
};
static const dsdk_option_spec *const options[] = {&memory_option};

const dsdk_core_table *dsdk_plugin_entry(void) {
  static const dsdk_core_table table = {
      .size = sizeof table,
      .abi_major = DSDK_ABI_MAJOR,
      .abi_minor = DSDK_ABI_MINOR,
      .name = PLUGIN_NAME,
      .version = "0.1.0",
      .threading = DSDK_THREADING_SERIALISED,
      .option_count = sizeof options / sizeof *options,
      .options = options,
      .create_plugin = create_plugin,
      .destroy_plugin = destroy_plugin,
      .describe_device = describe_device,
      .open_device = open_device,
      .close_device = close_device,
      .allocate = allocate,
      .deallocate = deallocate,
      .upload = upload,
      .download = download,
      .get_extension = get_extension,
  };
  return &table;
}
