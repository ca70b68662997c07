/* The interpreter. It reaches each instruction once for hundreds of elements. */
#include "graph/program.h"
#include "runtime/host.h"

typedef struct {
  const program *program;
  char *const *data;
} program_job;

typedef struct {
  _Alignas(CACHE_LINE) char buffers[PROGRAM_BUFFER_BYTES];
  char *registers[PROGRAM_REGISTERS];
  char *places[PROGRAM_OPERANDS]; /* where each operand's tile is in memory */
  int64_t rows, columns;
} machine;

static tile tile_at(const program_operand *operand, char *place) {
  return (tile){place, .row_stride = operand->strides[1], .column_stride = operand->strides[0]};
}

/* Points the operands' registers at the tile. */
static void load(const program_job *job, const cursor *at, machine *state) {
  const program *self = job->program;
  int64_t rows = cursor_span(at, &self->tiles, 1), columns = cursor_span(at, &self->tiles, 0);
  bool same_shape = rows == state->rows && columns == state->columns;
  state->rows = rows;
  state->columns = columns;
  for (int i = 0; i < self->operand_count; i++) {
    const program_operand *operand = &self->operands[i];
    char *place = job->data[i], *buffer = state->buffers + operand->buffer_at;
    for (int level = 0; level < self->tiles.depth; level++) {
      place += at->indices[level] * operand->strides[level];
    }
    /* A scalar or a bias is the same tile each time, staged once. */
    if (same_shape && place == state->places[i]) continue;
    state->places[i] = place;
    tile piece = tile_at(operand, place);
    if (operand->mode != ACCESS_STAGED) {
      state->registers[i] = operand->mode == ACCESS_DIRECT ? place : buffer;
    } else if (i < self->input_count) {
      state->registers[i] = (char *)tile_read(&operand->type, piece, rows, columns, buffer);
    } else {
      state->registers[i] = tile_target(&operand->type, piece, rows, columns, buffer);
    }
  }
}

static void execute(const program *self, char *const registers[], int64_t count) {
  for (int i = 0; i < self->instruction_count; i++) {
    const instruction *next = &self->instructions[i];
    const void *in[QUANTISED_SUM_INPUTS];
    for (int j = 0; j < QUANTISED_SUM_INPUTS; j++) in[j] = registers[next->in[j]];
    next->routine(registers[next->out], in, count);
  }
}

static void store(const program *self, const machine *state) {
  for (int i = self->input_count; i < self->operand_count; i++) {
    const program_operand *operand = &self->operands[i];
    tile_write(&operand->type, tile_at(operand, state->places[i]), state->rows, state->columns,
               state->registers[i]);
  }
}

static void run_tiles(void *context, int64_t begin, int64_t end, int slot) {
  const program_job *job = context;
  const program *self = job->program;
  machine state;
  state.rows = state.columns = 0;
  for (int i = self->operand_count; i < self->register_count; i++) {
    state.registers[i] = state.buffers + (i - self->operand_count) * self->buffer_bytes;
  }
  cursor at;
  cursor_seek(&at, &self->tiles, begin);
  for (int64_t i = begin; i < end; i++, cursor_next(&at, &self->tiles)) {
    load(job, &at, &state);
    execute(self, state.registers, state.rows * state.columns);
    store(self, &state);
  }
}

void program_run(const program *self, char *const data[]) {
  pool_run(self->base.pool, self->work, run_tiles, &(program_job){self, data});
}
