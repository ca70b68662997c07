/* Loading a plugin, the services that it is given, and its end. */
#include <dlfcn.h>
#include <stdlib.h>
#include <time.h>

#include "internal.h"

static atomic_uint fork_generation;
static _Atomic(host_plugin *) newest_plugin;

dsdk_status host_fail(host_error *error, dsdk_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error->text, HOST_TEXT, format, arguments);
  va_end(arguments);
  error->label = HOST_LABEL_NONE;
  error->queued = false;
  return status;
}

/* ---- Services ------------------------------------------------------------------------------ */

static void service_log(void *context, int32_t level, const char *message) {
  const char *wanted = getenv("DEVICE_SDK_LOG");
  int32_t threshold = !wanted                          ? DSDK_LOG_INFO
                      : strcmp(wanted, "debug") == 0   ? DSDK_LOG_DEBUG
                      : strcmp(wanted, "warning") == 0 ? DSDK_LOG_WARNING
                                                       : DSDK_LOG_INFO;
  if (level < threshold) return;
  const char *name = ((host_plugin *)context)->core.name;
  fprintf(stderr, "%s: %s%s\n", name, level >= DSDK_LOG_WARNING ? "warning: " : "", message);
}

static void *service_allocate(void *context, uint64_t bytes, uint64_t alignment) {
  void *pointer;
  if (posix_memalign(&pointer, alignment < 16 ? 16 : alignment, bytes ? bytes : 1)) return NULL;
  atomic_fetch_add(&((host_plugin *)context)->host_allocations, 1);
  return pointer;
}

static void service_deallocate(void *context, void *pointer) {
  if (pointer) atomic_fetch_sub(&((host_plugin *)context)->host_allocations, 1);
  free(pointer);
}

static void service_report_lost(void *context, uint32_t index, const char *message) {
  host_plugin *plugin = context;
  host_device *device = index < plugin->device_count ? plugin->devices[index] : NULL;
  if (device) device_mark_lost(device, message);
}

/* ---- Life cycle ---------------------------------------------------------------------------- */

dsdk_status host_open_library(const char *path, const dsdk_core_table **table, host_error *error) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return host_fail(error, DSDK_FAILED, "%s", dlerror());
  void *symbol = dlsym(library, "dsdk_plugin_entry");
  if (!symbol) return host_fail(error, DSDK_FAILED, "%s does not export dsdk_plugin_entry", path);
  const dsdk_core_table *(*entry)(void);
  memcpy(&entry, &symbol, sizeof entry);
  *table = entry();
  return *table ? DSDK_OK : host_fail(error, DSDK_FAILED, "dsdk_plugin_entry returned null");
}

static void note_fork(void) {
  fork_generation++;
  profile_note_fork();
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

dsdk_status host_plugin_new(const dsdk_core_table *table, host_plugin **result, host_error *error) {
  dsdk_core_table core;
  HOST_TRY(read_core(table, &core, error));
  host_plugin *plugin = calloc(1, sizeof *plugin);
  if (!plugin) return host_fail(error, DSDK_OUT_OF_MEMORY, "no host memory is left");
  plugin->core = core;
  plugin->services = (dsdk_host){
      .size = sizeof(dsdk_host),
      .abi_major = DSDK_ABI_MAJOR,
      .abi_minor = DSDK_ABI_MINOR,
      .context = plugin,
      .log = service_log,
      .allocate = service_allocate,
      .deallocate = service_deallocate,
      .report_device_lost = service_report_lost,
  };
  plugin->older = atomic_exchange(&newest_plugin, plugin);
  *result = plugin;
  return DSDK_OK;
}

static dsdk_status adopt_devices(host_plugin *plugin, uint32_t count, host_error *error) {
  if (count == 0) return host_fail(error, DSDK_UNAVAILABLE, "it found no device");
  if (count > HOST_MAX_DEVICES) {
    return host_fail(error, DSDK_FAILED, "it reports %u devices, and the limit is %d", count,
                     HOST_MAX_DEVICES);
  }
  HOST_TRY(read_extensions(plugin, error));
  plugin->devices = calloc(count, sizeof *plugin->devices);
  if (!plugin->devices) return host_fail(error, DSDK_OUT_OF_MEMORY, "no host memory is left");
  plugin->device_count = count;
  return DSDK_OK;
}

dsdk_status host_plugin_create(host_plugin *plugin, const dsdk_config *config, host_error *error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  if (plugin->created) return host_fail(error, DSDK_FAILED, "the plugin is already created");
  plugin->fork_generation = fork_generation;
  HOST_TRY(gate_open(plugin, error));

  uint32_t count = 0;
  host_request create = {.name = CALL_CREATE_PLUGIN, .in = config, .out = &count};
  dsdk_status status = gate_call(plugin, &create, error);
  if (status == DSDK_OK && (status = adopt_devices(plugin, count, error)) != DSDK_OK) {
    gate_call(plugin, &(host_request){.name = CALL_DESTROY_PLUGIN}, NULL);
  }
  plugin->created = status == DSDK_OK;
  if (!plugin->created) gate_close(plugin);
  return status;
}

dsdk_status host_enter(host_plugin *plugin, host_error *error) {
  if (!plugin->created) return host_fail(error, DSDK_FAILED, "the plugin is not created");
  if (plugin->fork_generation != atomic_load_explicit(&fork_generation, memory_order_relaxed)) {
    return host_fail(error, DSDK_FAILED,
                     "the plugin was loaded before this process was forked, and its threads and "
                     "driver state did not come along. Start processes with the \"spawn\" method, "
                     "or fork before using a device");
  }
  atomic_fetch_add(&plugin->users, 1);
  if (!plugin->closing) return DSDK_OK;
  host_leave(plugin);
  return host_fail(error, DSDK_FAILED, "the plugin has been shut down");
}

static bool is_mapped(host_device *device) {
  for (host_resource *r = device->newest; r; r = r->older) {
    if (r->mapped && r->references > 0) return true;
  }
  return false;
}

/* A collective whose library keeps no time-out would wait for a missing rank for ever. */
static dsdk_status drain(host_stream *stream, host_error *error) {
  host_device *device = stream->device;
  dsdk_status status = stream_close(stream, communicators_patience(device), error);
  if (status != DSDK_TIMEOUT) return status;
  communicators_abort(device);
  return stream_close(stream, HOST_FOR_EVER, error);
}

dsdk_status host_plugin_close(host_plugin *plugin, host_error *error) {
  if (!plugin->created || plugin->fork_generation != fork_generation) return DSDK_OK;
  if (atomic_exchange(&plugin->closing, true)) return DSDK_OK;
  while (plugin->users > 0) {
    nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    if (error->interrupted && error->interrupted(error)) return HOST_INTERRUPTED;
  }

  /* Only the first failure keeps its text. */
  host_error later = *error;
  dsdk_status first = DSDK_OK;
  bool mapped = false;
  for (uint32_t i = 0; i < plugin->device_count; i++) {
    host_device *device = plugin->devices[i];
    for (uint32_t s = 0; device && s < device->stream_count && device->streams[s]->bit; s++) {
      bool known = device->lost;
      dsdk_status status = drain(device->streams[s], first ? &later : error);
      if (status == HOST_INTERRUPTED || status == DSDK_CANCELLED) return status;
      if (!first && !known) first = status;
    }
    if (device) host_profile_stop(device, false, &later);
    mapped |= device && is_mapped(device);
  }
  if (mapped) return first; /* other code still points into device memory */

  for (uint32_t i = 0; i < plugin->device_count; i++) {
    if (plugin->devices[i]) device_close(plugin->devices[i]);
  }
  gate_call(plugin, &(host_request){.name = CALL_DESTROY_PLUGIN}, NULL);
  gate_close(plugin);
  return first;
}
