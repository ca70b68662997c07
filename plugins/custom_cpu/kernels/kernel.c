#include "kernels/kernel.h"

#include "runtime/memory.h"
#include "runtime/stream.h"

/* All that a queued launch needs. The addresses are found when it runs, as the struct moves. */
typedef struct {
  const dsdk_executable *plan;
  operands at;
  _Alignas(16) char scalars[CALL_OPERANDS][16];
} launch;

static uint32_t operand_count(const dsdk_call *call) {
  return call->input_count + call->output_count;
}

const dsdk_tensor *operand_of(const dsdk_call *call, uint32_t position) {
  if (position == OUT) return call->outputs[0];
  if (position <= call->input_count) return call->inputs[position - 1];
  return position < operand_count(call) ? call->outputs[position - call->input_count] : NULL;
}

void list_operands(const dsdk_call *call, const dsdk_tensor *tensors[MAX_OPERANDS]) {
  for (uint32_t i = 0; i < MAX_OPERANDS; i++) tensors[i] = operand_of(call, i);
}

const dsdk_attribute *find_attribute(const dsdk_call *call, const char *name) {
  for (uint32_t i = 0; i < call->attribute_count; i++) {
    if (strcmp(call->attributes[i]->name, name) == 0) return call->attributes[i];
  }
  return NULL;
}

dsdk_status run_ranges(const dsdk_executable *plan, const operands *at, dsdk_sink *sink) {
  pool_run(plan->pool, plan->work, plan->range, &(kernel_job){plan, at});
  return DSDK_OK;
}

dsdk_status kernel_publish(dsdk_device *device, const dsdk_call *call, const dsdk_executable *plan,
                           size_t plan_bytes, int64_t workspace_bytes, dsdk_prepared *prepared,
                           dsdk_sink *sink) {
  dsdk_executable *copy = host_allocate(device->host, plan_bytes);
  if (!copy) return out_of_host_memory(sink);
  memcpy(copy, plan, plan_bytes);
  copy->pool = device->pool;
  copy->has_workspace = workspace_bytes > 0;
  for (uint32_t i = 0; i < operand_count(call); i++) {
    const dsdk_tensor *tensor = operand_of(call, i);
    copy->in_memory[i] = tensor && !(tensor->flags & DSDK_TENSOR_SCALAR) && !is_empty(tensor);
    if (tensor && is_constant(tensor)) copy->packed = &device->packed;
  }
  prepared->executable = copy;
  prepared->workspace_bytes = (uint64_t)workspace_bytes;
  return DSDK_OK;
}

static dsdk_status run_launch(void *arguments, dsdk_sink *sink) {
  launch *self = arguments;
  for (int i = 0; i < CALL_OPERANDS; i++) {
    if (!self->plan->in_memory[i]) self->at.data[i] = self->scalars[i];
  }
  uint64_t start = trace_begin(&self->at.ticket);
  if (self->plan->packed) packed_enter(self->plan->packed);
  dsdk_status status = self->plan->run(self->plan, &self->at, sink);
  if (self->plan->packed) packed_leave(self->plan->packed);
  trace_end(&self->at.ticket, DSDK_TRACE_KERNEL, NULL, start);
  return status;
}

dsdk_status kernel_launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  const dsdk_executable *plan = call->executable;
  launch self;
  self.plan = plan;
  self.at.ticket = trace_ticket_for(&device->tracer, sink->correlation_id);
  self.at.workspace =
      plan->has_workspace ? memory_address(call->workspace, call->workspace_offset) : NULL;
  for (uint32_t i = 0; i < operand_count(call); i++) {
    const dsdk_tensor *tensor = operand_of(call, i);
    if (plan->in_memory[i]) {
      self.at.data[i] = memory_address(tensor->memory, tensor->offset);
      self.at.memory[i] = tensor->memory;
    } else if (tensor && tensor->flags & DSDK_TENSOR_SCALAR) {
      copy_scalar(self.scalars[i], tensor);
    }
  }
  return stream_submit(call->stream, run_launch, &self, sizeof self, plan->cost, sink);
}

void kernel_release(dsdk_device *device, dsdk_executable *plan) { host_free(device->host, plan); }
