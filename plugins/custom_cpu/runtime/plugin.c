/* The entry point and the core table: start reading here. */
#include "runtime/plugin.h"

#include "collectives/collectives.h"
#include "graph/compiler.h"
#include "kernels/registry.h"
#include "runtime/host.h"
#include "runtime/memory.h"
#include "runtime/options.h"
#include "runtime/stream.h"

static void destroy_plugin(dsdk_plugin *plugin) {
  if (plugin->pool) pool_destroy(plugin->pool);
  host_free(plugin->host, plugin->kernels);
  host_free(plugin->host, plugin);
}

static dsdk_status create_plugin(const dsdk_host *host, const dsdk_config *config,
                                 dsdk_plugin **plugin, uint32_t *device_count, dsdk_sink *sink) {
  options chosen;
  TRY(options_parse(config, &chosen, sink));

  dsdk_plugin *self = host_allocate(host, sizeof *self);
  if (!self) return out_of_host_memory(sink);
  *self = (dsdk_plugin){.host = host, .simd = chosen.simd, .kernels = kernel_table_create(host)};
  dsdk_status status = self->kernels ? pool_create(host, (int)chosen.threads, &self->pool, sink)
                                     : out_of_host_memory(sink);
  if (status != DSDK_OK) {
    destroy_plugin(self);
    return status;
  }
  *plugin = self;
  *device_count = (uint32_t)chosen.devices;
  return DSDK_OK;
}

static dsdk_status describe_device(dsdk_plugin *plugin, uint32_t index, dsdk_device_info *info,
                                   dsdk_sink *sink) {
  dsdk_device_info ours = {.size = sizeof ours,
                           .type = DSDK_DEVICE_CPU,
                           .driver_version = PLUGIN_VERSION,
                           .uuid = "custom_cpu",
                           .alignment = CACHE_LINE};
  ours.uuid[sizeof ours.uuid - 1] = (uint8_t)index;
  int threads = pool_threads(plugin->pool);
  snprintf(ours.name, sizeof ours.name, "CPU (%s, %d thread%s)", plugin->simd.name, threads,
           threads == 1 ? "" : "s");
  dsdk_write_struct(info, &ours);
  return DSDK_OK;
}

static dsdk_status open_device(dsdk_plugin *plugin, uint32_t index, const dsdk_config *config,
                               dsdk_device **device, dsdk_sink *sink) {
  options chosen;
  TRY(options_parse(config, &chosen, sink));

  dsdk_device *self = host_allocate(plugin->host, sizeof *self);
  if (!self) return out_of_host_memory(sink);
  self->host = plugin->host;
  self->simd = &plugin->simd;
  self->pool = plugin->pool;
  self->capacity = chosen.memory_limit;
  self->packing_limit = chosen.packing_limit;
  packed_init(&self->packed);
  tracer_init(&self->tracer, self->host);
  failures_init(&self->failures);
  *device = self;
  return DSDK_OK;
}

static void close_device(dsdk_device *device) {
  failures_destroy(device);
  tracer_destroy(&device->tracer);
  packed_destroy(&device->packed);
  host_free(device->host, device);
}

static const void *get_extension(dsdk_plugin *plugin, const char *name, uint32_t version) {
  const struct {
    const char *name;
    uint32_t version;
    const void *table;
  } extensions[] = {
      {DSDK_MEMORY_EXTENSION, DSDK_MEMORY_VERSION, &memory_table},
      {DSDK_STREAM_EXTENSION, DSDK_STREAM_VERSION, &stream_table},
      {DSDK_KERNEL_EXTENSION, DSDK_KERNEL_VERSION, plugin->kernels},
      {DSDK_GRAPH_EXTENSION, DSDK_GRAPH_VERSION, &graph_table},
      {DSDK_SYMBOLIC_EXTENSION, DSDK_SYMBOLIC_VERSION, &symbolic_table},
      {DSDK_PROFILER_EXTENSION, DSDK_PROFILER_VERSION, &profiler_table},
      {DSDK_COLLECTIVE_EXTENSION, DSDK_COLLECTIVE_VERSION, &collective_table},
  };
  for (size_t i = 0; i < sizeof extensions / sizeof *extensions; i++) {
    if (strcmp(name, extensions[i].name) == 0 && version == extensions[i].version) {
      return extensions[i].table;
    }
  }
  return NULL;
}

const dsdk_core_table *dsdk_plugin_entry(void) {
  static const dsdk_core_table table = {
      .size = sizeof table,
      .abi_major = DSDK_ABI_MAJOR,
      .abi_minor = DSDK_ABI_MINOR,
      .name = "custom_cpu",
      .version = PLUGIN_VERSION,
      .threading = DSDK_THREADING_CONCURRENT,
      .option_count = OPTION_COUNT,
      .options = option_specs,
      .create_plugin = create_plugin,
      .destroy_plugin = destroy_plugin,
      .describe_device = describe_device,
      .open_device = open_device,
      .close_device = close_device,
      .allocate = memory_allocate,
      .deallocate = memory_deallocate,
      .upload = memory_upload,
      .download = memory_download,
      .get_extension = get_extension,
  };
  return &table;
}
