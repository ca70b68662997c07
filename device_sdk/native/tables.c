/* Copies what a plugin declares, at whatever size, and refuses what the header rules out. */
#include <stdlib.h>

#include "internal.h"

enum {
  MAX_OPTIONS = 1024,
  MAX_KERNELS = 65536,
  MAX_UNIQUE_ID = 65536,
  MAX_IDENTIFIER = 63,
  MAX_TEXT = 255,
  MAX_ALIGNMENT = 1 << 24,
  FLOAT32_FRACTION_BITS = 23,
};

#define REFUSE_IF(condition, ...) \
  if (condition) return host_fail(error, DSDK_FAILED, __VA_ARGS__)

#define REQUIRE(table, what, field) \
  REFUSE_IF(!(table).field, "the mandatory slot %s of its %s is null", #field, what)

static dsdk_status read_sized(void *copy, size_t capacity, const void *theirs, const char *what,
                              host_error *error) {
  REFUSE_IF(!theirs, "its %s is null", what);
  dsdk_read_struct(copy, capacity, theirs);
  uint32_t size;
  memcpy(&size, copy, sizeof size);
  REFUSE_IF(size == 0, "its %s does not state its size", what);
  return DSDK_OK;
}

static dsdk_status check_identifier(const char *text, const char *what, host_error *error) {
  size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyz0123456789_");
  REFUSE_IF(length == 0 || length > MAX_IDENTIFIER || text[0] < 'a' || text[length],
            "its %s \"%.80s\" is not [a-z][a-z0-9_]* of at most %d characters", what, text,
            MAX_IDENTIFIER);
  return DSDK_OK;
}

static bool is_too_long(const char *text) { return strnlen(text, MAX_TEXT + 1) > MAX_TEXT; }

/* Zero passes. */
static dsdk_status check_alignment(uint64_t alignment, const char *what, host_error *error) {
  REFUSE_IF(alignment & (alignment - 1) || alignment > MAX_ALIGNMENT,
            "the alignment of its %s, %llu, is not a power of two up to 2^24", what,
            (unsigned long long)alignment);
  return DSDK_OK;
}

/* ---- The core table ------------------------------------------------------------------------ */

static dsdk_status check_options(const dsdk_core_table *core, host_error *error) {
  REFUSE_IF(core->option_count > MAX_OPTIONS || (core->option_count && !core->options),
            "its list of %u options is null or longer than %d", core->option_count, MAX_OPTIONS);
  for (uint32_t i = 0; i < core->option_count; i++) {
    char what[32];
    snprintf(what, sizeof what, "option %u", i);
    dsdk_option_spec spec;
    HOST_TRY(read_sized(&spec, sizeof spec, core->options[i], what, error));
    REQUIRE(spec, what, key);
    REQUIRE(spec, what, help);
    HOST_TRY(check_identifier(spec.key, "option", error));
    for (uint32_t k = 0; k < i; k++) {
      REFUSE_IF(!strcmp(core->options[k]->key, spec.key), "it declares the option %s twice",
                spec.key);
    }
  }
  return DSDK_OK;
}

dsdk_status read_core(const dsdk_core_table *table, dsdk_core_table *core, host_error *error) {
  const char *what = "core table";
  HOST_TRY(read_sized(core, sizeof *core, table, what, error));
  REFUSE_IF(core->abi_major != DSDK_ABI_MAJOR,
            "it was built for ABI %u.%u, and this host speaks ABI %d.%d", core->abi_major,
            core->abi_minor, DSDK_ABI_MAJOR, DSDK_ABI_MINOR);
  REQUIRE(*core, what, name);
  REQUIRE(*core, what, version);
  REQUIRE(*core, what, create_plugin);
  REQUIRE(*core, what, destroy_plugin);
  REQUIRE(*core, what, describe_device);
  REQUIRE(*core, what, open_device);
  REQUIRE(*core, what, close_device);
  REQUIRE(*core, what, allocate);
  REQUIRE(*core, what, deallocate);
  REQUIRE(*core, what, upload);
  REQUIRE(*core, what, download);
  HOST_TRY(check_identifier(core->name, "name", error));
  REFUSE_IF(is_too_long(core->version), "its version is longer than %d bytes", MAX_TEXT);
  REFUSE_IF(core->threading > DSDK_THREADING_DEDICATED, "it declares the unknown threading %u",
            core->threading);
  return check_options(core, error);
}

dsdk_status check_device_info(dsdk_device_info *info, host_error *error) {
  info->name[sizeof info->name - 1] = '\0';
  info->driver_version[sizeof info->driver_version - 1] = '\0';
  REFUSE_IF(!memchr(info->drops_nan, 0, sizeof info->drops_nan) ||
                !memchr(info->drops_infinity, 0, sizeof info->drops_infinity),
            "its drops_nan or drops_infinity does not end within %zu bytes",
            sizeof info->drops_nan);
  REFUSE_IF(info->alignment == 0,
            "its alignment, 0, is not a power of two; does its dsdk_device_info state its size?");
  HOST_TRY(check_alignment(info->alignment, "device", error));
  REFUSE_IF(info->matmul_fraction_bits > FLOAT32_FRACTION_BITS,
            "its matmul_fraction_bits is %u, and a float32 has only %d", info->matmul_fraction_bits,
            FLOAT32_FRACTION_BITS);
  REFUSE_IF(info->index_bits != 0 && info->index_bits != 32 && info->index_bits != 64,
            "its index_bits is %u, not 0, 32 or 64", info->index_bits);
  return DSDK_OK;
}

/* ---- Extensions ---------------------------------------------------------------------------- */

const void *host_extension(host_plugin *plugin, const char *name, uint32_t version) {
  host_request request = {.name = CALL_GET_EXTENSION, .in = name, .amount = version};
  return !plugin->core.get_extension || gate_call(plugin, &request, NULL) ? NULL : request.in;
}

/* Copies the extension's table, or returns from the reader if the plugin has none. */
#define READ_EXTENSION(WORD, table, what)                                                        \
  do {                                                                                           \
    const void *theirs = host_extension(plugin, DSDK_##WORD##_EXTENSION, DSDK_##WORD##_VERSION); \
    if (!theirs) return DSDK_OK;                                                                 \
    HOST_TRY(read_sized(&(table), sizeof(table), theirs, what, error));                          \
  } while (0)

static dsdk_status read_memory(host_plugin *plugin, host_error *error) {
  const char *what = "memory table";
  READ_EXTENSION(MEMORY, plugin->memory, what);
  if (!plugin->memory.allocate_pinned) return DSDK_OK;
  REQUIRE(plugin->memory, what, deallocate_pinned);
  return DSDK_OK;
}

static dsdk_status read_streams(host_plugin *plugin, host_error *error) {
  const char *what = "stream table";
  READ_EXTENSION(STREAM, plugin->streams, what);
  REQUIRE(plugin->streams, what, create_stream);
  REQUIRE(plugin->streams, what, destroy_stream);
  REQUIRE(plugin->streams, what, wait_stream);
  REQUIRE(plugin->streams, what, record_event);
  REQUIRE(plugin->streams, what, destroy_event);
  REQUIRE(plugin->streams, what, wait_event);
  REQUIRE(plugin->streams, what, order_after);
  return DSDK_OK;
}

static dsdk_status read_profiler(host_plugin *plugin, host_error *error) {
  const char *what = "profiler table";
  READ_EXTENSION(PROFILER, plugin->profiler, what);
  REQUIRE(plugin->profiler, what, start);
  REQUIRE(plugin->profiler, what, stop);
  REQUIRE(plugin->profiler, what, collect);
  REQUIRE(plugin->profiler, what, read_clock);
  return DSDK_OK;
}

static dsdk_status read_collectives(host_plugin *plugin, host_error *error) {
  const char *what = "collective table";
  READ_EXTENSION(COLLECTIVE, plugin->collectives, what);
  REQUIRE(plugin->collectives, what, create_unique_id);
  REQUIRE(plugin->collectives, what, create_communicator);
  REQUIRE(plugin->collectives, what, destroy_communicator);
  REQUIRE(plugin->collectives, what, launch);
  REQUIRE(plugin->collectives, what, abort);
  uint32_t bytes = plugin->collectives.unique_id_bytes;
  REFUSE_IF(bytes == 0 || bytes > MAX_UNIQUE_ID,
            "the unique_id_bytes of its %s is %u, not from 1 to %d", what, bytes, MAX_UNIQUE_ID);
  return DSDK_OK;
}

static dsdk_status read_compiler(host_plugin *plugin, host_error *error) {
  const char *what = "graph table";
  dsdk_graph_table *graph = &plugin->graph;
  READ_EXTENSION(GRAPH, *graph, what);
  REQUIRE(*graph, what, claim);
  REQUIRE(*graph, what, compile);
  REQUIRE(*graph, what, launch);
  plugin->graph_kernel = (dsdk_kernel){.launch = graph->launch, .release = graph->release};
  return check_alignment(graph->alignment, what, error);
}

static dsdk_status read_symbolic(host_plugin *plugin, host_error *error) {
  const char *what = "symbolic table";
  READ_EXTENSION(SYMBOLIC, plugin->symbolic, what);
  REQUIRE(plugin->symbolic, what, specialize);
  REFUSE_IF(!plugin->graph.compile, "it has a %s, but no graph table", what);
  return DSDK_OK;
}

static dsdk_status read_kernel(dsdk_kernel *kernel, const dsdk_kernel *theirs, uint32_t position,
                               host_error *error) {
  char what[128];
  snprintf(what, sizeof what, "kernel %u", position);
  HOST_TRY(read_sized(kernel, sizeof *kernel, theirs, what, error));
  REQUIRE(*kernel, what, op);
  snprintf(what, sizeof what, "kernel %u (%.100s)", position, kernel->op);
  REFUSE_IF(is_too_long(kernel->op), "the op of its %s is longer than %d bytes", what, MAX_TEXT);
  REQUIRE(*kernel, what, prepare);
  REQUIRE(*kernel, what, launch);
  return check_alignment(kernel->alignment, what, error);
}

static dsdk_status read_kernels(host_plugin *plugin, host_error *error) {
  dsdk_kernel_table table;
  READ_EXTENSION(KERNEL, table, "kernel table");
  REFUSE_IF(table.kernel_count > MAX_KERNELS || (table.kernel_count && !table.kernels),
            "its list of %u kernels is null or longer than %d", table.kernel_count, MAX_KERNELS);
  plugin->kernels = calloc(table.kernel_count + 1, sizeof *plugin->kernels);
  if (!plugin->kernels) return host_fail(error, DSDK_OUT_OF_MEMORY, "no host memory is left");
  for (uint32_t i = 0; i < table.kernel_count; i++) {
    HOST_TRY(read_kernel(&plugin->kernels[i], table.kernels[i], i, error));
  }
  plugin->kernel_count = table.kernel_count;
  return DSDK_OK;
}

/* An earlier attempt to create the plugin, with other options, may have left tables behind. */
static void forget_extensions(host_plugin *plugin) {
  plugin->memory = (dsdk_memory_table){0};
  plugin->streams = (dsdk_stream_table){0};
  plugin->profiler = (dsdk_profiler_table){0};
  plugin->collectives = (dsdk_collective_table){0};
  plugin->graph = (dsdk_graph_table){0};
  plugin->symbolic = (dsdk_symbolic_table){0};
  free(plugin->kernels);
  plugin->kernels = NULL;
  plugin->kernel_count = 0;
}

dsdk_status read_extensions(host_plugin *plugin, host_error *error) {
  forget_extensions(plugin);
  HOST_TRY(read_memory(plugin, error));
  HOST_TRY(read_streams(plugin, error));
  HOST_TRY(read_profiler(plugin, error));
  HOST_TRY(read_collectives(plugin, error));
  HOST_TRY(read_compiler(plugin, error));
  HOST_TRY(read_symbolic(plugin, error));
  return read_kernels(plugin, error);
}
