#include "graph/compiler.h"

#include "graph/program.h"
#include "kernels/registry.h"
#include "runtime/host.h"
#include "runtime/memory.h"
#include "runtime/stream.h"

/* ---- Claiming ------------------------------------------------------------------------------ */

/* A node is what its kernel would be, if that is a mapping. */
static dsdk_status describe_node(const simd_path *simd, const dsdk_node *node, map_step *step,
                                 dsdk_sink *sink) {
  const dsdk_kernel *const families[] = {elementwise_kernels, movement_kernels, quantizing_kernels};
  for (size_t i = 0; i < sizeof families / sizeof *families; i++) {
    for (const dsdk_kernel *kernel = families[i]; kernel->op; kernel++) {
      if (strcmp(kernel->op, node->op) != 0 || kernel->op_version != node->op_version) continue;
      const mapped_op *op = kernel->data;
      if (op) return op->describe(simd, op, node->call, step, sink);
    }
  }
  return dsdk_fail(sink, DSDK_UNSUPPORTED, "only elementwise ops are fused");
}

static dsdk_status claim(dsdk_device *device, const dsdk_node *node, uint64_t *group,
                         dsdk_sink *sink) {
  map_step step;
  TRY(describe_node(device->simd, node, &step, sink));
  const dsdk_tensor *out = node->call->outputs[0];
  *group = out->rank; /* a hash of the shape */
  for (uint32_t axis = 0; axis < out->rank; axis++) {
    *group = (*group * UINT64_C(0x9e3779b97f4a7c15)) ^ (uint64_t)out->shape[axis];
  }
  return DSDK_OK;
}

/* ---- Compiling ----------------------------------------------------------------------------- */

static bool is_symbolic(const dsdk_graph *graph) {
  return graph->size > offsetof(dsdk_graph, symbol_count) && graph->symbol_count > 0;
}

static bool same_shape(const dsdk_graph *graph, const dsdk_tensor *a, const dsdk_tensor *b) {
  if (a->rank != b->rank) return false;
  if (is_symbolic(graph)) {
    return memcmp(a->expressions, b->expressions, a->rank * sizeof *a->expressions) == 0;
  }
  return a->rank == 0 || memcmp(a->shape, b->shape, a->rank * sizeof *a->shape) == 0;
}

static dsdk_status describe_graph(const simd_path *simd, const dsdk_graph *graph, map_step *steps,
                                  dsdk_sink *sink) {
  for (uint32_t n = 0; n < graph->node_count; n++) {
    const dsdk_node *node = graph->nodes[n];
    if (!same_shape(graph, node->call->outputs[0],
                    graph->call->outputs[0])) { /* their hashes are equal */
      return dsdk_fail(sink, DSDK_UNSUPPORTED, "the nodes differ in shape");
    }
    TRY(describe_node(simd, node, &steps[n], sink));
  }
  return DSDK_OK;
}

/* One allocation, or NULL. */
static program *build(dsdk_device *device, const dsdk_graph *graph, const map_step *steps) {
  uint32_t count = graph->call->input_count + graph->call->output_count;
  size_t bytes = sizeof(program) + count * sizeof(program_operand) +
                 graph->node_count * NODE_INSTRUCTIONS * sizeof(instruction);
  program *self = host_allocate(device->host, bytes);
  if (!self) return NULL;
  self->base.pool = device->pool;
  self->input_count = (int)graph->call->input_count;
  self->operand_count = (int)count;
  self->operands = (program_operand *)(self + 1);
  self->instructions = (instruction *)(self->operands + count);

  for (uint32_t i = 0; graph->aliases && i < graph->call->output_count; i++) {
    if (graph->aliases[i] != DSDK_NO_VALUE)
      self->operands[self->input_count + i].mode = ACCESS_DEFERRED;
  }
  for (uint32_t n = 0; n < graph->node_count; n++) self->element_cost += steps[n].element_cost;
  self->widest = program_translate(self, graph, steps);
  program_join_quantized_sum(self, device->simd);
  if (!is_symbolic(graph)) program_lay_out(self, graph->call, device->simd);
  return self;
}

/* It takes microseconds, so there is no binary to store. */
static dsdk_status compile(dsdk_device *device, const dsdk_graph *graph,
                           const dsdk_compilation *compilation, dsdk_prepared *prepared,
                           dsdk_sink *sink) {
  if (compilation->progress(compilation->context, 0) == DSDK_CANCELLED) {
    return dsdk_fail(sink, DSDK_CANCELLED, "the compilation was cancelled");
  }
  map_step *steps = host_allocate(device->host, graph->node_count * sizeof *steps);
  if (!steps) return out_of_host_memory(sink);
  dsdk_status status = describe_graph(device->simd, graph, steps, sink);
  if (status == DSDK_OK) {
    prepared->executable = (dsdk_executable *)build(device, graph, steps);
    if (!prepared->executable) status = out_of_host_memory(sink);
  }
  host_free(device->host, steps);
  return status;
}

/* The copy has loops and operands of its own, and shares the instructions. */
static dsdk_status specialize(dsdk_device *device, const dsdk_call *call, const int64_t *values,
                              dsdk_prepared *prepared, dsdk_sink *sink) {
  const program *generic = (const program *)call->executable;
  size_t bytes = sizeof *generic + (size_t)generic->operand_count * sizeof(program_operand);
  program *self = host_allocate(device->host, bytes);
  if (!self) return out_of_host_memory(sink);
  memcpy(self, generic, bytes);
  self->operands = (program_operand *)(self + 1);
  program_lay_out(self, call, device->simd);
  prepared->executable = (dsdk_executable *)self;
  return DSDK_OK;
}

/* ---- Launching ----------------------------------------------------------------------------- */

/* All that a queued launch needs. Only the operands that the graph has are queued. */
typedef struct {
  const program *program;
  trace_ticket ticket;
  union {
    char *address;
    _Alignas(16) char scalar[16];
  } operands[PROGRAM_OPERANDS];
} launch;

static dsdk_status run_launch(void *arguments, dsdk_sink *sink) {
  launch *self = arguments;
  uint64_t start = trace_begin(&self->ticket);
  char *data[PROGRAM_OPERANDS];
  for (int i = 0; i < self->program->operand_count; i++) {
    bool is_scalar = self->program->operands[i].is_scalar;
    data[i] = is_scalar ? self->operands[i].scalar : self->operands[i].address;
  }
  program_run(self->program, data);
  trace_end(&self->ticket, DSDK_TRACE_KERNEL, NULL, start);
  return DSDK_OK;
}

static dsdk_status launch_graph(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  const program *plan = (const program *)call->executable;
  launch self;
  self.program = plan;
  self.ticket = trace_ticket_for(&device->tracer, sink->correlation_id);
  for (int i = 0; i < plan->operand_count && plan->work.count > 0; i++) {
    const dsdk_tensor *tensor = graph_operand(call, i);
    if (plan->operands[i].is_scalar) {
      copy_scalar(self.operands[i].scalar, tensor);
    } else {
      self.operands[i].address = memory_address(tensor->memory, tensor->offset);
    }
  }
  size_t size = offsetof(launch, operands) + plan->operand_count * sizeof *self.operands;
  return stream_submit(call->stream, run_launch, &self, size, plan->base.cost, sink);
}

const dsdk_graph_table graph_table = {
    .size = sizeof(dsdk_graph_table),
    .flags = DSDK_GRAPH_NO_VIEWS,
    .accepts = ACCEPTS_ANY_OPERAND,
    .max_nodes = PROGRAM_NODES,
    .max_operands = PROGRAM_OPERANDS,
    .claim = claim,
    .compile = compile,
    .launch = launch_graph,
    .release = kernel_release,
};

const dsdk_symbolic_table symbolic_table = {
    .size = sizeof(dsdk_symbolic_table),
    .specialize = specialize,
};
