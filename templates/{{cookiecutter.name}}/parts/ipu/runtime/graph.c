/* The graph extensions: they store the compiler's images, load them onto the chip and run them. */
#include "compiler/compiler.h"
#include "runtime/weights.h"

struct dsdk_executable {
  ipu_program *program; /* NULL in a symbolic graph, which has a binary instead */
  ipu_image *binary;
  uint64_t bytes;
  int borrows_weights;
  slots slots;
  ipu_binding bindings[]; /* launches can share these, since they never overlap */
};

static void release(dsdk_device *device, dsdk_executable *executable) {
  for (uint64_t slot = executable->slots.packed; slot < executable->slots.count; slot++) {
    ipu_address packed = executable->bindings[slot].address;
    if (packed && !executable->borrows_weights) release_weight(device, packed);
  }
  if (executable->program) ipu_unload(device->chip, executable->program);
  host_delete(device->host, executable->binary);
  host_delete(device->host, executable);
}

/* An image names a weight by its position among the inputs: ids differ between processes. */
static ipu_result bind_weights(dsdk_device *device, const dsdk_graph *graph, const ipu_image *image,
                               dsdk_executable *executable) {
  for (uint32_t i = 0; i < image->instruction_count; i++) {
    const ipu_instruction *in = &image->instructions[i];
    if (in->opcode != IPU_MATMUL_PACKED || executable->bindings[in->b.slot].address) continue;
    ipu_address *packed = &executable->bindings[in->b.slot].address;
    uint64_t input = in->b.slot - executable->slots.packed;
    ipu_result result =
        acquire_weight(device, graph->constant_ids[input], graph->call->inputs[input], packed);
    if (result != IPU_SUCCESS) return result;
  }
  return IPU_SUCCESS;
}

/* Puts the program for these values of the binary's expressions on the chip. */
static ipu_result link_and_load(dsdk_device *device, const ipu_image *binary, uint64_t bytes,
                                const int64_t *values, dsdk_executable *executable,
                                dsdk_prepared *prepared) {
  uint64_t size = image_bytes(binary->instruction_count);
  ipu_image *image = host_new(device->host, size);
  if (!image) return IPU_NO_RESOURCES;
  ipu_result result = link_image(device->host, binary, bytes, values, executable->slots, image);
  if (result == IPU_SUCCESS) result = ipu_load(device->chip, image, size, &executable->program);
  prepared->workspace_bytes = image->scratch_bytes;
  host_delete(device->host, image);
  return result;
}

static dsdk_executable *new_executable(dsdk_device *device, slots slots) {
  dsdk_executable *executable =
      host_new(device->host, sizeof *executable + slots.count * sizeof(ipu_binding));
  if (executable) executable->slots = slots;
  return executable;
}

static dsdk_status hand_over(dsdk_device *device, dsdk_executable *executable, ipu_result result,
                             dsdk_prepared *prepared, dsdk_sink *sink) {
  if (result == IPU_SUCCESS) {
    prepared->executable = executable;
  } else {
    release(device, executable);
  }
  return checked(result, sink);
}

/* A static graph is linked at once. A symbolic one keeps its binary for `specialize`. */
static dsdk_status load(dsdk_device *device, const dsdk_graph *graph, const void *binary,
                        uint64_t bytes, dsdk_prepared *prepared, dsdk_sink *sink) {
  const ipu_image *image = binary;
  if (bytes < image_bytes(graph->node_count) || image->format != IPU_IMAGE_FORMAT) {
    return checked(IPU_BAD_IMAGE, sink);
  }
  dsdk_executable *executable = new_executable(device, slots_of(graph));
  if (!executable) return checked(IPU_NO_RESOURCES, sink);
  ipu_result result = bind_weights(device, graph, image, executable);
  if (result == IPU_SUCCESS && !symbols_in(graph)) {
    result = link_and_load(device, image, bytes, NULL, executable, prepared);
  } else if (result == IPU_SUCCESS && (executable->binary = host_new(device->host, bytes))) {
    memcpy(executable->binary, binary, executable->bytes = bytes);
  } else if (result == IPU_SUCCESS) {
    result = IPU_NO_RESOURCES;
  }
  return hand_over(device, executable, result, prepared, sink);
}

static dsdk_status compile(dsdk_device *device, const dsdk_graph *graph,
                           const dsdk_compilation *compilation, dsdk_prepared *prepared,
                           dsdk_sink *sink) {
  uint64_t relocations = symbols_in(graph) ? graph->node_count * INSTRUCTION_RELOCATIONS : 0;
  uint64_t bytes = image_bytes(graph->node_count) + relocations * sizeof(relocation);
  ipu_image *binary = host_new(device->host, bytes);
  if (!binary) return checked(IPU_NO_RESOURCES, sink);
  dsdk_status status = translate(graph, compilation, binary, &bytes, sink);
  if (status == DSDK_OK) status = load(device, graph, binary, bytes, prepared, sink);
  if (status == DSDK_OK) compilation->store(compilation->context, binary, bytes);
  host_delete(device->host, binary);
  return status;
}

static dsdk_status specialize(dsdk_device *device, const dsdk_call *call, const int64_t *values,
                              dsdk_prepared *prepared, dsdk_sink *sink) {
  const dsdk_executable *compiled = call->executable;
  dsdk_executable *executable = new_executable(device, compiled->slots);
  if (!executable) return checked(IPU_NO_RESOURCES, sink);
  executable->borrows_weights = 1; /* the host releases `compiled` after this one */
  memcpy(executable->bindings, compiled->bindings, compiled->slots.count * sizeof(ipu_binding));
  ipu_result result =
      link_and_load(device, compiled->binary, compiled->bytes, values, executable, prepared);
  return hand_over(device, executable, result, prepared, sink);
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

const dsdk_symbolic_table symbolic_table = {
    .size = sizeof symbolic_table,
    .specialize = specialize,
};
