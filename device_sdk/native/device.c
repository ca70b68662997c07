/* Opening and closing a device, and its loss. */
#include <stdlib.h>

#include "internal.h"

dsdk_status host_describe(host_plugin *plugin, uint32_t index, dsdk_device_info *info,
                          host_error *error) {
  if (index >= plugin->device_count) {
    return host_fail(error, DSDK_INVALID_ARGUMENT, "the plugin has %u device%s",
                     plugin->device_count, plugin->device_count == 1 ? "" : "s");
  }
  *info = (dsdk_device_info){.size = sizeof *info};
  host_request request = {.name = CALL_DESCRIBE_DEVICE, .amount = index, .out = info};
  HOST_TRY(gate_call(plugin, &request, error));
  return check_device_info(info, error);
}

dsdk_status host_device_open(host_plugin *plugin, uint32_t index, const dsdk_config *config,
                             host_device **result, host_error *error) {
  dsdk_device_info info;
  HOST_TRY(host_describe(plugin, index, &info, error));
  if (plugin->devices[index]) return host_fail(error, DSDK_FAILED, "the device is already open");
  host_device *device = calloc(1, sizeof *device);
  if (!device) return host_fail(error, DSDK_OUT_OF_MEMORY, "no host memory is left");
  device->plugin = plugin;
  device->index = index;
  device->info = info;
  pthread_mutex_init(&device->lock, NULL);
  lock_init(&device->ledger.collecting);
  pthread_mutex_init(&device->profile.control, NULL);
  pthread_mutex_init(&device->profile.lock, NULL);

  host_request open = {
      .name = CALL_OPEN_DEVICE, .amount = index, .in = config, .out = &device->handle};
  host_stream *first;
  dsdk_status status = gate_call(plugin, &open, error);
  if (status == DSDK_OK && (status = stream_create(device, &first, error)) != DSDK_OK) {
    device_close(device);
  }
  if (status != DSDK_OK) {
    free(device);
    return status;
  }
  plugin->devices[index] = *result = device;
  return DSDK_OK;
}

void device_close(host_device *device) {
  for (host_resource *r = device->newest; r; r = r->older) resource_destroy(r);
  for (uint32_t i = 0; i < device->stream_count && device->streams[i]->bit; i++) {
    host_request destroy = {.name = CALL_DESTROY_STREAM, .stream = device->streams[i]->handle};
    device_call(device, &destroy, NULL);
  }
  device_call(device, &(host_request){.name = CALL_CLOSE_DEVICE}, NULL);
}

dsdk_status host_device_synchronize(host_device *device, host_error *error) {
  uint32_t count = device->stream_count;
  /* Let every stream finish before one's failure ends the call. */
  for (uint32_t i = 0; i < count; i++) {
    HOST_TRY(host_stream_finish(device->streams[i], HOST_FOR_EVER, error));
  }
  for (uint32_t i = 0; i < count; i++) {
    HOST_TRY(failures_report(device->streams[i], HOST_THIS_THREAD, error));
  }
  return DSDK_OK;
}

void device_lose(host_device *device, const char *cause) {
  if (device->lost) return;
  snprintf(device->loss, sizeof device->loss, "%.250s", cause ? cause : "");
  device->lost = true;
}

void device_mark_lost(host_device *device, const char *cause) {
  pthread_mutex_lock(&device->lock);
  device_lose(device, cause);
  pthread_mutex_unlock(&device->lock);
}

dsdk_status device_check(host_device *device, host_error *error) {
  if (!atomic_load_explicit(&device->lost, memory_order_acquire)) return DSDK_OK;
  return host_fail(error, DSDK_DEVICE_LOST, "%s", device->loss);
}
