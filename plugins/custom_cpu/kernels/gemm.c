/* Runs the tasks of a matrix product. */
#include "kernels/gemm.h"

/* One task. `out` has the compute type and dense rows. So has `bias`, unless its data is NULL. */
typedef struct {
  int64_t rows, columns, first_row, first_column;
  tile a, b, out, bias, residual;
  tile stored_out; /* where `out` belongs, if it is staged */
  const char *row_bias;
  const gemm_source *source;
  kept_panels kept; /* of all of b */
  char *scratch;
} block;

typedef struct {
  const gemm *plan;
  const operands *at;
  const gemm_source *source;
  kept_panels kept;
} gemm_job;

#define LONGEST_BURST (64 * CACHE_LINE) /* of prefetches; a longer one only waits for memory */

/* Runs of bytes to prefetch, `share` of them before each strip. */
typedef struct {
  const char *first;
  int64_t pitch, count, bytes, share;
} runs;

/* The terms from `k` on, for the block's columns from `column` on. `part` says how many there are
 * of each, and where b is. */
typedef struct {
  int64_t k, column;
  product part;
  bool stages_a, has_tiny_b;
  runs next_b;
} pass;

/* Activates sums that have all their terms, and joins the residual, while they are in the L1 cache.
 * `residual` starts where they do, and `buffer` holds a row of it that is not dense. */
static void finish(const gemm *self, const product *done, tile residual, char *buffer) {
  if (!self->activation && !self->join_residual) return;
  for (int64_t row = 0; row < done->rows; row++) {
    char *values = done->c + row * done->c_pitch;
    if (self->activation) convert(self->activation, values, values, done->columns);
    if (!self->join_residual) continue;
    const void *terms[] = {
        values, tile_read(&self->type, tile_from(residual, row, 0), 1, done->columns, buffer)};
    self->join_residual(values, terms, done->columns);
  }
}

static void unstage(const gemm *self, const block *task, const product *done, int64_t row,
                    int64_t column) {
  if (!self->stages_out) return;
  tile to = tile_from(task->stored_out, row, column);
  tile_store(&self->type, &to, done->rows, done->columns, done->c, done->c_pitch);
}

/* A last panel with very few columns costs as much as half a full one, and dot products cost less.
 * Returns how many columns that is, having made each of them dense. */
static int64_t split_off_edge(const gemm *self, const block *task, const product *part) {
  int64_t edge = part->columns % self->panel_columns, size = self->type.compute_size;
  bool is_few = edge > 0 && edge <= DOT_COLUMNS && 4 * edge <= self->panel_columns;
  bool has_dots = self->routines->dots && !self->a_is_made && !self->b.pairs;
  if (!is_few || !has_dots || part->depth < SHORTEST_DOT) return 0;
  tile panel = {(char *)part->b + part->columns / self->panel_columns * part->panel_pitch,
                part->b_pitch, size};
  tile columns = {task->scratch + self->edge_at, size, part->depth * size};
  self->type.copy(&columns, &panel, part->depth, edge, (int)size);
  return edge;
}

static void multiply_edge(const gemm *self, const block *task, product part, int64_t edge) {
  int64_t size = self->type.compute_size, skipped = part.columns * size;
  part.c += skipped;
  if (part.addend) part.addend += skipped;
  if (part.residual) part.residual += skipped;
  part.columns = edge;
  part.b = task->scratch + self->edge_at;
  part.b_pitch = part.depth * size;
  self->routines->dots(&part);
}

/* ---- Prefetching: what the next strip or pass needs arrives while the arithmetic goes on --- */

/* A kept b comes from memory. The strips of a pass each fetch their share of the next pass, which
 * follows it. A single strip reads at a steady pace, which the hardware follows. */
static prefetch_walk next_kept_b(const block *task, const product *part, int64_t bytes) {
  int64_t strips = divide_up(task->rows, STRIP_ROWS);
  if (strips == 1) return (prefetch_walk){(uintptr_t)part->b, 0};
  return (prefetch_walk){(uintptr_t)part->b + (uintptr_t)bytes, divide_up(STRIP_BYTES, strips)};
}

/* What the next pass will pack, if b has dense rows or columns. */
static runs next_stored_b(const gemm *self, const block *task, int64_t k) {
  int64_t depth = min64(self->depth.step, self->depth.extent - k), size = self->type.size;
  bool packs = self->method == GEMM_PACKED || (self->method == GEMM_CONSTANT && self->b_is_matrix);
  if (!packs || self->a_is_made || self->b_is_made || depth == 0) {
    return (runs){0};
  }
  tile b = tile_from(task->b, k, 0);
  if (self->b.pairs) b.row_stride /= 2, depth *= 2;
  runs next = {0};
  if (b.column_stride == size) next = (runs){b.data, b.row_stride, depth, task->columns * size, 0};
  if (b.row_stride == size) next = (runs){b.data, b.column_stride, task->columns, depth * size, 0};
  next.share = divide_up(next.count, divide_up(task->rows, STRIP_ROWS));
  return next.share * next.bytes <= LONGEST_BURST ? next : (runs){0};
}

static void prefetch_share(runs *next) {
  for (int64_t i = 0; i < next->share && next->count > 0; i++, next->count--) {
    for (int64_t at = 0; at < next->bytes; at += CACHE_LINE)
      __builtin_prefetch(next->first + at, 0, 2);
    if (next->count > 1) next->first += next->pitch;
  }
}

static void prefetch_stored_out(const gemm *self, const block *task, int64_t row, int64_t rows) {
  tile out = tile_from(task->stored_out, row, 0);
  if (!self->stages_out || out.column_stride != self->type.size) return;
  prefetch_share(&(runs){out.data, out.row_stride, rows, task->columns * self->type.size, rows});
}

/* Each strip fetches the next, and the last one the start of the next pass. */
static int64_t distance_to_next_a(const gemm *self, const block *task, const pass *current,
                                  int64_t row) {
  const product *part = &current->part;
  if (current->stages_a || self->a_is_made) return 0;
  if (row + STRIP_ROWS < task->rows) return STRIP_ROWS * part->a_pitch;
  return part->depth * self->type.compute_size - row * part->a_pitch;
}

/* ---- Passes -------------------------------------------------------------------------------- */

/* Whether a pass finds whole pairs side by side in a. */
static bool has_pairs(const gemm *self, tile a, int64_t end) {
  return self->b.pairs && a.column_stride == PAIR_BYTES && 2 * end <= factor_terms(&self->b);
}

static void stage_pairs(const gemm *self, tile a, int64_t rows, int64_t k, int64_t depth,
                        char *staged) {
  int64_t terms = min64(2 * depth, factor_terms(&self->b) - 2 * k), size = PAIR_BYTES / 2;
  tile pairs = {staged, depth * PAIR_BYTES, size};
  a.column_stride /= 2;
  self->type.copy(&pairs, &a, rows, terms, (int)size);
  for (int64_t row = 0; terms % 2 && row < rows; row++) {
    memset(tile_from(pairs, row, terms).data, 0, (size_t)size);
  }
}

/* Makes up to STAGED_A_ROWS rows of a ready, from `row` on. */
static void ready_rows(const gemm *self, const block *task, const pass *current, int64_t row,
                       const char *found[]) {
  int64_t rows = min64(STAGED_A_ROWS, task->rows - row), depth = current->part.depth;
  char *staged = task->scratch + self->a_at;
  tile a = tile_from(task->a, row, current->k);
  if (self->a_is_made) {
    task->source->find_a(task->source->context, task->a.data, current->k, depth,
                         task->first_row + row, rows, found, staged);
  } else if (current->stages_a && self->b.pairs) {
    stage_pairs(self, a, rows, current->k, depth, staged);
  } else if (current->stages_a) {
    tile_load(&self->type, &a, rows, depth, staged, current->part.a_pitch);
  }
}

static product_routine *routine_for(const gemm *self, const block *task, const pass *current) {
  const product *part = &current->part;
  const pair_routines *pairs = self->b.pairs;
  if (pairs) {
    bool has_tiny =
        current->has_tiny_b || pairs->has_tiny(part->a, part->a_pitch, part->rows, part->depth);
    return has_tiny ? pairs->exact_strip : pairs->strip;
  }
  bool is_in_place = self->method == GEMM_STREAMED && part->b != task->scratch + self->b_at;
  bool sweeps = is_in_place && self->blocks.loops[1].extent == 1;
  return sweeps ? self->routines->sweep : self->routines->strip;
}

static void run_pass(const gemm *self, const block *task, pass current) {
  product *part = &current.part;
  int64_t size = self->type.compute_size, k = current.k, column = current.column;
  int64_t edge = split_off_edge(self, task, part), columns = part->columns;
  bool is_last = k + part->depth == self->depth.extent;
  tile addend = k > 0 ? task->out : task->bias;
  current.stages_a = self->stages_a && !has_pairs(self, task->a, k + part->depth);
  part->a_pitch = current.stages_a ? part->depth * size : task->a.row_stride;
  part->c_pitch = task->out.row_stride;
  part->addend_pitch = addend.row_stride;
  part->residual_pitch = task->residual.row_stride;
  part->rectifies = is_last && self->rectifies;
  if (!task->kept.panels) part->ahead.address = (uintptr_t)part->b;
  int64_t walked = part->ahead.stride * (part->depth * columns * size / STRIP_BYTES);
  const char *found[STAGED_A_ROWS];
  for (int64_t row = 0; row < task->rows; row += STRIP_ROWS) {
    int64_t within = row % STAGED_A_ROWS;
    if (within == 0) ready_rows(self, task, &current, row, found);
    part->a = current.stages_a ? task->scratch + self->a_at + within * part->a_pitch
                               : tile_from(task->a, row, k).data;
    part->a_rows = self->a_is_made ? found + within : NULL;
    part->rows = min64(STRIP_ROWS, task->rows - row);
    part->c = tile_from(task->out, row, column).data;
    part->addend = addend.data ? tile_from(addend, row, column).data : NULL;
    part->row_bias = k == 0 && task->row_bias ? task->row_bias + row * size : NULL;
    tile residual = tile_from(task->residual, row, column);
    part->residual = is_last && self->adds_residual ? residual.data : NULL;
    part->next_a = distance_to_next_a(self, task, &current, row);
    prefetch_share(&current.next_b);
    if (is_last) prefetch_stored_out(self, task, row, part->rows);
    part->columns = columns - edge;
    routine_for(self, task, &current)(part);
    part->ahead.address += (uintptr_t)walked;
    if (edge) multiply_edge(self, task, *part, edge);
    part->columns = columns;
    if (!is_last) continue;
    finish(self, part, residual, task->scratch + self->residual_at);
    unstage(self, task, part, row, column);
  }
}

/* Finds or makes the panels of a pass. */
static void find_panels(const gemm *self, const block *task, pass *current) {
  const simd_path *simd = self->device->simd;
  product *part = &current->part;
  int64_t k = current->k, panels = divide_up(part->columns, self->panel_columns);
  if (task->kept.panels) {
    int64_t start = task->first_column * self->type.compute_size;
    int64_t row_bytes = panels * self->panel_bytes;
    read_from_panels(part, simd, task->kept.panels + start * self->depth.extent + k * row_bytes,
                     part->depth);
    part->ahead = next_kept_b(task, part, part->depth * row_bytes);
    current->has_tiny_b = self->b.pairs && memchr(task->kept.has_tiny + start / STRIP_BYTES, true,
                                                  (size_t)divide_up(row_bytes, STRIP_BYTES));
    return;
  }
  char *packed = task->scratch + self->b_at;
  if (self->b_is_made) {
    task->source->pack_b(task->source->context, task->b.data, k, part->depth, task->first_column,
                         part->columns, packed);
  } else {
    factor_pack(simd, &self->b, tile_from(task->b, 0, current->column).data, k, part->depth,
                part->columns, packed);
  }
  read_from_panels(part, simd, packed, part->depth);
  current->has_tiny_b = self->b.pairs && self->b.pairs->has_tiny(
                                             packed, 0, 1, panels * part->panel_pitch / PAIR_BYTES);
  current->next_b = next_stored_b(self, task, k + part->depth);
}

static void multiply_by_strips(const gemm *self, const block *task) {
  /* A last panel that is not full is always packed, so that nothing is read past b's edge. */
  int64_t full_panels = task->columns - task->columns % self->panel_columns;
  int64_t streamed = self->method == GEMM_STREAMED ? full_panels : 0;
  int64_t k = 0;
  do { /* once even if there are no terms, to write the zeros */
    int64_t depth = min64(self->depth.step, self->depth.extent - k);
    if (streamed > 0) {
      product part = {.columns = streamed,
                      .depth = depth,
                      .b = tile_from(task->b, k, 0).data,
                      .b_pitch = task->b.row_stride,
                      .panel_pitch = self->panel_bytes};
      run_pass(self, task, (pass){.k = k, .part = part});
    }
    if (streamed < task->columns) {
      pass rest = {.k = k,
                   .column = streamed,
                   .part = {.columns = task->columns - streamed, .depth = depth}};
      find_panels(self, task, &rest);
      run_pass(self, task, rest);
    }
    k += depth;
  } while (k < self->depth.extent);
}

/* Gives `part` its step of the depth from `k` on. */
static void take_step(const gemm *self, product *part, tile a, tile b, int64_t k, char *scratch) {
  a = tile_from(a, 0, k);
  part->depth = min64(self->depth.step, self->depth.extent - k);
  part->a = self->stages_a ? scratch + self->a_at : a.data;
  part->a_pitch = self->stages_a ? part->depth * self->type.compute_size : a.row_stride;
  if (self->stages_a) {
    tile_load(&self->type, &a, part->rows, part->depth, scratch + self->a_at, part->a_pitch);
  }
  part->b = tile_from(b, k, 0).data;
  part->b_pitch = self->sweeps ? b.row_stride : b.column_stride;
}

static void multiply_in_place(const gemm *self, const block *task) {
  product part = {.rows = task->rows,
                  .columns = task->columns,
                  .c = task->out.data,
                  .c_pitch = task->out.row_stride,
                  .addend = task->bias.data,
                  .residual_pitch = task->residual.row_stride,
                  .row_bias = task->row_bias};
  for (int64_t k = 0; k < self->depth.extent; k += part.depth) {
    take_step(self, &part, task->a, task->b, k, task->scratch);
    bool is_last = k + part.depth == self->depth.extent;
    part.residual = is_last && self->adds_residual ? task->residual.data : NULL;
    part.rectifies = is_last && self->rectifies;
    self->in_place(&part);
    part.addend = part.c;
    part.addend_pitch = part.c_pitch;
    part.row_bias = NULL;
  }
  finish(self, &part, task->residual, task->scratch + self->residual_at);
  unstage(self, task, &part, 0, 0);
}

/* ---- Pieces of the depth ------------------------------------------------------------------- */

static tile piece_sums(const gemm *self, char *workspace, int64_t piece, int64_t column) {
  int64_t size = self->type.compute_size, pitch = self->blocks.loops[0].extent * size;
  tile all = {workspace + self->pieces_at, pitch, size};
  return tile_from(all, piece * self->blocks.loops[1].extent, column);
}

static void multiply_pieces(void *context, int64_t begin, int64_t end, int slot) {
  const gemm_job *job = context;
  const gemm *self = job->plan;
  const loop *columns = &self->blocks.loops[0], *rows = &self->blocks.loops[1];
  tile a = tile_of(job->at->data[GEMM_A], rows, &self->depth, GEMM_A);
  tile b = tile_of(job->at->data[GEMM_B], &self->depth, columns, GEMM_B);
  for (int64_t i = begin; i < end; i++) {
    int64_t piece = i / self->work.count, column = i % self->work.count * columns->step;
    tile sums = piece_sums(self, job->at->workspace, piece, column);
    product part = {.rows = rows->extent,
                    .columns = min64(columns->step, columns->extent - column),
                    .c = sums.data,
                    .c_pitch = sums.row_stride};
    take_step(self, &part, a, tile_from(b, 0, column), piece * self->depth.step,
              job->at->workspace + slot * self->slot_bytes);
    self->in_place(&part);
  }
}

static void add_pieces(const gemm *self, const block *task, char *workspace) {
  map_routine *add = self->device->simd->maps[self->type.compute][MAP_ADD];
  for (int64_t row = 0; row < task->rows; row++) {
    char *out = tile_from(task->out, row, 0).data;
    const char *total = task->bias.data;
    for (int64_t piece = 0; piece < self->pieces; piece++) {
      const char *sums =
          tile_from(piece_sums(self, workspace, piece, task->first_column), row, 0).data;
      if (total) add(out, (const void *[]){total, sums}, task->columns);
      total = total ? out : sums;
    }
  }
  product done = {.rows = task->rows,
                  .columns = task->columns,
                  .c = task->out.data,
                  .c_pitch = task->out.row_stride};
  finish(self, &done, task->residual, task->scratch + self->residual_at);
  unstage(self, task, &done, 0, 0);
}

/* ---- Tasks --------------------------------------------------------------------------------- */

static void multiply_blocks(void *context, int64_t begin, int64_t end, int slot) {
  const gemm_job *job = context;
  const gemm *self = job->plan;
  const loop *columns = &self->blocks.loops[0], *rows = &self->blocks.loops[1];
  char *const *data = job->at->data;
  int64_t size = self->type.compute_size;
  cursor at;
  cursor_seek(&at, &self->blocks, begin);
  for (int64_t i = begin; i < end; i++, cursor_next(&at, &self->blocks)) {
    tile out = tile_of(data[OUT] + at.offsets[OUT], rows, columns, OUT);
    block task = {.rows = cursor_span(&at, &self->blocks, 1),
                  .columns = cursor_span(&at, &self->blocks, 0),
                  .a = tile_of(data[GEMM_A] + at.offsets[GEMM_A], rows, &self->depth, GEMM_A),
                  .b = tile_of(data[GEMM_B] + at.offsets[GEMM_B], &self->depth, columns, GEMM_B),
                  .out = out,
                  .stored_out = out,
                  .residual = tile_of(data[GEMM_RESIDUAL] + at.offsets[GEMM_RESIDUAL], rows,
                                      columns, GEMM_RESIDUAL),
                  .kept = job->kept,
                  .row_bias = self->has_row_bias ? data[GEMM_BIAS] + at.offsets[GEMM_BIAS] : NULL,
                  .source = job->source,
                  .first_row = at.indices[1],
                  .first_column = at.indices[0],
                  .scratch = job->at->workspace + slot * self->slot_bytes};
    if (self->stages_out) {
      task.out = (tile){task.scratch + self->out_at, task.columns * size, size};
    }
    if (self->has_bias) {
      tile bias = tile_of(data[GEMM_BIAS] + at.offsets[GEMM_BIAS], rows, columns, GEMM_BIAS);
      const char *line =
          tile_read(&self->type, bias, 1, task.columns, task.scratch + self->bias_at);
      task.bias = (tile){(char *)line, 0, size};
    }
    if (self->pieces > 1) {
      add_pieces(self, &task, job->at->workspace);
    } else {
      (self->in_place ? multiply_in_place : multiply_by_strips)(self, &task);
    }
  }
}

static void multiply_small(const gemm *self, const operands *at) {
  const loop *columns = &self->blocks.loops[0], *rows = &self->blocks.loops[1];
  product whole = {.rows = rows->extent,
                   .columns = columns->extent,
                   .depth = self->depth.extent,
                   .a = at->data[GEMM_A],
                   .a_pitch = rows->strides[GEMM_A],
                   .b = at->data[GEMM_B],
                   .b_pitch = self->depth.strides[GEMM_B],
                   .c = at->data[OUT],
                   .c_pitch = rows->strides[OUT],
                   .addend = self->has_bias ? at->data[GEMM_BIAS] : NULL};
  self->routines->small(&whole);
  finish(self, &whole, tile_of(at->data[GEMM_RESIDUAL], rows, columns, GEMM_RESIDUAL), NULL);
}

void gemm_run(const gemm *self, const operands *at, const gemm_source *source) {
  if (self->method == GEMM_SMALL) {
    multiply_small(self, at);
    return;
  }
  gemm_job job = {.plan = self, .at = at, .source = source};
  if (self->method == GEMM_CONSTANT)
    job.kept = factor_keep(self->device, at, GEMM_B, &self->b, self->depth.step, self->b_is_matrix);
  if (self->pieces > 1) pool_run(self->device->pool, self->piece_work, multiply_pieces, &job);
  pool_run(self->device->pool, self->work, multiply_blocks, &job);
}
