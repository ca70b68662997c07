/* From nodes to instructions. A value has its stored dtype in its register, so each node rounds as
 * its kernel would. */
#include "graph/program.h"

#define MOST_VALUES (PROGRAM_OPERANDS + PROGRAM_NODES)
#define UNPLACED UINT16_MAX

typedef struct {
  program *program;
  register_id homes[MOST_VALUES];
  uint32_t last_readers[MOST_VALUES];
  register_id spare[PROGRAM_REGISTERS]; /* a stack: the last one freed is the warmest */
  int spare_count;
  int widest;
} translation;

static register_id take_register(translation *self) {
  if (self->spare_count > 0) return self->spare[--self->spare_count];
  return (register_id)self->program->register_count++;
}

static void free_register(translation *self, register_id id) {
  if (id >= self->program->operand_count) self->spare[self->spare_count++] = id;
}

static void emit(translation *self, instruction next) {
  self->program->instructions[self->program->instruction_count++] = next;
}

static void emit_node(translation *self, const dsdk_node *node, const map_step *step) {
  instruction compute = {.routine = step->routine};
  for (int i = 0; i < step->input_count; i++) {
    compute.in[i] = self->homes[node->inputs[i]];
    if (!step->formats[1 + i].widen) continue;
    instruction widen = {step->formats[1 + i].widen, take_register(self), {compute.in[i]}};
    emit(self, widen);
    compute.in[i] = widen.out;
  }
  register_id *home = &self->homes[node->outputs[0]];
  if (*home == UNPLACED) *home = take_register(self);
  map_routine *narrow = step->formats[OUT].narrow;
  compute.out = narrow ? take_register(self) : *home;
  emit(self, compute);
  if (narrow) {
    emit(self, (instruction){narrow, *home, {compute.out}});
    free_register(self, compute.out);
  }
  for (int i = 0; i < step->input_count; i++) {
    if (step->formats[1 + i].widen) free_register(self, compute.in[i]);
  }
  for (int i = 0; i <= step->input_count; i++) {
    if (step->formats[i].compute_size > self->widest) self->widest = step->formats[i].compute_size;
  }
}

static void retire(translation *self, uint32_t value, uint32_t node) {
  if (self->last_readers[value] != node) return;
  free_register(self, self->homes[value]);
  self->last_readers[value] = DSDK_NO_VALUE; /* a node may read one value twice */
}

int program_translate(program *result, const dsdk_graph *graph, const map_step *steps) {
  translation self = {.program = result, .widest = 1};
  uint32_t inputs = graph->call->input_count;
  result->register_count = result->operand_count;
  for (uint32_t value = 0; value < graph->value_count; value++) {
    self.homes[value] = value < inputs ? (register_id)value : UNPLACED;
  }
  for (uint32_t i = 0; i < graph->call->output_count; i++) {
    self.homes[graph->outputs[i]] = (register_id)(inputs + i);
  }
  for (uint32_t n = 0; n < graph->node_count; n++) {
    const dsdk_node *node = graph->nodes[n];
    self.last_readers[node->outputs[0]] = n;
    for (int i = 0; i < steps[n].input_count; i++) self.last_readers[node->inputs[i]] = n;
  }
  for (uint32_t n = 0; n < graph->node_count; n++) {
    const dsdk_node *node = graph->nodes[n];
    emit_node(&self, node, &steps[n]);
    for (int i = 0; i < steps[n].input_count; i++) retire(&self, node->inputs[i], n);
    retire(&self, node->outputs[0], n);
  }
  return self.widest;
}

void program_join_quantized_sum(program *self, const simd_path *simd) {
  int count = self->instruction_count;
  if ((count != 4 && count != 5) || self->operand_count != self->input_count + 1) return;
  const instruction *a = self->instructions, *b = a + 1, *sum = a + 2, *last = a + count - 1;
  const instruction *relu = count == 5 ? a + 3 : NULL;
  map_routine *const *maps = simd->maps[TYPE_FLOAT32];
  bool adds_both = sum->routine == maps[MAP_ADD] && a->out != b->out &&
                   ((sum->in[0] == a->out && sum->in[1] == b->out) ||
                    (sum->in[0] == b->out && sum->in[1] == a->out));
  bool is_chain = last->in[0] == last[-1].out && last->out == self->input_count &&
                  (!relu || (relu->routine == maps[MAP_RELU] && relu->in[0] == sum->out));
  if (!adds_both || !is_chain) return;
  const quantizing_routines *routines = simd->quantizing;
  for (element_type type = 0; type < TYPE_COUNT; type++) {
    map_routine *dequantize = routines->dequantize[type][ONE_SCALE_AND_ZERO];
    if (a->routine != dequantize || b->routine != dequantize ||
        last->routine != routines->quantize[type][ONE_SCALE_AND_ZERO]) {
      continue;
    }
    instruction joined = {
        routines->sum[type][relu != NULL],
        last->out,
        {a->in[0], a->in[1], a->in[2], b->in[0], b->in[1], b->in[2], last->in[1], last->in[2]}};
    for (int i = 0; i < QUANTISED_SUM_INPUTS; i++) {
      if (joined.in[i] >= self->input_count) return;
    }
    self->instructions[0] = joined;
    self->instruction_count = 1;
    return;
  }
}
