#include "kernels/nbits/product.h"

#include "kernels/panels.h"

#define FLOAT_BYTES ((int64_t)sizeof(float))
#define MOST_DOT_ROWS 2             /* for more, unpacking W is repaid */
#define DOT_BLOCK_BYTES (256 << 10) /* of W; long streams are the fastest */
#define BLOCK_BYTES (384 << 10)     /* of x, which stay in the L2 cache while W passes */
#define TALLEST_BLOCK (44 * STRIP_ROWS)
#define FEWEST_SHARED_ROWS (8 * STRIP_ROWS) /* each block of rows unpacks W again */
#define BLOCK_UNIT (2 * STRIP_ROWS)         /* whole strips, on every path */
#define TASKS_PER_THREAD 16
#define TAKING_COST 4

typedef struct {
  const nbits_product *plan;
  const operands *at;
  int64_t rows;
} product_job;

static char *share_of(const product_job *job, int slot) {
  return job->at->workspace + job->plan->slots_at + slot * job->plan->slot_bytes;
}

static void take_rows(void *context, int64_t begin, int64_t end, int slot) {
  const product_job *job = context;
  const nbits_product *self = job->plan;
  int64_t depth = self->weight.depth;
  for (int64_t row = begin; row < end; row++) {
    tile x = read_rows(&self->x, job->at, row, 1, 0, depth, share_of(job, slot) + self->line_at);
    self->form->take(job->at->workspace + row * self->x_pitch, (const float *)x.data, depth,
                     self->weight.bits);
  }
}

/* ---- Rows of W, as a form reads them ------------------------------------------------------- */

typedef struct {
  const operands *at;
  char *share;
  int64_t first, count; /* the rows of W */
} block;

static tile read_transposed(const matrix_operand *operand, const block *task, int64_t groups,
                            char *buffer) {
  if (!operand->present) return (tile){0};
  tile from = operand_from(operand, task->at, task->first, 0);
  from = (tile){from.data, from.column_stride, from.row_stride};
  tile to = {buffer, NBITS_COLUMNS * FLOAT_BYTES, FLOAT_BYTES};
  if (task->count < NBITS_COLUMNS) memset(buffer, 0, (size_t)(groups * to.row_stride));
  tile_load(&operand->type, &from, groups, task->count, buffer, to.row_stride);
  return to;
}

static nbits_rows read_weights(const nbits_product *self, const nbits_matrix *matrix,
                               const block *task) {
  int64_t bytes = matrix->depth * matrix->bits / 8, groups = matrix->depth >> matrix->group_shift;
  char *weight = task->share + self->weight_at, *scales = task->share + self->scales_at;
  char *zero_points = task->share + self->zero_points_at;
  nbits_rows w = {.bits = matrix->bits,
                  .group_shift = matrix->group_shift,
                  .weight = operand_from(&matrix->weight, task->at, task->first, 0)};
  bool is_ragged = self->unpacks && (task->count < NBITS_COLUMNS || bytes % NBITS_QUAD != 0);
  if (is_ragged || !has_dense_rows(&matrix->weight, bytes)) {
    int64_t pitch = round_up(bytes, NBITS_QUAD);
    if (is_ragged) memset(weight, 0, (size_t)(NBITS_COLUMNS * pitch));
    tile_load(&matrix->weight.type, &w.weight, task->count, bytes, weight, pitch);
    w.weight = (tile){weight, pitch, 1};
  }
  if (self->unpacks) {
    w.scales = read_transposed(&matrix->scales, task, groups, scales);
    w.zero_points = read_transposed(&matrix->zero_points, task, groups, zero_points);
  } else {
    w.scales = read_rows(&matrix->scales, task->at, task->first, task->count, 0, groups, scales);
    w.zero_points =
        read_rows(&matrix->zero_points, task->at, task->first, task->count, 0, groups, zero_points);
  }
  return w;
}

/* ---- Tasks --------------------------------------------------------------------------------- */

static void multiply(const nbits_product *self, const nbits_matrix *matrix, const block *task,
                     const product *part) {
  nbits_rows w = read_weights(self, matrix, task);
  self->form->multiply(part, &w, task->share + self->scratch_at);
}

/* `up` has its values, in rows that follow each other. */
static void apply_gate(const nbits_product *self, const block *task, const product *up) {
  product gate = *up;
  gate.c = task->share + self->gate_at;
  multiply(self, &self->gate, task, &gate);
  int64_t count = up->rows * up->columns;
  convert(self->activation, gate.c, gate.c, count);
  self->simd->maps[TYPE_FLOAT32][MAP_MULTIPLY](up->c, (const void *[]){up->c, gate.c}, count);
}

static void multiply_blocks(void *context, int64_t begin, int64_t end, int slot) {
  const product_job *job = context;
  const nbits_product *self = job->plan;
  const operands *at = job->at;
  int64_t across = divide_up(self->weight.rows, self->block_columns);
  for (int64_t i = begin; i < end; i++) {
    int64_t row = i / across * self->block_rows, rows = min64(self->block_rows, job->rows - row);
    int64_t column = i % across * self->block_columns;
    int64_t columns = min64(self->block_columns, self->weight.rows - column);
    block task = {.at = at, .share = share_of(job, slot), .first = column, .count = columns};
    tile bias = read_rows(&self->bias, at, 0, 1, column, columns, task.share + self->bias_at);
    tile residual =
        read_rows(&self->residual, at, row, rows, column, columns, task.share + self->residual_at);
    tile out = operand_from(&self->out, at, row, column);
    bool stages_out = self->activation || !has_dense_rows(&self->out, columns);
    product part = {.rows = rows,
                    .columns = columns,
                    .depth = self->weight.depth,
                    .a = at->workspace + row * self->x_pitch,
                    .a_pitch = self->x_pitch,
                    .c = stages_out ? task.share + self->out_at : out.data,
                    .c_pitch = stages_out ? columns * FLOAT_BYTES : out.row_stride,
                    .addend = bias.data,
                    .residual = residual.data,
                    .residual_pitch = residual.row_stride};
    multiply(self, &self->weight, &task, &part);
    if (self->activation) apply_gate(self, &task, &part);
    if (stages_out) tile_store(&self->out.type, &out, rows, columns, part.c, part.c_pitch);
  }
}

static work_split taking_work(const nbits_product *self, int64_t rows) {
  return split_work(rows, self->weight.depth * TAKING_COST);
}

static work_split block_work(const nbits_product *self, int64_t rows) {
  int64_t count =
      divide_up(rows, self->block_rows) * divide_up(self->weight.rows, self->block_columns);
  return (work_split){.count = count, .grain = self->cost > SMALL_COST ? 1 : max64(count, 1)};
}

void nbits_run(const nbits_product *self, thread_pool *pool, const operands *at, int64_t rows) {
  product_job job = {.plan = self, .at = at, .rows = rows};
  pool_run(pool, taking_work(self, rows), take_rows, &job);
  pool_run(pool, block_work(self, rows), multiply_blocks, &job);
}

/* ---- Planning ------------------------------------------------------------------------------ */

static void choose_dot_blocks(nbits_product *self, int64_t threads) {
  const nbits_matrix *w = &self->weight;
  threads = min64(threads, divide_up(max64(self->cost, 1), SMALL_COST));
  int64_t blocks = divide_up(max64(w->rows * w->depth * w->bits / 8, 1), DOT_BLOCK_BYTES);
  loop columns = {.extent = w->rows};
  cut(&columns, round_up(blocks, threads), CACHE_LINE / FLOAT_BYTES);
  self->block_columns = columns.step;
  self->block_rows = self->rows;
}

static void choose_panel_blocks(nbits_product *self, int64_t threads) {
  self->block_columns = NBITS_COLUMNS;
  int64_t tallest = min64(max64(BLOCK_BYTES / self->x_pitch, FEWEST_SHARED_ROWS), TALLEST_BLOCK);
  int64_t across = divide_up(self->weight.rows, self->block_columns);
  int64_t down = divide_up(self->rows, tallest);
  while (across * down < threads * TASKS_PER_THREAD && across * down % threads != 0 &&
         self->rows / (down + 1) >= FEWEST_SHARED_ROWS) {
    down++;
  }
  loop rows = {.extent = self->rows};
  cut(&rows, down, BLOCK_UNIT);
  self->block_rows = rows.step;
}

static void plan_workspace(nbits_product *self, const thread_pool *pool) {
  const nbits_matrix *w = &self->weight;
  int64_t *used = &self->slot_bytes, columns = self->block_columns;
  int64_t group_bytes = columns * (w->depth >> w->group_shift) * FLOAT_BYTES;
  int64_t block_bytes = self->block_rows * columns * FLOAT_BYTES;
  self->line_at = reserve(used, w->depth * FLOAT_BYTES);
  self->weight_at = reserve(used, columns * round_up(w->depth * w->bits / 8, NBITS_QUAD));
  self->scales_at = reserve(used, group_bytes);
  self->zero_points_at = reserve(used, group_bytes);
  self->scratch_at =
      reserve(used, self->unpacks ? columns * max64(w->depth, NBITS_SCRATCH_DEPTH) : 0);
  self->out_at = reserve(used, block_bytes);
  self->gate_at = reserve(used, self->activation ? block_bytes : 0);
  self->bias_at = reserve(used, columns * FLOAT_BYTES);
  self->residual_at = reserve(used, self->residual.present ? block_bytes : 0);
  int64_t slots = max64(pool_slots(pool, taking_work(self, self->rows)),
                        pool_slots(pool, block_work(self, self->rows)));
  self->slots_at = self->rows * self->x_pitch;
  self->workspace_bytes = self->slots_at + slots * self->slot_bytes;
}

void nbits_plan(nbits_product *self, const dsdk_device *device) {
  const simd_path *simd = self->simd = device->simd;
  const nbits_matrix *w = &self->weight;
  bool rounds = self->may_round && w->bits <= simd->nbits_int8->most_bits &&
                INT64_C(1) << w->group_shift >= NBITS_STEP;
  const nbits_routines *routines = rounds ? simd->nbits_int8 : simd->nbits_float;
  self->unpacks = self->rows > MOST_DOT_ROWS;
  self->form = self->unpacks ? &routines->panels : &routines->dots;
  self->x_pitch = spread_pitch(self->form->row_bytes(w->depth, w->bits));
  self->cost = (self->activation ? 2 : 1) * w->rows * product_cost(self->rows, w->depth);
  (self->unpacks ? choose_panel_blocks : choose_dot_blocks)(self, pool_threads(device->pool));
  plan_workspace(self, device->pool);
}
