/* A simulated device with three ops of its own: one for each way in which an op can run. */
#include <math.h>
#include <stdlib.h>

#include "device_sdk.h"

static void *address(dsdk_memory memory, uint64_t offset) {
  return (char *)(uintptr_t)memory + offset;
}

static dsdk_status create_plugin(const dsdk_host *host, const dsdk_config *config,
                                 dsdk_plugin **plugin, uint32_t *device_count, dsdk_sink *sink) {
  *device_count = 1;
  return DSDK_OK;
}

static void destroy_plugin(dsdk_plugin *plugin) {}

static dsdk_status describe_device(dsdk_plugin *plugin, uint32_t index, dsdk_device_info *info,
                                   dsdk_sink *sink) {
  const dsdk_device_info own = {.size = sizeof own,
                                .type = DSDK_DEVICE_SIMULATED,
                                .name = "Acme",
                                .uuid = {1},
                                .alignment = 8};
  dsdk_write_struct(info, &own);
  return DSDK_OK;
}

static dsdk_status open_device(dsdk_plugin *plugin, uint32_t index, const dsdk_config *config,
                               dsdk_device **device, dsdk_sink *sink) {
  return DSDK_OK;
}

static void close_device(dsdk_device *device) {}

static dsdk_status allocate(dsdk_device *device, uint64_t bytes, dsdk_memory *memory,
                            dsdk_sink *sink) {
  *memory = (uintptr_t)malloc(bytes);
  return *memory ? DSDK_OK : dsdk_fail(sink, DSDK_OUT_OF_MEMORY, "malloc failed");
}

static void deallocate(dsdk_device *device, dsdk_memory memory) { free(address(memory, 0)); }

static dsdk_status upload(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                          uint64_t dst_offset, const void *src, uint64_t bytes, dsdk_sink *sink) {
  memcpy(address(dst, dst_offset), src, bytes);
  return DSDK_OK;
}

static dsdk_status download(dsdk_device *device, dsdk_stream *stream, void *dst, dsdk_memory src,
                            uint64_t src_offset, uint64_t bytes, dsdk_sink *sink) {
  memcpy(dst, address(src, src_offset), bytes);
  return DSDK_OK;
}

static dsdk_status prepare_swish(dsdk_device *device, const dsdk_call *call,
                                 dsdk_prepared *prepared, dsdk_sink *sink) {
  if (dsdk_has_dtype(call->inputs[0], DSDK_FLOAT, 32)) return DSDK_OK;
  return dsdk_fail(sink, DSDK_UNSUPPORTED, "only float32");
}

static dsdk_status launch_swish(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  const float *x = address(call->inputs[0]->memory, 0);
  float *out = address(call->outputs[0]->memory, 0);
  float beta = (float)call->attributes[0]->float_value;
  for (int64_t i = 0; i < dsdk_element_count(call->inputs[0]); i++) {
    out[i] = x[i] / (1 + expf(-beta * x[i]));
  }
  return DSDK_OK;
}

static dsdk_status infer_decimate(const dsdk_call *call, dsdk_result_type *const *outputs,
                                  uint32_t output_count, dsdk_sink *sink) {
  int64_t step = call->attributes[0]->int_value;
  if (step < 1) return dsdk_fail(sink, DSDK_INVALID_ARGUMENT, "step must be positive");
  uint32_t last = outputs[0]->rank - 1;
  outputs[0]->shape[last] = (call->inputs[0]->shape[last] + step - 1) / step;
  return DSDK_OK;
}

static dsdk_status reference_decimate(const dsdk_call *call, dsdk_sink *sink) {
  const dsdk_tensor *x = call->inputs[0], *out = call->outputs[0];
  const double *source = address(x->memory, 0), gain = *(const double *)call->kernel_data;
  double *target = address(out->memory, 0);
  int64_t n = x->shape[x->rank - 1], m = out->shape[out->rank - 1];
  for (int64_t i = 0; i < dsdk_element_count(out); i++) {
    target[i] = gain * source[i / m * n + i % m * call->attributes[0]->int_value];
  }
  return DSDK_OK;
}

static const dsdk_op swish = {
    .size = sizeof(dsdk_op),
    .version = 1,
    .name = "acme.swish",
    .doc = "x * sigmoid(beta * x).",
    .signature = "x[...], beta=1.0 -> out[...]",
    .dtypes = "float32 float16",
    .decomposition = "multiply(x, sigmoid(multiply(x, beta)))",
};

static const double gain = 2;
static const dsdk_op decimate = {
    .size = sizeof(dsdk_op),
    .version = 1,
    .name = "acme.decimate",
    .doc = "Twice every step-th element.",
    .signature = "x[..., n], step=2 -> out[..., ?]",
    .dtypes = "float32",
    .data = &gain,
    .infer = infer_decimate,
    .reference = reference_decimate,
};

static const dsdk_op swish_twice = {
    .size = sizeof(dsdk_op),
    .version = 1,
    .name = "acme.swish_twice",
    .signature = "x -> out",
    .dtypes = "float32",
    .decomposition = "acme.swish(acme.swish(x), beta=2.0)",
};

static const dsdk_pattern fuse_swish = {
    .size = sizeof(dsdk_pattern),
    .match = "multiply(x, sigmoid(x))",
    .replacement = "acme.swish(x, beta=1.0)",
};

static const dsdk_op_table ops = {
    .size = sizeof ops,
    .op_count = 3,
    .ops = (const dsdk_op *const[]){&swish, &decimate, &swish_twice},
    .pattern_count = 1,
    .patterns = (const dsdk_pattern *const[]){&fuse_swish},
};

static const dsdk_kernel swish_kernel = {
    .size = sizeof(dsdk_kernel),
    .op = "acme.swish",
    .op_version = 1,
    .prepare = prepare_swish,
    .launch = launch_swish,
};

static const dsdk_kernel_table kernels = {
    .size = sizeof kernels,
    .kernel_count = 1,
    .kernels = (const dsdk_kernel *const[]){&swish_kernel},
};

static const void *get_extension(dsdk_plugin *plugin, const char *name, uint32_t version) {
  if (!strcmp(name, DSDK_OP_EXTENSION) && version == DSDK_OP_VERSION) return &ops;
  if (!strcmp(name, DSDK_KERNEL_EXTENSION) && version == DSDK_KERNEL_VERSION) return &kernels;
  return NULL;
}

const dsdk_core_table *dsdk_plugin_entry(void) {
  static const dsdk_core_table table = {
      .size = sizeof table,
      .abi_major = DSDK_ABI_MAJOR,
      .abi_minor = DSDK_ABI_MINOR,
      .name = "acme",
      .version = "1.0",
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
