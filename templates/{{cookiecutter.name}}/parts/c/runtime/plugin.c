/* The entry point and the core table. The calls of the driver are in device.c. */
#include <stdlib.h>

#include "identity.h"
#include "runtime/device.h"

void *host_new(const dsdk_host *host, size_t bytes) {
  void *pointer = host->allocate(host->context, bytes, _Alignof(max_align_t));
  return pointer ? memset(pointer, 0, bytes) : NULL;
}

void host_delete(const dsdk_host *host, void *pointer) {
  if (pointer) host->deallocate(host->context, pointer);
}

dsdk_status read_option(const dsdk_config *config, const char *key, long most, long *value,
                        dsdk_sink *sink) {
  const char *text = dsdk_find_option(config, key, NULL);
  if (!text) return DSDK_OK;
  char *end;
  *value = strtol(text, &end, 10);
  if (!*end && *value >= 1 && *value <= most) return DSDK_OK;
  return dsdk_fail(sink, DSDK_INVALID_ARGUMENT, "%s must be 1 to %ld, not \"%s\"", key, most, text);
}

static dsdk_status create_plugin(const dsdk_host *host, const dsdk_config *config,
                                 dsdk_plugin **plugin, uint32_t *device_count, dsdk_sink *sink) {
  dsdk_status status = count_devices(config, device_count, sink);
  if (status != DSDK_OK) return status;
  if (!(*plugin = host_new(host, sizeof **plugin)))
    return dsdk_fail(sink, DSDK_FAILED, "no memory");
  (*plugin)->host = host;
  return DSDK_OK;
}

static void destroy_plugin(dsdk_plugin *plugin) { host_delete(plugin->host, plugin); }

static dsdk_status describe_device(dsdk_plugin *plugin, uint32_t index, dsdk_device_info *info,
                                   dsdk_sink *sink) {
  dsdk_device_info ours = {.size = sizeof ours};
  /* A stand-in: with a real card, `describe` puts its serial number here. */
  snprintf((char *)ours.uuid, sizeof ours.uuid, "%02x%.13s", index & 0xFF, PLUGIN_NAME);
  describe(index, &ours);
  dsdk_write_struct(info, &ours); /* the host's struct may be smaller or larger */
  return DSDK_OK;
}

static const void *get_extension(dsdk_plugin *plugin, const char *name, uint32_t version) {
  for (const extension *each = extensions; each->name; each++) {
    if (strcmp(name, each->name) == 0 && version == each->version) return each->table;
  }
  return NULL;
}

const dsdk_core_table *dsdk_plugin_entry(void) {
  static const dsdk_core_table table = {
      .size = sizeof table,
      .abi_major = DSDK_ABI_MAJOR,
      .abi_minor = DSDK_ABI_MINOR,
      .name = PLUGIN_NAME,
      .version = PLUGIN_VERSION,
      .threading = THREADING,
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
