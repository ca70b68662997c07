/* Preparing kernels and graphs, and running the programs that plans are made of. */
#include <stdlib.h>

#include "internal.h"

static dsdk_status prepare(host_device *device, host_executable *executable, host_request request,
                           host_resource *generic, host_error *error) {
  const dsdk_kernel *kernel = executable->kernel;
  dsdk_prepared prepared = {.size = sizeof prepared};
  request.out = &prepared;
  request.sink.correlation_id = executable->label;
  uint64_t start = host_now();
  dsdk_status status = call_with_retry(device, &request, error);
  if (is_profiled(device)) host_profile_span(device, HOST_RECORD_PREPARE, executable->label, start);
  HOST_TRY(status);
  executable->call.executable = prepared.executable;
  executable->workspace_bytes = prepared.workspace_bytes;
  bool is_released = prepared.executable && kernel->release;
  if (!is_released && !generic) return DSDK_OK;
  host_resource fields = {.kind = HOST_EXECUTABLE,
                          .pointer = prepared.executable,
                          .kernel = is_released ? kernel : NULL,
                          .generic = host_retain(generic),
                          .bin = -1};
  return resource_adopt(device, fields, &executable->resource, error);
}

dsdk_status host_prepare(host_device *device, host_executable *executable, host_error *error) {
  executable->call.kernel_data = executable->kernel->data;
  host_request request = {
      .name = CALL_PREPARE, .kernel = executable->kernel, .in = &executable->call};
  return prepare(device, executable, request, NULL, error);
}

dsdk_status host_claim(host_device *device, const dsdk_node *node, uint64_t *group,
                       host_error *error) {
  *group = 0;
  return device_call(device, &(host_request){.name = CALL_CLAIM, .in = node, .out = group}, error);
}

dsdk_status host_compile(host_device *device, host_executable *executable, const dsdk_graph *graph,
                         const dsdk_compilation *compilation, const void *binary, uint64_t bytes,
                         host_error *error) {
  executable->kernel = &device->plugin->graph_kernel;
  host_request request = {.name = CALL_COMPILE, .in = graph, .compilation = compilation};
  if (binary) request = (host_request){.name = CALL_LOAD, .in = graph, .binary = binary};
  request.amount = bytes;
  return prepare(device, executable, request, NULL, error);
}

dsdk_status host_specialize(host_device *device, host_executable *executable,
                            const host_executable *generic, const int64_t *values,
                            host_error *error) {
  executable->call.executable = generic->call.executable;
  host_request request = {.name = CALL_SPECIALIZE, .in = &executable->call, .values = values};
  return prepare(device, executable, request, generic->resource, error);
}

/* `tensors` and `accesses` have room for the step's operands, and `operands` for three more. */
static dsdk_status launch_with(const host_step *step, host_stream *stream, const host_slot *slots,
                               const host_cell *cells, dsdk_tensor *tensors,
                               const dsdk_tensor **operands, host_access *accesses,
                               host_error *error) {
  const host_executable *executable = step->executable;
  dsdk_call call = executable->call;
  host_work work = {.accesses = accesses,
                    .label = executable->label,
                    .checks_indices = executable->checks_indices};
  /* A NULL on each side of both lists makes a plugin's index that is off by one fail loudly. */
  operands[0] = operands[call.input_count + 1] = operands[step->place_count + 2] = NULL;
  for (uint32_t i = 0; i < step->place_count; i++) {
    const host_place *place = &step->places[i];
    const dsdk_tensor *seen =
        i < call.input_count ? call.inputs[i] : call.outputs[i - call.input_count];
    operands[i + 1 + (i >= call.input_count)] = seen ? &tensors[i] : NULL;
    if (!seen) continue;
    tensors[i] = *seen;
    if (place->cell >= 0) {
      tensors[i].scalar = cells[place->cell].bytes;
    } else if (slots[place->slot].block) {
      const host_slot *slot = &slots[place->slot];
      tensors[i].memory = slot->block->memory;
      tensors[i].offset = slot->offset + (uint64_t)place->offset;
      resource_used(slot->block, stream);
      accesses[work.count++] = (host_access){.block = slot->block,
                                             .low = tensors[i].offset + (uint64_t)place->low,
                                             .high = tensors[i].offset + (uint64_t)place->high,
                                             .use = i < call.input_count ? HOST_READ
                                                    : place->dense       ? HOST_OVERWRITE
                                                                         : HOST_WRITE};
    }
  }
  call.inputs = operands + 1;
  call.outputs = operands + call.input_count + 2;
  call.stream = stream->handle;

  host_resource *workspace = NULL;
  if (executable->lent_workspace.block) {
    call.workspace = executable->lent_workspace.block->memory;
    call.workspace_offset = executable->lent_workspace.offset;
    resource_used(executable->lent_workspace.block, stream);
  } else if (executable->workspace_bytes) {
    HOST_TRY(host_allocate(stream, executable->workspace_bytes, &workspace, error));
    call.workspace = workspace->memory;
    resource_used(workspace, stream);
  }
  resource_used(executable->resource, stream);
  host_request request = {.name = CALL_LAUNCH, .kernel = executable->kernel, .in = &call};
  dsdk_status status = stream_submit(stream, &request, &work, error);
  host_drop(workspace);
  return status;
}

static dsdk_status launch(const host_step *step, host_stream *stream, const host_slot *slots,
                          const host_cell *cells, host_error *error) {
  size_t count = step->place_count;
  if (count <= HOST_MAX_OPERANDS) {
    dsdk_tensor tensors[HOST_MAX_OPERANDS];
    const dsdk_tensor *operands[HOST_MAX_OPERANDS + 3];
    host_access accesses[HOST_MAX_OPERANDS];
    return launch_with(step, stream, slots, cells, tensors, operands, accesses, error);
  }
  dsdk_tensor *tensors =
      malloc(count * (sizeof *tensors + sizeof(host_access)) + (count + 3) * sizeof tensors);
  if (!tensors) return host_fail(error, DSDK_OUT_OF_MEMORY, "no host memory is left");
  host_access *accesses = (host_access *)(tensors + count);
  const dsdk_tensor **operands = (const dsdk_tensor **)(accesses + count);
  dsdk_status status = launch_with(step, stream, slots, cells, tensors, operands, accesses, error);
  free(tensors);
  return status;
}

dsdk_status host_run(const host_program *program, host_stream *stream, host_slot *slots,
                     const host_cell *cells, host_error *error) {
  HOST_TRY(device_check(stream->device, error));
  for (uint32_t index = 0, skipped = 0; index < program->step_count; index++) {
    const host_step *step = &program->steps[index];
    for (uint32_t i = 0; i < step->place_count; i++) {
      int32_t slot = step->places[i].slot;
      if (slot < (int32_t)program->argument_count || slots[slot].block) continue;
      HOST_TRY(host_allocate(stream, program->slot_bytes[slot], &slots[slot].block, error));
    }
    if (skipped) {
      skipped--;
    } else {
      HOST_TRY(step->executable ? launch(step, stream, slots, cells, error)
                                : program->callback(program, index, slots, cells, &skipped, error));
    }
    for (uint32_t i = 0; i < step->place_count; i++) {
      int32_t slot = step->places[i].slot;
      if (slot < (int32_t)program->argument_count || program->last_step[slot] != index) continue;
      host_drop(slots[slot].block);
      slots[slot].block = NULL;
    }
  }
  return DSDK_OK;
}
