/* A plugin as a vendor shipped it for ABI 1.0, with every extension. Like the header beside it, it
 * is frozen: if a change to the host needs an edit here, that change breaks compiled plugins.
 *
 * The device is simulated in host memory, and all work is done when it is queued. */
#include <stdlib.h>
#include <time.h>

#include "device_sdk.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define LAYOUTS (DSDK_ACCEPTS_STRIDES | DSDK_ACCEPTS_NEGATIVE_STRIDES | DSDK_ACCEPTS_OFFSETS)
#define CAPACITY (UINT64_C(1) << 32)

struct dsdk_plugin {
  const dsdk_host *host;
  int has_collectives;
};

struct dsdk_device {
  const dsdk_host *host;
  int recording;
  uint64_t room, waiting, dropped;
  dsdk_trace_record *records;
};

/* A stream is its first failure, and an event is a copy of that. */
struct dsdk_stream {
  dsdk_status status;
  uint64_t id;
};

static void *obtain(const dsdk_host *host, uint64_t bytes) {
  return memset(host->allocate(host->context, bytes, 64), 0, bytes);
}

static void give_back(dsdk_device *device, void *pointer) {
  device->host->deallocate(device->host->context, pointer);
}

static char *address(dsdk_memory memory, uint64_t offset) {
  return (char *)(uintptr_t)memory + offset;
}

/* ---- The profiler -------------------------------------------------------------------------- */

static uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static dsdk_status done(dsdk_device *device, uint32_t kind, uint64_t start, dsdk_sink *sink) {
  if (device->recording && device->waiting == device->room) device->dropped++;
  if (!device->recording || device->waiting == device->room) return DSDK_OK;
  device->records[device->waiting++] = (dsdk_trace_record){.size = sizeof(dsdk_trace_record),
                                                           .kind = kind,
                                                           .correlation_id = sink->correlation_id,
                                                           .start = start,
                                                           .end = now()};
  return DSDK_OK;
}

static dsdk_status start(dsdk_device *device, uint64_t capacity, dsdk_sink *sink) {
  free(device->records);
  *device = (dsdk_device){.host = device->host, .recording = 1, .room = capacity};
  device->records = malloc(capacity * sizeof *device->records);
  return DSDK_OK;
}

static dsdk_status stop(dsdk_device *device, dsdk_sink *sink) {
  device->recording = 0;
  return DSDK_OK;
}

static dsdk_status collect(dsdk_device *device, const dsdk_collector *collector, uint64_t *dropped,
                           dsdk_sink *sink) {
  while (device->waiting)
    collector->record(collector->context, &device->records[--device->waiting]);
  *dropped = device->dropped;
  device->dropped = 0;
  return DSDK_OK;
}

static dsdk_status read_clock(dsdk_device *device, uint64_t *ticks, dsdk_sink *sink) {
  *ticks = now();
  return DSDK_OK;
}

static const dsdk_profiler_table profiler = {.size = sizeof(dsdk_profiler_table),
                                             .start = start,
                                             .stop = stop,
                                             .collect = collect,
                                             .read_clock = read_clock};

/* ---- Memory -------------------------------------------------------------------------------- */

static dsdk_status allocate(dsdk_device *device, uint64_t bytes, dsdk_memory *memory,
                            dsdk_sink *sink) {
  *memory = bytes > CAPACITY ? 0 : (uintptr_t)malloc(bytes);
  return *memory ? DSDK_OK : dsdk_fail(sink, DSDK_OUT_OF_MEMORY, "the memory is full");
}

static void deallocate(dsdk_device *device, dsdk_memory memory) { free(address(memory, 0)); }

static dsdk_status upload(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                          uint64_t offset, const void *src, uint64_t bytes, dsdk_sink *sink) {
  uint64_t began = now();
  memcpy(address(dst, offset), src, bytes);
  return done(device, DSDK_TRACE_COPY, began, sink);
}

static dsdk_status download(dsdk_device *device, dsdk_stream *stream, void *dst, dsdk_memory src,
                            uint64_t offset, uint64_t bytes, dsdk_sink *sink) {
  return upload(device, stream, (uintptr_t)dst, 0, address(src, offset), bytes, sink);
}

static dsdk_status copy(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                        uint64_t dst_offset, dsdk_memory src, uint64_t src_offset, uint64_t bytes,
                        dsdk_sink *sink) {
  return upload(device, stream, dst, dst_offset, address(src, src_offset), bytes, sink);
}

static dsdk_status copy_peer(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                             uint64_t dst_offset, dsdk_device *peer, dsdk_memory src,
                             uint64_t src_offset, uint64_t bytes, dsdk_sink *sink) {
  return copy(device, stream, dst, dst_offset, src, src_offset, bytes, sink);
}

static dsdk_status fill(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst, uint64_t offset,
                        uint8_t value, uint64_t bytes, dsdk_sink *sink) {
  uint64_t began = now();
  memset(address(dst, offset), value, bytes);
  return done(device, DSDK_TRACE_COPY, began, sink);
}

static dsdk_status allocate_pinned(dsdk_device *device, uint64_t bytes, void **pointer,
                                   dsdk_sink *sink) {
  *pointer = obtain(device->host, bytes);
  return DSDK_OK;
}

static dsdk_status map(dsdk_device *device, dsdk_memory memory, void **pointer, dsdk_sink *sink) {
  *pointer = address(memory, 0);
  return DSDK_OK;
}

static const dsdk_memory_table memory = {.size = sizeof(dsdk_memory_table),
                                         .copy = copy,
                                         .copy_peer = copy_peer,
                                         .fill = fill,
                                         .allocate_pinned = allocate_pinned,
                                         .deallocate_pinned = give_back,
                                         .map = map};

/* ---- Streams ------------------------------------------------------------------------------- */

static dsdk_status create_stream(dsdk_device *device, dsdk_stream **stream, dsdk_sink *sink) {
  *stream = obtain(device->host, sizeof **stream);
  return DSDK_OK;
}

static void destroy_stream(dsdk_device *device, dsdk_stream *stream) { give_back(device, stream); }

static dsdk_status report(dsdk_stream failure, dsdk_sink *sink) {
  if (failure.status == DSDK_OK) return DSDK_OK;
  sink->correlation_id = failure.id;
  return dsdk_fail(sink, failure.status, "an index is out of range");
}

static dsdk_status wait_stream(dsdk_device *device, dsdk_stream *stream, uint64_t timeout_ns,
                               dsdk_sink *sink) {
  dsdk_stream failure = *stream;
  stream->status = DSDK_OK;
  return report(failure, sink);
}

static dsdk_status record_event(dsdk_device *device, dsdk_stream *stream, dsdk_event **event,
                                dsdk_sink *sink) {
  *event = memcpy(obtain(device->host, sizeof *stream), stream, sizeof *stream);
  return DSDK_OK;
}

static void destroy_event(dsdk_device *device, dsdk_event *event) { give_back(device, event); }

static dsdk_status wait_event(dsdk_device *device, dsdk_event *event, uint64_t timeout_ns,
                              dsdk_sink *sink) {
  return report(*(dsdk_stream *)event, sink);
}

static dsdk_status order_after(dsdk_device *device, dsdk_stream *stream, dsdk_event *event,
                               dsdk_sink *sink) {
  if (stream->status == DSDK_OK) *stream = *(dsdk_stream *)event;
  return DSDK_OK;
}

static const dsdk_stream_table streams = {.size = sizeof(dsdk_stream_table),
                                          .create_stream = create_stream,
                                          .destroy_stream = destroy_stream,
                                          .wait_stream = wait_stream,
                                          .record_event = record_event,
                                          .destroy_event = destroy_event,
                                          .wait_event = wait_event,
                                          .order_after = order_after};

/* ---- Kernels, for float32 ------------------------------------------------------------------ */

/* Element `i`, counted in row-major order. */
static void *at(const dsdk_tensor *t, int64_t i) {
  if (t->flags & DSDK_TENSOR_SCALAR) return (void *)t->scalar;
  int64_t offset = 0;
  for (uint32_t axis = t->rank; axis--; i /= t->shape[axis]) {
    offset += i % t->shape[axis] * t->strides[axis];
  }
  return address(t->memory, t->offset) + offset * (t->dtype.bits / 8);
}

static float *real(const dsdk_tensor *t, int64_t i) { return at(t, i); }

/* Computes element `i` of the output. */
typedef dsdk_status element(const dsdk_call *call, int64_t i);

static dsdk_status copy_one(const dsdk_call *call, int64_t i) {
  memcpy(at(call->outputs[0], i), at(call->inputs[0], i), sizeof(float));
  return DSDK_OK;
}

static dsdk_status add_one(const dsdk_call *call, int64_t i) {
  *real(call->outputs[0], i) = *real(call->inputs[0], i) + *real(call->inputs[1], i);
  return DSDK_OK;
}

static dsdk_status take_one(const dsdk_call *call, int64_t i) {
  const dsdk_tensor *x = call->inputs[0], *indices = call->inputs[1];
  int64_t axis = call->attributes[0]->int_value, n = x->shape[axis], inner = 1;
  for (int64_t later = axis + 1; later < x->rank; later++) inner *= x->shape[later];
  void *place = at(indices, i / inner % indices->shape[0]);
  int64_t index = dsdk_has_dtype(indices, DSDK_INT, 32) ? *(int32_t *)place : *(int64_t *)place;
  if (index < -n || index >= n) return DSDK_INDEX_ERROR;
  int64_t outer = i / inner / indices->shape[0];
  *real(call->outputs[0], i) = *real(x, (outer * n + (index + n) % n) * inner + i % inner);
  return DSDK_OK;
}

static dsdk_status scale_one(const dsdk_call *call, int64_t i) {
  *real(call->outputs[0], i) = *real(call->inputs[0], i) * (float)call->attributes[0]->float_value;
  return DSDK_OK;
}

static dsdk_status prepare(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                           dsdk_sink *sink) {
  if (dsdk_has_dtype(call->outputs[0], DSDK_FLOAT, 32)) return DSDK_OK;
  return dsdk_fail(sink, DSDK_UNSUPPORTED, "only float32");
}

static dsdk_status launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  uint64_t began = now();
  element *compute = *(element *const *)call->kernel_data;
  for (int64_t i = 0; i < dsdk_element_count(call->outputs[0]); i++) {
    dsdk_stream outcome = {compute(call, i), sink->correlation_id};
    if (call->stream->status == DSDK_OK) *call->stream = outcome;
  }
  return done(device, DSDK_TRACE_KERNEL, began, sink);
}

#define KERNEL(name, function, flags)                        \
  &(const dsdk_kernel){.size = sizeof(dsdk_kernel),          \
                       .op_version = 1,                      \
                       .op = name,                           \
                       .accepts = LAYOUTS | (flags),         \
                       .data = (element *const[]){function}, \
                       .prepare = prepare,                   \
                       .launch = launch}

static const dsdk_kernel *const kernel_list[] = {
    KERNEL("dsdk.copy", copy_one, DSDK_ACCEPTS_SCALARS),
    KERNEL("dsdk.add", add_one, DSDK_ACCEPTS_SCALARS | DSDK_ACCEPTS_ALIASING),
    KERNEL("dsdk.take", take_one, DSDK_ACCEPTS_BAD_INDICES | DSDK_ACCEPTS_EMPTY),
    KERNEL("frozen.scale", scale_one, 0),
};

static const dsdk_kernel_table kernels = {
    .size = sizeof(dsdk_kernel_table), .kernel_count = LENGTH(kernel_list), .kernels = kernel_list};

/* ---- Custom ops ---------------------------------------------------------------------------- */

static dsdk_status infer_twice(const dsdk_call *call, dsdk_result_type *const *outputs,
                               uint32_t output_count, dsdk_sink *sink) {
  if (output_count != 1) return dsdk_fail(sink, DSDK_FAILED, "%u outputs", output_count);
  outputs[0]->shape[outputs[0]->rank - 1] = 2 * call->inputs[0]->shape[0];
  return DSDK_OK;
}

static dsdk_status compute_twice(const dsdk_call *call, dsdk_sink *sink) {
  for (int64_t i = 0; i < call->outputs[0]->shape[0]; i++) {
    *(double *)at(call->outputs[0], i) = *(double *)at(call->inputs[0], i / 2);
  }
  return DSDK_OK;
}

static const dsdk_op scale = {.size = sizeof(dsdk_op),
                              .version = 1,
                              .name = "frozen.scale",
                              .doc = "x times a factor.",
                              .signature = "x[...], factor=3.0 -> out[...]",
                              .dtypes = "float32",
                              .decomposition = "multiply(x, factor)",
                              .ulps = 1};

static const dsdk_op twice = {.size = sizeof(dsdk_op),
                              .version = 1,
                              .name = "frozen.twice",
                              .doc = "Each element of x, two times.",
                              .signature = "x[n] -> out[?]",
                              .dtypes = "float32",
                              .infer = infer_twice,
                              .reference = compute_twice};

static const dsdk_pattern doubling = {.size = sizeof(dsdk_pattern),
                                      .match = "add(x, x)",
                                      .replacement = "frozen.scale(x, factor=2.0)"};

static const dsdk_op_table ops = {.size = sizeof(dsdk_op_table),
                                  .op_count = 2,
                                  .ops = (const dsdk_op *const[]){&scale, &twice},
                                  .pattern_count = 1,
                                  .patterns = (const dsdk_pattern *const[]){&doubling}};

/* ---- A compiler for dsdk.negative: each output is an input, with its sign changed or not ---- */

enum { MAX_OPERANDS = 8 };

typedef struct {
  uint32_t input[MAX_OPERANDS], flips[MAX_OPERANDS];
} program;

static dsdk_status claim(dsdk_device *device, const dsdk_node *node, uint64_t *group,
                         dsdk_sink *sink) {
  if (strcmp(node->op, "dsdk.negative") != 0 || node->op_version != 1) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "only dsdk.negative");
  }
  return prepare(device, node->call, NULL, sink);
}

static dsdk_status load(dsdk_device *device, const dsdk_graph *graph, const void *binary,
                        uint64_t bytes, dsdk_prepared *prepared, dsdk_sink *sink) {
  prepared->executable = memcpy(obtain(device->host, bytes), binary, bytes);
  prepared->workspace_bytes = sizeof(float);
  return DSDK_OK;
}

static dsdk_status compile(dsdk_device *device, const dsdk_graph *graph,
                           const dsdk_compilation *compilation, dsdk_prepared *prepared,
                           dsdk_sink *sink) {
  program code = {{0}, {0}};
  for (uint32_t i = 0; i < graph->call->output_count; i++) {
    code.input[i] = graph->outputs[i];
    for (uint32_t n = graph->node_count; n--;) {
      if (graph->nodes[n]->outputs[0] != code.input[i]) continue;
      code.input[i] = graph->nodes[n]->inputs[0];
      code.flips[i]++;
    }
  }
  if (compilation->progress(compilation->context, 1) != DSDK_OK) {
    return dsdk_fail(sink, DSDK_CANCELLED, "cancelled");
  }
  compilation->store(compilation->context, &code, sizeof code);
  return load(device, graph, &code, sizeof code, prepared, sink);
}

static dsdk_status launch_graph(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  uint64_t began = now();
  const program *code = (const program *)call->executable;
  float *scratch = (float *)address(call->workspace, call->workspace_offset);
  for (uint32_t k = 0; k < call->output_count; k++) {
    for (int64_t i = 0; i < dsdk_element_count(call->outputs[k]); i++) {
      *scratch = *real(call->inputs[code->input[k]], i);
      *real(call->outputs[k], i) = code->flips[k] % 2 ? -*scratch : *scratch;
    }
  }
  return done(device, DSDK_TRACE_KERNEL, began, sink);
}

static void release(dsdk_device *device, dsdk_executable *code) { give_back(device, code); }

static const dsdk_graph_table compiler = {.size = sizeof(dsdk_graph_table),
                                          .flags = DSDK_GRAPH_NO_VIEWS,
                                          .accepts = LAYOUTS,
                                          .max_operands = MAX_OPERANDS,
                                          .claim = claim,
                                          .compile = compile,
                                          .load = load,
                                          .launch = launch_graph,
                                          .release = release};

/* ---- Collectives with simulated ranks, which hold the same data as this one ---------------- */

struct dsdk_communicator {
  uint32_t rank, rank_count;
  int aborted;
};

static dsdk_status create_unique_id(dsdk_device *device, void *id, dsdk_sink *sink) {
  memcpy(id, "frozen", sizeof "frozen");
  return DSDK_OK;
}

static dsdk_status join(dsdk_device *device, const dsdk_membership *member,
                        dsdk_communicator **communicator, dsdk_sink *sink) {
  if (strcmp(member->unique_id, "frozen") != 0 || member->machine_count != 1) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "another id, or %u machines", member->machine_count);
  }
  *communicator = obtain(device->host, sizeof **communicator);
  **communicator = (dsdk_communicator){member->rank, member->rank_count, 0};
  return DSDK_OK;
}

static void leave(dsdk_device *device, dsdk_communicator *ranks) { give_back(device, ranks); }
static void abort_ranks(dsdk_device *device, dsdk_communicator *ranks) { ranks->aborted = 1; }

static dsdk_status launch_group(dsdk_device *device, dsdk_stream *stream, dsdk_communicator *ranks,
                                const dsdk_collective *const *group, uint32_t count,
                                dsdk_sink *sink) {
  uint64_t began = now();
  if (ranks->aborted) return dsdk_fail(sink, DSDK_FAILED, "aborted");
  for (uint32_t k = 0; k < count; k++) {
    if (group[k]->kind != DSDK_COLLECTIVE_REDUCE || group[k]->reduction > DSDK_REDUCTION_MAX ||
        group[k]->reduction == DSDK_REDUCTION_PRODUCT || group[k]->dtype.code != DSDK_FLOAT ||
        group[k]->dtype.bits != 32) {
      return dsdk_fail(sink, DSDK_UNSUPPORTED, "only reduce, in float32, and no product");
    }
  }
  for (uint32_t k = 0; k < count; k++) {
    const dsdk_collective *c = group[k];
    float factor = c->reduction == DSDK_REDUCTION_SUM ? (float)ranks->rank_count : 1;
    for (uint64_t i = 0; c->peer == ranks->rank && i < c->count; i++) {
      ((float *)address(c->dst, c->dst_offset))[i] =
          ((float *)address(c->src, c->src_offset))[i] * factor;
    }
  }
  return done(device, DSDK_TRACE_KERNEL, began, sink);
}

static const dsdk_collective_table collectives = {.size = sizeof(dsdk_collective_table),
                                                  .unique_id_bytes = sizeof "frozen",
                                                  .create_unique_id = create_unique_id,
                                                  .create_communicator = join,
                                                  .destroy_communicator = leave,
                                                  .launch = launch_group,
                                                  .abort = abort_ranks};

/* ---- The core ------------------------------------------------------------------------------ */

static dsdk_status create_plugin(const dsdk_host *host, const dsdk_config *config,
                                 dsdk_plugin **plugin, uint32_t *device_count, dsdk_sink *sink) {
  dsdk_host known;
  dsdk_read_struct(&known, sizeof known, host);
  if (known.abi_major != 1 || !known.report_device_lost) {
    return dsdk_fail(sink, DSDK_UNAVAILABLE, "the host is not of ABI 1");
  }
  host->log(host->context, DSDK_LOG_DEBUG, config->cache_dir);
  *plugin = obtain(host, sizeof **plugin);
  **plugin = (dsdk_plugin){host, strcmp(dsdk_find_option(config, "ranks", ""), "simulated") == 0};
  *device_count = 2;
  return DSDK_OK;
}

static void destroy_plugin(dsdk_plugin *plugin) {
  plugin->host->deallocate(plugin->host->context, plugin);
}

static dsdk_status describe_device(dsdk_plugin *plugin, uint32_t index, dsdk_device_info *info,
                                   dsdk_sink *sink) {
  dsdk_device_info ours = {.size = sizeof(dsdk_device_info),
                           .type = DSDK_DEVICE_SIMULATED,
                           .name = "Frozen",
                           .driver_version = "1.0",
                           .uuid = {1, (uint8_t)index},
                           .alignment = 16,
                           .max_allocation = CAPACITY,
                           .flags = DSDK_DEVICE_FLUSHES_SUBNORMALS,
                           .matmul_fraction_bits = 10,
                           .index_bits = 32};
  dsdk_write_struct(info, &ours);
  return DSDK_OK;
}

static dsdk_status open_device(dsdk_plugin *plugin, uint32_t index, const dsdk_config *config,
                               dsdk_device **device, dsdk_sink *sink) {
  *device = obtain(plugin->host, sizeof **device);
  (*device)->host = plugin->host;
  return DSDK_OK;
}

static void close_device(dsdk_device *device) {
  free(device->records);
  give_back(device, device);
}

static const void *get_extension(dsdk_plugin *plugin, const char *name, uint32_t version) {
#define OFFER(WORD, table) \
  if (!strcmp(name, DSDK_##WORD##_EXTENSION) && version == DSDK_##WORD##_VERSION) return table
  OFFER(MEMORY, &memory);
  OFFER(STREAM, &streams);
  OFFER(KERNEL, &kernels);
  OFFER(OP, &ops);
  OFFER(GRAPH, &compiler);
  OFFER(PROFILER, &profiler);
  OFFER(COLLECTIVE, plugin->has_collectives ? &collectives : NULL);
  return NULL;
}

static const dsdk_option_spec ranks = {
    .size = sizeof(dsdk_option_spec), .key = "ranks", .help = "none (the default), or simulated"};

static const dsdk_core_table core = {.size = sizeof(dsdk_core_table),
                                     .abi_major = DSDK_ABI_MAJOR,
                                     .abi_minor = DSDK_ABI_MINOR,
                                     .name = "frozen",
                                     .version = "1.0",
                                     .threading = DSDK_THREADING_SERIALISED,
                                     .option_count = 1,
                                     .options = (const dsdk_option_spec *const[]){&ranks},
                                     .create_plugin = create_plugin,
                                     .destroy_plugin = destroy_plugin,
                                     .describe_device = describe_device,
                                     .open_device = open_device,
                                     .close_device = close_device,
                                     .allocate = allocate,
                                     .deallocate = deallocate,
                                     .upload = upload,
                                     .download = download,
                                     .get_extension = get_extension};

const dsdk_core_table *dsdk_plugin_entry(void) { return &core; }
