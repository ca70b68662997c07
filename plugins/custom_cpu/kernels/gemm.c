#include "kernels/gemm.h"

#include "runtime/host.h"

/* The most terms that one lane adds in a row. Where terms are alike their rounding errors do not
 * cancel, so longer runs lose accuracy. */
#define BLOCK_DEPTH 256
#define BLOCK_BYTES (256 << 10) /* of packed b: half of a 512 KiB L2 cache */
#define STAGED_A_ROWS (8 * STRIP_ROWS)
#define STAGED_OUT_ROWS (64 * STRIP_ROWS)
#define SHORTEST_ROW_BLOCK (32 * STRIP_ROWS) /* each block of rows packs b again */
#define FEW_PANELS 8
#define PREFETCHED_BYTES 256

/* Up to these numbers of rows, packing b costs more than it saves. */
#define MOST_STREAMED_ROWS (2 * STRIP_ROWS)
#define MOST_DOT_ROWS 16

#define STREAMED_BYTES 4096
#define SHORTEST_DOT 64
#define DOT_BLOCK 48

#define PRODUCTS_PER_COST 8
#define TASKS_PER_THREAD 4

/* ---- Planning ------------------------------------------------------------------------------ */

static bool is_dense(const gemm_problem *problem, const loop *along, int operand) {
  return !problem->type.widen &&
         (along->extent == 1 || along->strides[operand] == problem->type.size);
}

static gemm_method choose_method(const gemm *self, const gemm_problem *problem) {
  int64_t m = problem->rows.extent, n = problem->columns.extent, k = problem->depth.extent;
  if (self->stages_a || problem->b_is_made) return GEMM_PACKED;
  if (self->routines->dots && is_dense(problem, &problem->depth, GEMM_B) && k >= SHORTEST_DOT &&
      (m <= MOST_DOT_ROWS || n < self->panel_columns)) {
    return GEMM_DOTS;
  }
  bool streams = m <= MOST_STREAMED_ROWS && is_dense(problem, &problem->columns, GEMM_B);
  return streams ? GEMM_STREAMED : GEMM_PACKED;
}

/* Cuts a loop into at most `pieces` even steps, each a multiple of `unit`. */
static void cut(loop *along, int64_t pieces, int64_t unit) {
  along->step = round_up(max64(divide_up(along->extent, max64(pieces, 1)), 1), unit);
}

/* Blocks are as large as the caches allow, and then shrink until every thread has its share. */
static void choose_blocks(gemm *self, loop *rows, loop *columns, int64_t batch, int64_t threads) {
  int64_t m = rows->extent, n = columns->extent, k = self->depth.extent;
  int64_t size = self->type.compute_size, widest, tallest = self->stages_out ? STAGED_OUT_ROWS : m;
  if (self->method == GEMM_PACKED) {
    cut(&self->depth, divide_up(k, BLOCK_DEPTH), 1);
    widest = BLOCK_BYTES / (max64(self->depth.step, BLOCK_DEPTH / 2) * size);
  } else if (self->method == GEMM_STREAMED) {
    /* The prefetcher follows few rows of b at once, but each pass reloads the sums. */
    self->depth.step = m <= 2 ? 8 : 32;
    widest = STREAMED_BYTES / size;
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

/* Returns the place of a buffer of `elements` in a thread's share of the workspace. */
static int64_t reserve(gemm *self, int64_t elements) {
  int64_t place = self->slot_bytes;
  self->slot_bytes += round_up(elements * self->type.compute_size, CACHE_LINE);
  return place;
}

void gemm_plan(gemm *self, const dsdk_device *device, const gemm_problem *problem) {
  const simd_path *simd = device->simd;
  *self = (gemm){.type = problem->type,
                 .routines = simd->products[problem->type.compute],
                 .pack = simd->pack,
                 .panel_bytes = simd->panel_bytes,
                 .panel_columns = simd->panel_bytes / problem->type.compute_size,
                 .has_bias = problem->has_bias,
                 .has_row_bias = problem->has_row_bias,
                 .activation = problem->activation,
                 .depth = problem->depth,
                 .stages_a = !is_dense(problem, &problem->depth, GEMM_A),
                 .stages_out = !is_dense(problem, &problem->columns, OUT)};
  self->method = choose_method(self, problem);

  /* Even one row must read all of b, which costs as much as several rows' arithmetic. */
  loop rows = problem->rows, columns = problem->columns;
  int64_t batch = nest_iterations(&problem->batch);
  int64_t column_cost =
      divide_up((rows.extent + STRIP_ROWS) * max64(self->depth.extent, 1), PRODUCTS_PER_COST);
  self->cost = batch * max64(columns.extent, self->panel_columns) * column_cost;
  int64_t threads = min64(pool_threads(device->pool), divide_up(self->cost, SMALL_COST));
  choose_blocks(self, &rows, &columns, batch, threads);

  self->blocks = (loop_nest){.depth = 2 + problem->batch.depth, .loops = {columns, rows}};
  memcpy(&self->blocks.loops[2], problem->batch.loops, problem->batch.depth * sizeof(loop));
  int64_t tasks = nest_iterations(&self->blocks);
  self->work = split_work(tasks, self->cost / max64(tasks, 1));

  int64_t packed_columns = self->method == GEMM_PACKED ? columns.step : self->panel_columns;
  self->b_at = reserve(self, self->method == GEMM_DOTS ? 0 : self->depth.step * packed_columns);
  self->edge_at = reserve(self, self->depth.step * DOT_COLUMNS);
  self->a_at = reserve(self, self->stages_a ? STAGED_A_ROWS * self->depth.step : 0);
  self->out_at = reserve(self, self->stages_out ? rows.step * columns.step : 0);
  self->bias_at = reserve(self, columns.step);
  self->workspace_bytes = self->slot_bytes * pool_slots(device->pool, self->work);
}

/* ---- Running ------------------------------------------------------------------------------- */

/* One task. `out` has the compute type and dense rows, and so has `bias` unless it is NULL. */
typedef struct {
  int64_t rows, columns;
  tile a, b, out;
  const char *bias, *row_bias;
  const gemm_packer *packer;
  int64_t first_column;
  char *scratch;
} block;

typedef struct {
  const gemm *plan;
  const operands *at;
  const gemm_packer *packer;
} gemm_job;

static void activate(const gemm *self, const product *done) {
  if (!self->activation) return;
  for (int64_t row = 0; row < done->rows; row++) {
    char *values = done->c + row * done->c_pitch;
    convert(self->activation, values, values, done->columns);
  }
}

static void pack_b(const gemm *self, tile b, int64_t depth, int64_t columns, char *packed) {
  int64_t width = self->panel_columns, panel_pitch = depth * self->panel_bytes, panel = 0;
  if (!self->type.widen && b.column_stride == self->type.size) {
    panel = columns / width;
    self->pack(packed, b.data, b.row_stride, depth, panel);
  }
  for (; panel * width < columns; panel++) {
    char *to = packed + panel * panel_pitch;
    int64_t filled = min64(width, columns - panel * width);
    if (filled < width) memset(to, 0, (size_t)panel_pitch);
    tile from = tile_from(b, 0, panel * width);
    tile_load(&self->type, &from, depth, filled, to, self->panel_bytes);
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
  self->routines->strip(&part);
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

/* Adds the terms from `k` on to the columns from `column` on, in every row of the block. `part`
 * says how many there are of each, and where b is. */
static void multiply_rows(const gemm *self, const block *task, int64_t k, int64_t column,
                          product part) {
  char *staged = task->scratch + self->a_at;
  int64_t size = self->type.compute_size;
  part.a_pitch = self->stages_a ? part.depth * size : task->a.row_stride;
  part.c_pitch = task->out.row_stride;
  int64_t edge = split_off_edge(self, task, &part);
  for (int64_t row = 0; row < task->rows; row += STRIP_ROWS) {
    tile a = tile_from(task->a, row, k);
    if (self->stages_a && row % STAGED_A_ROWS == 0) {
      int64_t rows = min64(STAGED_A_ROWS, task->rows - row);
      tile_load(&self->type, &a, rows, part.depth, staged, part.a_pitch);
    }
    part.a = self->stages_a ? staged + row % STAGED_A_ROWS * part.a_pitch : a.data;
    part.rows = min64(STRIP_ROWS, task->rows - row);
    part.c = tile_from(task->out, row, column).data;
    part.addend = k > 0 ? part.c : task->bias ? task->bias + column * size : NULL;
    part.addend_pitch = k > 0 ? part.c_pitch : 0;
    part.row_bias = k == 0 && task->row_bias ? task->row_bias + row * size : NULL;
    int64_t next = row + STRIP_ROWS;
    if (!self->stages_a && next < task->rows) {
      prefetch_rows(tile_from(task->a, next, k), task->rows - next, part.depth * size);
    }
    multiply_strip(self, task, part, edge);
    if (k + part.depth == self->depth.extent) activate(self, &part);
  }
}

static void multiply_by_strips(const gemm *self, const block *task) {
  /* A last panel that is not full is always packed, so that nothing is read past b's edge. */
  int64_t full_panels = task->columns - task->columns % self->panel_columns;
  int64_t streamed = self->method == GEMM_STREAMED ? full_panels : 0;
  char *packed = task->scratch + self->b_at;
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
      product part = {.columns = task->columns - streamed,
                      .depth = depth,
                      .b = packed,
                      .b_pitch = self->panel_bytes,
                      .panel_pitch = depth * self->panel_bytes};
      if (task->packer) {
        task->packer->pack(task->packer->context, task->b.data, k, depth, task->first_column,
                           part.columns, packed);
      } else {
        pack_b(self, tile_from(task->b, k, streamed), depth, part.columns, packed);
      }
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
                  .addend = task->bias,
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
  activate(self, &part);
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
                  .row_bias = self->has_row_bias ? data[GEMM_BIAS] + at.offsets[GEMM_BIAS] : NULL,
                  .packer = job->packer,
                  .first_column = at.indices[0],
                  .scratch = job->at->workspace + slot * self->slot_bytes};
    if (self->stages_out) {
      task.out = (tile){task.scratch + self->out_at, task.columns * size, size};
    }
    if (self->has_bias) {
      tile bias = tile_of(data[GEMM_BIAS] + at.offsets[GEMM_BIAS], rows, columns, GEMM_BIAS);
      task.bias = tile_read(&self->type, bias, 1, task.columns, task.scratch + self->bias_at);
    }
    (self->method == GEMM_DOTS ? multiply_by_dots : multiply_by_strips)(self, &task);
    tile_write(&self->type, out, task.rows, task.columns, task.out.data);
  }
}

void gemm_run(const gemm *self, thread_pool *pool, const operands *at, const gemm_packer *packer) {
  pool_run(pool, self->work, multiply_blocks, &(gemm_job){self, at, packer});
}
