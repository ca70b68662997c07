#include "kernels/gemm.h"

/* The most terms that one lane adds in a row. Where terms are alike their rounding errors do not
 * cancel, so longer runs lose accuracy. */
#define BLOCK_DEPTH 256
#define BLOCK_BYTES (256 << 10) /* of packed b: half of a 512 KiB L2 cache */
#define STAGED_A_ROWS (8 * STRIP_ROWS)
#define STAGED_OUT_ROWS (64 * STRIP_ROWS)
#define SHORTEST_ROW_BLOCK (32 * STRIP_ROWS) /* each block of rows packs b again */
#define FEW_PANELS 8
#define CONSTANT_ROW_BLOCK (24 * STRIP_ROWS) /* of a, which stay in the L2 cache while b passes */
#define FEWEST_SHARED_ROWS (4 * STRIP_ROWS)
#define PREFETCHED_BYTES 256

/* Up to these numbers of rows, packing b costs more than it saves. */
#define MOST_STREAMED_ROWS (2 * STRIP_ROWS)
#define MOST_DOT_ROWS 16

/* With few rows, packing is much of the work, and is quicker into a smaller block. */
#define FEW_ROWS (8 * STRIP_ROWS)
#define FEW_ROWS_BLOCK_BYTES (64 << 10)

#define SHORTEST_DOT 64
#define DOT_BLOCK 48

#define SMALL_TERMS 512
#define TASKS_PER_THREAD 4

/* ---- Planning ------------------------------------------------------------------------------ */

static bool is_small(const gemm *self, const gemm_problem *problem) {
  const format *type = &problem->type;
  const loop *columns = &problem->columns;
  int64_t outputs = problem->rows.extent * columns->extent, k = problem->depth.extent;
  return outputs <= SMALL_TERMS && k < SHORTEST_DOT && outputs * k <= SMALL_TERMS &&
         nest_iterations(&problem->batch) == 1 && !problem->b_is_made && !problem->has_row_bias &&
         !problem->has_addend && !self->stages_a && !self->stages_out &&
         is_dense(type, columns, GEMM_B) &&
         (!problem->has_bias || is_dense(type, columns, GEMM_BIAS)) &&
         (!problem->has_residual || is_dense(type, columns, GEMM_RESIDUAL));
}

/* Whether b is one constant matrix for the whole batch, and fills its panels well enough. */
static bool is_worth_keeping(const gemm *self, const gemm_problem *problem) {
  for (int level = 0; level < problem->batch.depth; level++) {
    if (problem->batch.loops[level].strides[GEMM_B] != 0) return false;
  }
  return problem->b_is_constant && problem->depth.extent > 0 &&
         problem->columns.extent >= self->panel_columns;
}

static gemm_method choose_method(const gemm *self, const gemm_problem *problem) {
  int64_t m = problem->rows.extent, n = problem->columns.extent, k = problem->depth.extent;
  if (is_small(self, problem)) return GEMM_SMALL;
  if (is_worth_keeping(self, problem)) return GEMM_CONSTANT;
  if (self->stages_a || problem->b_is_made) return GEMM_PACKED;
  if (self->routines->dots && is_dense(&self->type, &problem->depth, GEMM_B) && k >= SHORTEST_DOT &&
      (m <= MOST_DOT_ROWS || n < self->panel_columns)) {
    return GEMM_DOTS;
  }
  bool streams = m <= MOST_STREAMED_ROWS && is_dense(&self->type, &problem->columns, GEMM_B);
  return streams ? GEMM_STREAMED : GEMM_PACKED;
}

/* A block is one group of the packed b. Nothing is packed again, so the rows are cut freely. */
static void choose_constant_blocks(gemm *self, loop *rows, loop *columns, int64_t batch,
                                   int64_t threads) {
  cut(&self->depth, divide_up(self->depth.extent, BLOCK_DEPTH), 1);
  columns->step = GROUP_PANELS * self->panel_columns;
  int64_t groups = batch * divide_up(columns->extent, columns->step);
  int64_t down = divide_up(rows->extent, CONSTANT_ROW_BLOCK);
  while (groups * down < threads * TASKS_PER_THREAD && groups * down % threads != 0 &&
         rows->extent / (down + 1) >= FEWEST_SHARED_ROWS) {
    down++;
  }
  cut(rows, down, STRIP_ROWS);
}

/* Blocks are as large as the caches allow, and then shrink until every thread has its share. */
static void choose_blocks(gemm *self, loop *rows, loop *columns, int64_t batch, int64_t threads) {
  int64_t m = rows->extent, n = columns->extent, k = self->depth.extent;
  int64_t size = self->type.compute_size, widest, tallest = self->stages_out ? STAGED_OUT_ROWS : m;
  if (self->method == GEMM_PACKED && m <= FEW_ROWS && !self->b_is_made) {
    cut(&self->depth, divide_up(k, BLOCK_DEPTH / 2), 1);
    widest = FEW_ROWS_BLOCK_BYTES / (BLOCK_DEPTH / 2 * size);
  } else if (self->method == GEMM_PACKED) {
    cut(&self->depth, divide_up(k, BLOCK_DEPTH), 1);
    widest = BLOCK_BYTES / (max64(self->depth.step, BLOCK_DEPTH / 2) * size);
  } else if (self->method == GEMM_STREAMED) {
    /* The prefetcher follows few rows of b at once, but each pass reloads the sums. */
    self->depth.step = m == 1 ? BLOCK_DEPTH : m == 2 ? 8 : 32;
    widest = SWEEP_BYTES / size;
  } else {
    self->depth.step = BLOCK_DEPTH * self->panel_columns / 2; /* a panel is two vectors wide */
    widest = tallest = DOT_BLOCK;
  }
  int64_t across = divide_up(max64(n, 1), widest), down = divide_up(m, max64(tallest, 1));
  if (threads > 1 && batch < threads * TASKS_PER_THREAD) {
    int64_t wanted = divide_up(threads * TASKS_PER_THREAD, batch * across);
    down = max64(down, min64(wanted, m / SHORTEST_ROW_BLOCK));
    /* A few panels cannot be shared evenly, which costs more than packing them again. */
    bool is_narrow = self->method == GEMM_PACKED && n < threads * FEW_PANELS * self->panel_columns;
    while (batch * down * across % threads != 0 && is_narrow &&
           2 * m / (down + 1) >= SHORTEST_ROW_BLOCK) {
      down++;
    }
    while (batch * down * across % threads != 0 && across * self->panel_columns < n) across++;
  }
  cut(columns, across, self->panel_columns);
  cut(rows, down, STRIP_ROWS);
}

static void plan_workspace(gemm *self, const loop *rows, const loop *columns) {
  int64_t size = self->type.compute_size, depth = self->depth.step, *used = &self->slot_bytes;
  /* A constant is packed block by block too, if there is no room to keep it. */
  int64_t packed_columns = self->method == GEMM_STREAMED ? self->panel_columns : columns->step;
  self->b_at = reserve(used, self->method == GEMM_DOTS ? 0 : depth * packed_columns * size);
  self->edge_at = reserve(used, depth * DOT_COLUMNS * size);
  self->a_at = reserve(used, self->stages_a ? STAGED_A_ROWS * depth * size : 0);
  self->out_at = reserve(used, self->stages_out ? rows->step * columns->step * size : 0);
  self->bias_at = reserve(used, columns->step * size);
  self->residual_at = reserve(used, self->add_residual ? columns->step * size : 0);
  self->workspace_bytes = self->slot_bytes * pool_slots(self->device->pool, self->work);
}

void gemm_plan(gemm *self, dsdk_device *device, const gemm_problem *problem) {
  const simd_path *simd = device->simd;
  const format *type = &problem->type;
  *self = (gemm){.device = device,
                 .type = *type,
                 .routines = simd->products[type->compute],
                 .panel_bytes = simd->panel_bytes,
                 .panel_columns = panel_columns(simd, type),
                 .has_bias = problem->has_bias,
                 .has_row_bias = problem->has_row_bias,
                 .b_is_made = problem->b_is_made,
                 .has_addend = problem->has_addend,
                 .activation = problem->activation,
                 .add_residual = problem->has_residual ? simd->maps[type->compute][MAP_ADD] : NULL,
                 .depth = problem->depth,
                 .stages_a = !is_dense(type, &problem->depth, GEMM_A),
                 .stages_out = !is_dense(type, &problem->columns, OUT)};
  self->method = choose_method(self, problem);

  loop rows = problem->rows, columns = problem->columns;
  int64_t batch = nest_iterations(&problem->batch);
  self->cost = batch * max64(columns.extent, self->panel_columns) *
               product_cost(rows.extent, self->depth.extent);
  int64_t threads = min64(pool_threads(device->pool), divide_up(self->cost, SMALL_COST));
  if (self->method == GEMM_CONSTANT) {
    choose_constant_blocks(self, &rows, &columns, batch, threads);
  } else {
    choose_blocks(self, &rows, &columns, batch, threads);
  }

  self->blocks = (loop_nest){.depth = 2 + problem->batch.depth, .loops = {columns, rows}};
  memcpy(&self->blocks.loops[2], problem->batch.loops, problem->batch.depth * sizeof(loop));
  int64_t tasks = nest_iterations(&self->blocks);
  self->work = split_work(tasks, self->cost / max64(tasks, 1));
  if (self->method != GEMM_SMALL) plan_workspace(self, &rows, &columns);
}

/* ---- Running ------------------------------------------------------------------------------- */

/* One task. `out` has the compute type and dense rows. So has `start`, the bias or the addend,
 * unless its data is NULL. */
typedef struct {
  int64_t rows, columns;
  tile a, b, out, start, residual;
  const char *kept; /* the block's group of the packed constant, or NULL */
  const char *row_bias;
  const gemm_packer *packer;
  int64_t first_column;
  char *scratch;
} block;

typedef struct {
  const gemm *plan;
  const operands *at;
  const gemm_packer *packer;
  const char *kept;
} gemm_job;

/* Activates sums that have all their terms, and adds the residual, while they are in the L1 cache.
 * `residual` starts where they do, and `buffer` holds a row of it that is not dense. */
static void finish(const gemm *self, const product *done, tile residual, char *buffer) {
  if (!self->activation && !self->add_residual) return;
  for (int64_t row = 0; row < done->rows; row++) {
    char *values = done->c + row * done->c_pitch;
    if (self->activation) convert(self->activation, values, values, done->columns);
    if (!self->add_residual) continue;
    const void *terms[] = {
        values, tile_read(&self->type, tile_from(residual, row, 0), 1, done->columns, buffer)};
    self->add_residual(values, terms, done->columns);
  }
}

/* A last panel with very few columns costs as much as a full one, and dot products cost less.
 * Returns how many columns that is, having made each of them dense. */
static int64_t split_off_edge(const gemm *self, const block *task, const product *part) {
  int64_t edge = part->columns % self->panel_columns, size = self->type.compute_size;
  bool is_few = edge > 0 && edge <= DOT_COLUMNS && 4 * edge <= self->panel_columns;
  if (!is_few || !self->routines->dots || part->depth < SHORTEST_DOT) return 0;
  tile panel = {(char *)part->b + part->columns / self->panel_columns * part->panel_pitch,
                part->b_pitch, size};
  tile columns = {task->scratch + self->edge_at, size, part->depth * size};
  self->type.copy(&columns, &panel, part->depth, edge, (int)size);
  return edge;
}

static void multiply_strip(const gemm *self, const block *task, product part, int64_t edge) {
  int64_t size = self->type.compute_size;
  part.columns -= edge;
  bool is_in_place = self->method == GEMM_STREAMED && part.b != task->scratch + self->b_at;
  bool sweeps = is_in_place && self->blocks.loops[1].extent == 1;
  (sweeps ? self->routines->sweep : self->routines->strip)(&part);
  if (edge == 0) return;
  part.c += part.columns * size;
  if (part.addend) part.addend += part.columns * size;
  part.columns = edge;
  part.b = task->scratch + self->edge_at;
  part.b_pitch = part.depth * size;
  self->routines->dots(&part);
}

/* Starts the loads of the next strip. The hardware follows a long row once it has begun. */
static void prefetch_rows(tile a, int64_t rows, int64_t bytes) {
  for (int64_t row = 0; row < min64(rows, STRIP_ROWS); row++) {
    for (int64_t i = 0; i < min64(bytes, PREFETCHED_BYTES); i += CACHE_LINE) {
      __builtin_prefetch(a.data + row * a.row_stride + i);
    }
  }
}

/* A kept b comes from memory, and must arrive while the arithmetic goes on. The strips of one block
 * each fetch their share of the next, which follows it. A single strip reads at a steady pace,
 * which the hardware follows. */
static prefetch_plan share_of_next_b(const gemm *self, const block *task, const product *part,
                                     int64_t strip) {
  int64_t strips = divide_up(task->rows, STRIP_ROWS);
  if (strips == 1) return (prefetch_plan){0};
  int64_t panels = divide_up(part->columns, self->panel_columns);
  int64_t lines = divide_up(PREFETCH_TERMS * self->panel_bytes, strips * CACHE_LINE);
  int64_t share = lines * CACHE_LINE * divide_up(part->depth, PREFETCH_TERMS) * panels;
  uintptr_t first = (uintptr_t)part->b + (uintptr_t)(panels * part->panel_pitch + strip * share);
  return (prefetch_plan){first, first + (uintptr_t)share, lines, CACHE_LINE, lines * CACHE_LINE};
}

/* Otherwise it is a that comes from afar, such as a convolution's weight. Each strip fetches the
 * next, and the last one the start of the next pass. */
static prefetch_plan next_strip_of_a(const gemm *self, const block *task, const product *part,
                                     int64_t row, int64_t k) {
  if (self->stages_a || task->rows <= STRIP_ROWS) return (prefetch_plan){0};
  bool wraps = row + STRIP_ROWS >= task->rows;
  int64_t bytes = part->depth * self->type.compute_size;
  uintptr_t first = (uintptr_t)tile_from(task->a, wraps ? 0 : row + STRIP_ROWS, k).data;
  if (wraps) first += (uintptr_t)bytes;
  return (prefetch_plan){first, first + (uintptr_t)bytes, STRIP_ROWS, part->a_pitch, CACHE_LINE};
}

/* Adds the terms from `k` on to the columns from `column` on, in every row of the block. `part`
 * says how many there are of each, and where b is. */
static void multiply_rows(const gemm *self, const block *task, int64_t k, int64_t column,
                          product part) {
  char *staged = task->scratch + self->a_at;
  int64_t size = self->type.compute_size;
  part.a_pitch = self->stages_a ? part.depth * size : task->a.row_stride;
  part.c_pitch = task->out.row_stride;
  int64_t edge = split_off_edge(self, task, &part);
  bool is_last = k + part.depth == self->depth.extent;
  for (int64_t row = 0; row < task->rows; row += STRIP_ROWS) {
    tile a = tile_from(task->a, row, k);
    if (self->stages_a && row % STAGED_A_ROWS == 0) {
      int64_t rows = min64(STAGED_A_ROWS, task->rows - row);
      tile_load(&self->type, &a, rows, part.depth, staged, part.a_pitch);
    }
    part.a = self->stages_a ? staged + row % STAGED_A_ROWS * part.a_pitch : a.data;
    part.rows = min64(STRIP_ROWS, task->rows - row);
    part.c = tile_from(task->out, row, column).data;
    tile addend = k > 0 ? task->out : task->start;
    part.addend = addend.data ? tile_from(addend, row, column).data : NULL;
    part.addend_pitch = addend.row_stride;
    part.row_bias = k == 0 && task->row_bias ? task->row_bias + row * size : NULL;
    int64_t next = row + STRIP_ROWS;
    part.ahead = task->kept ? share_of_next_b(self, task, &part, row / STRIP_ROWS)
                            : next_strip_of_a(self, task, &part, row, k);
    if (task->kept && !self->stages_a && next < task->rows) {
      prefetch_rows(tile_from(task->a, next, k), task->rows - next, part.depth * size);
    }
    tile residual = tile_from(task->residual, row, column);
    if (is_last && self->add_residual) prefetch_rows(residual, part.rows, part.columns * size);
    multiply_strip(self, task, part, edge);
    if (is_last) finish(self, &part, residual, task->scratch + self->residual_at);
  }
}

/* The panels of `depth` rows of the block's b, from [k, column] on. */
static const char *find_panels(const gemm *self, const block *task, int64_t k, int64_t depth,
                               int64_t column) {
  int64_t columns = task->columns - column;
  if (task->kept)
    return task->kept + k * divide_up(columns, self->panel_columns) * self->panel_bytes;
  char *packed = task->scratch + self->b_at;
  if (task->packer) {
    task->packer->pack(task->packer->context, task->b.data, k, depth, task->first_column, columns,
                       packed);
  } else {
    panels_pack(self->device->simd, &self->type, tile_from(task->b, k, column), depth, columns,
                packed);
  }
  return packed;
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
      multiply_rows(self, task, k, 0, part);
    }
    if (streamed < task->columns) {
      product part = {.columns = task->columns - streamed, .depth = depth};
      read_from_panels(&part, self->device->simd, find_panels(self, task, k, depth, streamed),
                       depth);
      multiply_rows(self, task, k, streamed, part);
    }
    k += depth;
  } while (k < self->depth.extent);
}

static void multiply_by_dots(const gemm *self, const block *task) {
  product part = {.rows = task->rows,
                  .columns = task->columns,
                  .a_pitch = task->a.row_stride,
                  .b_pitch = task->b.column_stride,
                  .c = task->out.data,
                  .c_pitch = task->out.row_stride,
                  .addend = task->start.data,
                  .addend_pitch = task->start.row_stride,
                  .row_bias = task->row_bias};
  for (int64_t k = 0; k < self->depth.extent; k += part.depth) {
    part.depth = min64(self->depth.step, self->depth.extent - k);
    part.a = tile_from(task->a, 0, k).data;
    part.b = tile_from(task->b, k, 0).data;
    self->routines->dots(&part);
    part.addend = part.c;
    part.addend_pitch = part.c_pitch;
    part.row_bias = NULL;
  }
  finish(self, &part, task->residual, task->scratch + self->residual_at);
}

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
                  .residual = tile_of(data[GEMM_RESIDUAL] + at.offsets[GEMM_RESIDUAL], rows,
                                      columns, GEMM_RESIDUAL),
                  .kept = job->kept ? job->kept + at.indices[0] * self->depth.extent * size : NULL,
                  .row_bias = self->has_row_bias ? data[GEMM_BIAS] + at.offsets[GEMM_BIAS] : NULL,
                  .packer = job->packer,
                  .first_column = at.indices[0],
                  .scratch = job->at->workspace + slot * self->slot_bytes};
    if (self->stages_out) {
      task.out = (tile){task.scratch + self->out_at, task.columns * size, size};
    }
    if (self->has_bias) {
      tile bias = tile_of(data[GEMM_BIAS] + at.offsets[GEMM_BIAS], rows, columns, GEMM_BIAS);
      const char *line =
          tile_read(&self->type, bias, 1, task.columns, task.scratch + self->bias_at);
      task.start = (tile){(char *)line, 0, size};
    }
    if (self->has_addend) task.start = task.residual;
    (self->method == GEMM_DOTS ? multiply_by_dots : multiply_by_strips)(self, &task);
    tile_write(&self->type, out, task.rows, task.columns, task.out.data);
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

void gemm_run(const gemm *self, const operands *at, const gemm_packer *packer) {
  if (self->method == GEMM_SMALL) {
    multiply_small(self, at);
    return;
  }
  gemm_job job = {.plan = self, .at = at, .packer = packer};
  if (self->method == GEMM_CONSTANT) {
    const loop *columns = &self->blocks.loops[0];
    constant_factor b = {.type = &self->type,
                         .b = tile_of(at->data[GEMM_B], &self->depth, columns, GEMM_B),
                         .depth = self->depth.extent,
                         .depth_step = self->depth.step,
                         .columns = columns->extent};
    job.kept = panels_of_constant(self->device, at, GEMM_B, &b);
  }
  pool_run(self->device->pool, self->work, multiply_blocks, &job);
}
