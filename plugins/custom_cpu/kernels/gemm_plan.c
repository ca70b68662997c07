/* Chooses the method and the blocks of a matrix product. */
#include "kernels/gemm.h"

#define BLOCK_BYTES (256 << 10) /* of packed b: half of the smallest L2 cache in use */
#define STAGED_OUT_ROWS (176 * STRIP_ROWS)
#define SHORTEST_ROW_BLOCK (32 * STRIP_ROWS) /* each block of rows packs b again */
#define FEW_PANELS 8

/* A block of a constant comes from memory, and nothing hides the wait for the first. */
#define CONSTANT_BLOCK_BYTES (64 << 10)
#define WIDEST_CONSTANT_BLOCK (4 * STRIP_BYTES)
#define CONSTANT_ROW_BLOCK (34 * STRIP_ROWS) /* of a, which stay in the L2 cache while b passes */
#define FEWEST_SHARED_ROWS (4 * STRIP_ROWS)

/* Up to these numbers of rows, packing b costs more than it saves. */
#define MOST_STREAMED_ROWS (2 * STRIP_ROWS)
#define MOST_DOT_ROWS 16

/* With few rows, packing is much of the work, and is quicker into a smaller block. */
#define FEW_ROWS (8 * STRIP_ROWS)
#define FEW_ROWS_BLOCK_BYTES (64 << 10)

#define DOT_BLOCK 48
#define THIN_BLOCK_BYTES (1 << 20)         /* of b's dense columns; long streams are the fastest */
#define THIN_SWEEP_DEPTH (8 * BLOCK_DEPTH) /* it adds eight terms before they join a sum */

/* A large b with short dense rows is cut along the depth, so that threads read whole rows. */
#define DEPTH_PIECES 8
#define SHORTEST_PIECE 32
#define SMALLEST_CUT_BYTES (512 << 10)
#define WIDEST_CUT (4 * THIN_COLUMNS)

#define SMALL_TERMS 512
#define TASKS_PER_THREAD 4
#define PACKING_TASKS_PER_THREAD 2

static bool is_small(const gemm *self, const gemm_problem *problem) {
  const format *type = &problem->type;
  const loop *columns = &problem->columns;
  int64_t outputs = problem->rows.extent * columns->extent, k = problem->depth.extent;
  return outputs <= SMALL_TERMS && k < SHORTEST_DOT && outputs * k <= SMALL_TERMS &&
         nest_iterations(&problem->batch) == 1 && self->b_is_matrix && !problem->has_row_bias &&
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
  if (self->b_is_matrix && !packed_is_affordable(self->device, 0)) return false;
  return problem->b_is_constant && problem->depth.extent > 0 &&
         2 * problem->columns.extent >= self->panel_columns;
}

/* Sets the routine for GEMM_THIN, if that is the best method. */
static void consider_thin(gemm *self, const gemm_problem *problem) {
  const format *type = &problem->type;
  /* A half type is slow to pack, unless that is done once. */
  int64_t most_rows =
      type->widen && !is_worth_keeping(self, problem) ? MOST_STREAMED_ROWS : THIN_ROWS;
  if (problem->rows.extent > most_rows || !self->b_is_matrix || problem->a_is_made ||
      problem->has_row_bias || problem->has_addend || problem->depth.extent == 0) {
    return;
  }
  /* A b that may well be in the cache is quicker in whole panels. */
  int64_t n = problem->columns.extent,
          terms = nest_iterations(&problem->batch) * problem->depth.extent;
  bool suits_strips =
      !type->widen && n >= self->panel_columns && terms * n * type->size <= BLOCK_BYTES;
  if (suits_strips && is_worth_keeping(self, problem)) return;
  const thin_routines *thin = &self->device->simd->thin[type->stored];
  if (problem->depth.strides[GEMM_B] == type->size && problem->depth.extent >= SHORTEST_DOT) {
    self->in_place = thin->dots;
  } else if (problem->columns.strides[GEMM_B] == type->size && !suits_strips) {
    self->in_place = thin->sweep;
    self->sweeps = true;
  }
}

static gemm_method choose_method(gemm *self, const gemm_problem *problem) {
  int64_t m = problem->rows.extent, n = problem->columns.extent, k = problem->depth.extent;
  if (is_small(self, problem)) return GEMM_SMALL;
  consider_thin(self, problem);
  if (self->in_place) return GEMM_THIN;
  if (is_worth_keeping(self, problem)) return GEMM_CONSTANT;
  if (self->stages_a || !self->b_is_matrix) return GEMM_PACKED;
  if (self->routines->dots && is_dense(&self->type, &problem->depth, GEMM_B) && k >= SHORTEST_DOT &&
      (m <= MOST_DOT_ROWS || n < self->panel_columns)) {
    self->in_place = self->routines->dots;
    self->sweeps = false;
    return GEMM_DOTS;
  }
  bool streams = m <= MOST_STREAMED_ROWS && is_dense(&self->type, &problem->columns, GEMM_B);
  return streams ? GEMM_STREAMED : GEMM_PACKED;
}

/* Nothing is packed again, so the blocks are cut freely. */
static void choose_constant_blocks(gemm *self, loop *rows, loop *columns, int64_t batch,
                                   int64_t threads) {
  int64_t size = self->type.compute_size;
  bool is_one_pass = self->depth.step >= self->depth.extent; /* else the groups are not in a row */
  int64_t groups = is_one_pass ? CONSTANT_BLOCK_BYTES / (self->depth.step * STRIP_BYTES) : 1;
  int64_t down = divide_up(rows->extent, CONSTANT_ROW_BLOCK), across;
  for (int64_t bytes = min64(max64(groups, 1) * STRIP_BYTES, WIDEST_CONSTANT_BLOCK);;
       bytes -= STRIP_BYTES) {
    columns->step = bytes / size;
    across = batch * divide_up(columns->extent, columns->step);
    if (bytes == STRIP_BYTES || across * down >= threads * TASKS_PER_THREAD) break;
  }
  while (across * down < threads * TASKS_PER_THREAD && across * down % threads != 0 &&
         rows->extent / (down + 1) >= FEWEST_SHARED_ROWS) {
    down++;
  }
  cut(rows, down, STRIP_ROWS);
}

static int64_t longest_dot(const gemm *self) {
  return min64(self->depth.extent, BLOCK_DEPTH * self->panel_columns / 2); /* two vectors wide */
}

/* The pieces of the depth follow from the extents alone, since the rounding depends on them. */
static void choose_thin_blocks(gemm *self, loop *rows, loop *columns, int64_t batch,
                               int64_t threads) {
  int64_t n = columns->extent, k = self->depth.extent, bytes = k * n * self->type.size;
  int64_t across = self->sweeps ? divide_up(n, THIN_COLUMNS) : divide_up(bytes, THIN_BLOCK_BYTES);
  self->depth.step = self->sweeps ? min64(k, THIN_SWEEP_DEPTH) : longest_dot(self);
  if (self->sweeps && batch == 1 && bytes >= SMALLEST_CUT_BYTES && n <= WIDEST_CUT &&
      k >= DEPTH_PIECES * SHORTEST_PIECE) {
    cut(&self->depth, max64(DEPTH_PIECES, divide_up(k, THIN_SWEEP_DEPTH)), 8);
    self->pieces = divide_up(k, self->depth.step);
  }
  int64_t others = max64(batch * self->pieces, 1);
  if (others < threads) across = round_up(across, divide_up(threads, others));
  cut(columns, across, self->sweeps ? self->panel_columns : DOT_COLUMNS);
  cut(rows, 1, 1);
}

/* Blocks are as large as the caches allow, and then shrink until every thread has its share. */
static void choose_blocks(gemm *self, loop *rows, loop *columns, int64_t batch, int64_t threads) {
  int64_t m = rows->extent, n = columns->extent, k = self->depth.extent;
  int64_t size = self->type.compute_size, widest, tallest = self->stages_out ? STAGED_OUT_ROWS : m;
  if (self->method == GEMM_PACKED && m <= FEW_ROWS && !self->b_is_made && !self->a_is_made) {
    cut(&self->depth, divide_up(k, BLOCK_DEPTH / 2), 1);
    widest = FEW_ROWS_BLOCK_BYTES / (BLOCK_DEPTH / 2 * size);
  } else if (self->method == GEMM_PACKED) {
    widest = BLOCK_BYTES / (max64(self->depth.step, BLOCK_DEPTH / 2) * size);
  } else if (self->method == GEMM_STREAMED) {
    /* The prefetcher follows few rows of b at once, but each pass reloads the sums. */
    self->depth.step = m == 1 ? BLOCK_DEPTH : m == 2 ? 8 : 32;
    widest = SWEEP_BYTES / size;
  } else {
    self->depth.step = longest_dot(self);
    widest = tallest = DOT_BLOCK;
  }
  int64_t across = divide_up(max64(n, 1), widest), down = divide_up(m, max64(tallest, 1));
  if (threads > 1 && batch < threads * TASKS_PER_THREAD) {
    int64_t wanted = divide_up(threads * PACKING_TASKS_PER_THREAD, batch * across);
    down = max64(down, min64(wanted, m / SHORTEST_ROW_BLOCK));
    /* A few panels cannot be shared evenly, which costs more than packing them again. */
    bool is_narrow = self->method == GEMM_PACKED && n < threads * FEW_PANELS * self->panel_columns;
    while (batch * down * across % threads != 0 && is_narrow &&
           2 * m / (down + 1) >= SHORTEST_ROW_BLOCK) {
      down++;
    }
    while (batch * down * across % threads != 0 && across * self->panel_columns < n) across++;
  }
  bool is_wide = n >= across * 2 * STRIP_BYTES / size;
  cut(columns, across, is_wide ? STRIP_BYTES / size : self->panel_columns);
  cut(rows, down, STRIP_ROWS);
}

static void plan_workspace(gemm *self, const loop *rows, const loop *columns) {
  int64_t size = self->type.compute_size, depth = self->depth.step, *used = &self->slot_bytes;
  /* A constant is packed block by block too, if there is no room to keep it. */
  int64_t packed_columns = self->method == GEMM_STREAMED ? self->panel_columns : columns->step;
  self->b_at = reserve(used, self->in_place ? 0 : depth * packed_columns * size);
  self->edge_at = reserve(used, depth * DOT_COLUMNS * size);
  int64_t staged_rows = self->in_place ? rows->step : STAGED_A_ROWS;
  self->a_at = reserve(used, self->stages_a || self->a_is_made ? staged_rows * depth * size : 0);
  self->out_at = reserve(used, self->stages_out ? rows->step * columns->step * size : 0);
  self->bias_at = reserve(used, columns->step * size);
  self->residual_at = reserve(used, self->join_residual ? columns->step * size : 0);
  const thread_pool *pool = self->device->pool;
  self->workspace_bytes =
      self->slot_bytes * max64(pool_slots(pool, self->work), pool_slots(pool, self->piece_work));
  int64_t pieces_bytes =
      self->pieces > 1 ? self->pieces * rows->extent * columns->extent * size : 0;
  self->pieces_at = reserve(&self->workspace_bytes, pieces_bytes);
}

static right_factor describe_b(const gemm_problem *problem) {
  if (problem->b) return *problem->b;
  return (right_factor){.type = problem->type,
                        .down.extent = 1,
                        .across.extent = 1,
                        .channels = {problem->depth.extent, problem->depth.strides[GEMM_B]},
                        .columns = {problem->columns.extent, problem->columns.strides[GEMM_B]}};
}

/* From here on, a pair of terms is one element of the compute type. */
static void pair_terms(gemm *self, const pair_routines *pairs) {
  self->b.pairs = pairs;
  self->depth.extent = factor_depth(&self->b);
  for (int i = 0; i < MAX_OPERANDS; i++) self->depth.strides[i] *= 2;
}

/* Moves what it can of the activation and the residual into the inner loop. */
static void plan_epilogue(gemm *self, const gemm_problem *problem) {
  map_routine *const *maps = self->device->simd->maps[self->type.compute];
  bool fuses = self->method != GEMM_SMALL && self->method != GEMM_THIN;
  self->rectifies = fuses && problem->activation && problem->activation == maps[MAP_RELU];
  self->activation = self->rectifies ? NULL : problem->activation;
  self->adds_residual =
      problem->has_addend || (fuses && problem->has_residual && !problem->activation &&
                              is_dense(&self->type, &problem->columns, GEMM_RESIDUAL));
  if (problem->has_residual && !self->adds_residual) {
    self->join_residual = maps[problem->gates ? MAP_MULTIPLY : MAP_ADD];
  }
}

void gemm_plan(gemm *self, dsdk_device *device, const gemm_problem *problem) {
  const simd_path *simd = device->simd;
  const format *type = &problem->type;
  *self = (gemm){.device = device,
                 .type = *type,
                 .b = describe_b(problem),
                 .routines = simd->products[type->compute],
                 .panel_bytes = simd->panel_bytes,
                 .panel_columns = panel_columns(simd, type),
                 .has_bias = problem->has_bias,
                 .has_row_bias = problem->has_row_bias,
                 .a_is_made = problem->a_is_made,
                 .b_is_made = problem->b_is_made,
                 .b_is_matrix = !problem->b_is_made && !problem->b,
                 .depth = problem->depth,
                 .pieces = 1,
                 .stages_a = !problem->a_is_made && !is_dense(type, &problem->depth, GEMM_A),
                 .stages_out = !is_dense(type, &problem->columns, OUT)};
  self->method = choose_method(self, problem);
  plan_epilogue(self, problem);
  if (simd->pairs && type->stored == TYPE_BFLOAT16 && type->widen && !self->in_place) {
    pair_terms(self, simd->pairs);
  }
  cut(&self->depth, divide_up(self->depth.extent, BLOCK_DEPTH), 8);
  if (problem->depth_step) self->depth.step = problem->depth_step;

  loop rows = problem->rows, columns = problem->columns;
  int64_t batch = nest_iterations(&problem->batch);
  self->cost = batch * max64(columns.extent, self->panel_columns) *
               product_cost(rows.extent, self->depth.extent);
  int64_t threads = min64(pool_threads(device->pool), divide_up(self->cost, SMALL_COST));
  if (self->method == GEMM_CONSTANT) {
    choose_constant_blocks(self, &rows, &columns, batch, threads);
  } else if (self->method == GEMM_THIN) {
    choose_thin_blocks(self, &rows, &columns, batch, threads);
  } else {
    choose_blocks(self, &rows, &columns, batch, threads);
  }

  self->blocks = (loop_nest){.depth = 2 + problem->batch.depth, .loops = {columns, rows}};
  memcpy(&self->blocks.loops[2], problem->batch.loops, problem->batch.depth * sizeof(loop));
  int64_t tasks = nest_iterations(&self->blocks);
  self->work = split_work(tasks, self->cost / max64(tasks, 1));
  if (self->pieces > 1) {
    self->piece_work =
        split_work(tasks * self->pieces, self->cost / max64(tasks * self->pieces, 1));
    self->work = split_work(tasks, self->pieces * rows.extent * columns.step);
  }
  if (self->method != GEMM_SMALL) plan_workspace(self, &rows, &columns);
}
