/* Devices and memory. */
#include "specimen.h"

struct dsdk_plugin {
  const dsdk_host *host;
  bool has_kernels, has_compiler;
};

/* Host memory that is on loan. */
typedef struct import {
  struct import *next;
  void *pointer, *owner;
  void (*release)(void *);
} import;
static import *imports;
static pthread_mutex_t imports_lock = PTHREAD_MUTEX_INITIALIZER;

static dsdk_status create_plugin(const dsdk_host *host, const dsdk_config *config,
                                 dsdk_plugin **plugin, uint32_t *count, dsdk_sink *sink) {
  *plugin = host->allocate(host->context, sizeof **plugin, 8);
  (*plugin)->host = host;
  const char *compiler = dsdk_find_option(config, "compiler", "no");
  (*plugin)->has_kernels = strcmp(compiler, "only") != 0;
  (*plugin)->has_compiler = strcmp(compiler, "no") != 0;
  *count = 2;
  return DSDK_OK;
}

static void destroy_plugin(dsdk_plugin *plugin) {
  plugin->host->deallocate(plugin->host->context, plugin);
}

static dsdk_status describe_device(dsdk_plugin *plugin, uint32_t index, dsdk_device_info *info,
                                   dsdk_sink *sink) {
  dsdk_device_info ours = {.size = sizeof ours, .type = DSDK_DEVICE_SIMULATED, .alignment = 64};
  strcpy(ours.name, "Specimen");
  strcpy(ours.driver_version, "1");
  ours.uuid[0] = (uint8_t)(index + 1);
  dsdk_write_struct(info, &ours);
  return DSDK_OK;
}

static dsdk_status open_device(dsdk_plugin *plugin, uint32_t index, const dsdk_config *config,
                               dsdk_device **device, dsdk_sink *sink) {
  *device = plugin->host->allocate(plugin->host->context, sizeof **device, 8);
  **device = (dsdk_device){.host = plugin->host, .key = (uint64_t)(index + 1) << 53};
  return DSDK_OK;
}

static void close_device(dsdk_device *device) {
  trace_forget(device);
  device->host->deallocate(device->host->context, device);
}

static dsdk_status allocate(dsdk_device *device, uint64_t bytes, dsdk_memory *memory,
                            dsdk_sink *sink) {
  void *pointer;
  if (bytes >> 40 || posix_memalign(&pointer, 64, bytes)) {
    return dsdk_fail(sink, DSDK_OUT_OF_MEMORY, "the specimen has no room for that much");
  }
  *memory = (uintptr_t)pointer ^ device->key;
  return DSDK_OK;
}

static void deallocate(dsdk_device *device, dsdk_memory memory) {
  void *pointer = address(device, memory, 0);
  pthread_mutex_lock(&imports_lock);
  import **link = &imports;
  while (*link && (*link)->pointer != pointer) link = &(*link)->next;
  import *found = *link;
  if (found) *link = found->next;
  pthread_mutex_unlock(&imports_lock);
  if (found) found->release(found->owner);
  free(found ? found : pointer);
}

typedef struct {
  void *dst;
  const void *src; /* NULL to fill */
  uint64_t bytes;
  uint8_t value;
} move;

dsdk_status run_move(void *arguments) {
  move *m = arguments;
  m->src ? memcpy(m->dst, m->src, m->bytes) : memset(m->dst, m->value, m->bytes);
  return DSDK_OK;
}

static dsdk_status upload(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                          uint64_t offset, const void *src, uint64_t bytes, dsdk_sink *sink) {
  move up = {.dst = address(device, dst, offset), .src = src, .bytes = bytes};
  return enqueue(stream, run_move, &up, sizeof up, sink);
}

static dsdk_status download(dsdk_device *device, dsdk_stream *stream, void *dst, dsdk_memory src,
                            uint64_t offset, uint64_t bytes, dsdk_sink *sink) {
  move down = {.dst = dst, .src = address(device, src, offset), .bytes = bytes};
  return enqueue(stream, run_move, &down, sizeof down, sink);
}

static dsdk_status copy_peer(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                             uint64_t dst_offset, dsdk_device *peer, dsdk_memory src,
                             uint64_t src_offset, uint64_t bytes, dsdk_sink *sink) {
  move across = {address(device, dst, dst_offset), address(peer, src, src_offset), bytes, 0};
  return enqueue(stream, run_move, &across, sizeof across, sink);
}

static dsdk_status copy(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                        uint64_t dst_offset, dsdk_memory src, uint64_t src_offset, uint64_t bytes,
                        dsdk_sink *sink) {
  return copy_peer(device, stream, dst, dst_offset, device, src, src_offset, bytes, sink);
}

static dsdk_status fill(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst, uint64_t start,
                        uint8_t value, uint64_t bytes, dsdk_sink *sink) {
  move set = {.dst = address(device, dst, start), .bytes = bytes, .value = value};
  return enqueue(stream, run_move, &set, sizeof set, sink);
}

static dsdk_status allocate_pinned(dsdk_device *device, uint64_t bytes, void **pointer,
                                   dsdk_sink *sink) {
  *pointer = device->host->allocate(device->host->context, bytes, 64);
  return *pointer ? DSDK_OK : dsdk_fail(sink, DSDK_OUT_OF_MEMORY, "no pinned memory");
}

static void deallocate_pinned(dsdk_device *device, void *pointer) {
  device->host->deallocate(device->host->context, pointer);
}

static dsdk_status map(dsdk_device *device, dsdk_memory memory, void **pointer, dsdk_sink *sink) {
  *pointer = address(device, memory, 0);
  return DSDK_OK;
}

static dsdk_status import_memory(dsdk_device *device, void *pointer, uint64_t bytes,
                                 void (*release)(void *), void *owner, dsdk_memory *memory,
                                 dsdk_sink *sink) {
  import *entry = malloc(sizeof *entry);
  pthread_mutex_lock(&imports_lock);
  *entry = (import){.next = imports, .pointer = pointer, .owner = owner, .release = release};
  imports = entry;
  pthread_mutex_unlock(&imports_lock);
  *memory = device->key ^ (uintptr_t)pointer;
  return DSDK_OK;
}

static const dsdk_memory_table memory_table = {
    .size = sizeof memory_table,
    .copy = copy,
    .copy_peer = copy_peer,
    .fill = fill,
    .allocate_pinned = allocate_pinned,
    .deallocate_pinned = deallocate_pinned,
    .map = map,
    .import_memory = import_memory,
};

static const void *get_extension(dsdk_plugin *plugin, const char *name, uint32_t version) {
  if (version != 1) return NULL;
  if (strcmp(name, DSDK_MEMORY_EXTENSION) == 0) return &memory_table;
  if (strcmp(name, DSDK_STREAM_EXTENSION) == 0) return &stream_table;
  if (strcmp(name, DSDK_KERNEL_EXTENSION) == 0 && plugin->has_kernels) return kernel_table();
  if (strcmp(name, DSDK_GRAPH_EXTENSION) == 0 && plugin->has_compiler) return &graph_table;
  if (strcmp(name, DSDK_OP_EXTENSION) == 0) return &op_table;
  if (strcmp(name, DSDK_PROFILER_EXTENSION) == 0) return &profiler_table;
  return NULL;
}

const dsdk_core_table *dsdk_plugin_entry(void) {
  static const dsdk_option_spec compiler = {
      .size = sizeof compiler, .key = "compiler", .help = "no (the default), too, or only"};
  static const dsdk_option_spec *const options[] = {&compiler};
  static const dsdk_core_table table = {
      .size = sizeof table,
      .abi_major = DSDK_ABI_MAJOR,
      .name = "specimen",
      .version = "1",
      .threading = DSDK_THREADING_CONCURRENT,
      .option_count = 1,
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
