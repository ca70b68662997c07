/* The graph extension: it stores the compiler's images, loads them onto the chip and runs them. */
#include "compiler/compiler.h"
#include "runtime/weights.h"

struct dsdk_executable {
  ipu_program *program;
  slots slots;
  ipu_binding bindings[]; /* launches can share these, since they never overlap */
};

static void release(dsdk_device *device, dsdk_executable *executable) {
  for (uint64_t slot = executable->slots.packed; slot < executable->slots.count; slot++) {
    ipu_address packed = executable->bindings[slot].address;
    if (packed) release_weight(device, packed);
  }
  if (executable->program) ipu_unload(device->chip, executable->program);
  host_delete(device->host, executable);
}

/* An image names a weight by its position among the inputs: ids differ between processes. */
static ipu_result bind_weights(dsdk_device *device, const dsdk_graph *graph, const ipu_image *image,
                               dsdk_executable *executable) {
  for (uint32_t i = 0; i < image->instruction_count; i++) {
    const ipu_instruction *in = &image->instructions[i];
    ipu_address *packed = &executable->bindings[in->b.slot].address;
    if (in->opcode != IPU_MATMUL_PACKED || *packed) continue;
    uint64_t input = in->b.slot - executable->slots.packed;
    ipu_result result =
        acquire_weight(device, graph->constant_ids[input], graph->call->inputs[input], packed);
    if (result != IPU_SUCCESS) return result;
  }
  return IPU_SUCCESS;
}

static dsdk_status load(dsdk_device *device, const dsdk_graph *graph, const void *binary,
                        uint64_t bytes, dsdk_prepared *prepared, dsdk_sink *sink) {
  const ipu_image *image = binary;
  slots slots = slots_of(graph);
  dsdk_executable *executable =
      host_new(device->host, sizeof *executable + slots.count * sizeof(ipu_binding));
  if (!executable) return checked(IPU_NO_RESOURCES, sink);
  executable->slots = slots;
  ipu_result result = ipu_load(device->chip, image, bytes, &executable->program);
  if (result == IPU_SUCCESS) result = bind_weights(device, graph, image, executable);
  if (result != IPU_SUCCESS) {
    release(device, executable);
    return checked(result, sink);
  }
  prepared->executable = executable;
  prepared->workspace_bytes = image->scratch_bytes;
  return DSDK_OK;
}

static dsdk_status compile(dsdk_device *device, const dsdk_graph *graph,
                           const dsdk_compilation *compilation, dsdk_prepared *prepared,
                           dsdk_sink *sink) {
  uint64_t bytes = sizeof(ipu_image) + graph->node_count * sizeof(ipu_instruction);
  ipu_image *image = host_new(device->host, bytes);
  if (!image) return checked(IPU_NO_RESOURCES, sink);
  dsdk_status status = translate(device->host, graph, compilation, image, sink);
  if (status == DSDK_OK) status = load(device, graph, image, bytes, prepared, sink);
  if (status == DSDK_OK) compilation->store(compilation->context, image, bytes);
  host_delete(device->host, image);
  return status;
}

static ipu_binding binding_of(const dsdk_tensor *tensor) {
  ipu_binding binding = {0};
  if (tensor->flags & DSDK_TENSOR_SCALAR) {
    memcpy(binding.immediate, tensor->scalar, tensor->dtype.bits / 8);
  } else {
    binding.address = tensor->memory + tensor->offset;
  }
  return binding;
}

static dsdk_status launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  ipu_binding *bindings = call->executable->bindings;
  slots slots = call->executable->slots;
  for (uint32_t i = 0; i < call->input_count; i++) bindings[i] = binding_of(call->inputs[i]);
  for (uint32_t i = 0; i < call->output_count; i++) {
    bindings[slots.outputs + i] = binding_of(call->outputs[i]);
  }
  bindings[slots.scratch].address = call->workspace + call->workspace_offset;
  ipu_run(device->chip, call->executable->program, bindings);
  return DSDK_OK;
}

const dsdk_graph_table graph_table = {
    .size = sizeof graph_table,
    .accepts = DSDK_ACCEPTS_STRIDES | DSDK_ACCEPTS_NEGATIVE_STRIDES | DSDK_ACCEPTS_OFFSETS |
               DSDK_ACCEPTS_SCALARS,
    .claim = claim,
    .compile = compile,
    .load = load,
    .launch = launch,
    .release = release,
};
