#include "kernels/integer/gemm.h"

/* Of x's rows, which stay in the L2 cache while the weight passes. */
#define STAGED_BYTES (256 << 10)
#define TALLEST_BLOCK (9 * BAND_ROWS)
#define TASKS_PER_THREAD 4
#define PRODUCTS_PER_COST 16
#define OUTPUT_COST 2

/* The start of a thread's share of the workspace: which block of rows it has staged. */
typedef struct {
  int64_t block;
  bool has_sums;
  tile rows; /* in the workspace, or in x itself */
} staged_rows;

/* An odd number of cache lines to a row spreads the rows over the cache's sets. */
static int64_t pitch_of(const integer_gemm *self, const integer_form *form) {
  int64_t bytes = step_count(&self->weight) * INTEGER_STEP * form->size;
  return bytes <= CACHE_LINE ? bytes : (divide_up(bytes, CACHE_LINE) | 1) * CACHE_LINE;
}

/* ---- Planning ------------------------------------------------------------------------------ */

int64_t integer_gemm_plan(integer_gemm *self, dsdk_device *device, const loop_nest *batch) {
  const simd_path *simd = device->simd;
  loop columns = self->epilogue.columns, rows = {.extent = nest_iterations(&self->epilogue.rows)};
  columns.step = INTEGER_BLOCK_COLUMNS;
  columns.strides[WEIGHT] = self->weight.columns.stride;
  int64_t terms = term_count(&self->weight), pitch = pitch_of(self, simd->integers->plain);
  int64_t matrices = nest_iterations(batch), strip_rows = simd->integers->plain->strip_rows;
  int64_t cost =
      matrices * round_up(columns.extent, integer_panel_columns(simd)) *
      ((rows.extent + strip_rows) * terms / PRODUCTS_PER_COST + rows.extent * OUTPUT_COST);
  self->device = device;
  self->keeps_weight &= terms > 0;
  self->base.cost += cost;

  int64_t threads = min64(pool_threads(device->pool), divide_up(cost, SMALL_COST));
  int64_t tallest = min64(TALLEST_BLOCK, max64(STAGED_BYTES / max64(pitch, 1), BAND_ROWS));
  int64_t across = matrices * divide_up(columns.extent, columns.step);
  int64_t down = divide_up(rows.extent, tallest);
  while (across * down < threads * TASKS_PER_THREAD && across * down % threads != 0 &&
         rows.extent / (down + 1) >= BAND_ROWS) {
    down++;
  }
  cut(&rows, down, strip_rows);
  self->blocks = (loop_nest){.depth = 2 + batch->depth, .loops = {columns, rows}};
  memcpy(&self->blocks.loops[2], batch->loops, batch->depth * sizeof(loop));
  int64_t tasks = nest_iterations(&self->blocks);
  self->work = split_work(tasks, cost / max64(tasks, 1));

  int64_t *used = &self->slot_bytes, height = min64(rows.step, rows.extent);
  reserve(used, sizeof(staged_rows));
  self->rows_at = reserve(used, height * pitch);
  self->row_sums_at = reserve(used, height * (int64_t)sizeof(uint32_t));
  self->source_at = reserve(used, min64(height, BAND_ROWS) * terms);
  /* A constant is packed block by block too, if there is no room to keep it. */
  self->panels_at = reserve(used, block_panels_bytes(simd, &self->weight));
  return self->slot_bytes * pool_slots(device->pool, self->work);
}

/* ---- Running ------------------------------------------------------------------------------- */

typedef struct {
  const integer_gemm *plan;
  const operands *at;
  integer_panels kept;
} gemm_job;

/* One block of the output. */
typedef struct {
  int64_t first_row, rows;
  char *x, *scratch;
  integer_panels panels;
  int64_t first_panel;
  column_block columns;
} task;

/* Blocks side by side have the same rows, so a thread stages them for the first that it meets. */
static void stage_rows(const gemm_job *job, const task *block, int64_t number) {
  const integer_gemm *self = job->plan;
  staged_rows *staged = (staged_rows *)block->scratch;
  bool needs_sums = block->columns.has_weight_zeros;
  if (staged->block == number && (staged->has_sums || !needs_sums)) return;
  *staged = (staged_rows){.block = number, .has_sums = needs_sums};

  const integer_form *form = block->panels.form;
  int64_t terms = term_count(&self->weight);
  uint8_t flip = self->epilogue.x_flip, zero = x_zero_of(&self->epilogue, job->at);
  uint32_t *sums = (uint32_t *)(block->scratch + self->row_sums_at);
  bool as_stored = form->size == 1 && !flip;
  bool in_place = as_stored && self->finds_in_place && terms % INTEGER_STEP == 0;
  staged->rows = (tile){block->scratch + self->rows_at, pitch_of(self, form), 1};
  for (int64_t first = 0; first < block->rows; first += BAND_ROWS) {
    int64_t count = min64(BAND_ROWS, block->rows - first);
    tile home = tile_from(staged->rows, first, 0);
    tile buffer = as_stored ? home : (tile){block->scratch + self->source_at, terms, 1};
    tile band = self->source(self, block->x, zero, block->first_row + first, count, buffer);
    if (in_place && first == 0) staged->rows = band;
    bool is_home = in_place || band.data == home.data;
    for (int64_t i = 0; i < count && (needs_sums || !is_home); i++) {
      const uint8_t *row = (const uint8_t *)tile_from(band, i, 0).data;
      if (!is_home) form->take(tile_from(home, i, 0).data, row, terms, flip);
      if (!needs_sums) continue;
      sums[first + i] = self->device->simd->integers->sum_row(row, terms, flip) -
                        (uint32_t)terms * block->columns.x_zero;
    }
  }
}

/* The cache lines of a band from `column` on, whether they run along its rows or its columns. */
static prefetch_walk lines_of(tile band, int64_t column) {
  bool by_rows = llabs(band.row_stride) > llabs(band.column_stride);
  return (prefetch_walk){(uintptr_t)tile_from(band, 0, column).data,
                         by_rows ? band.row_stride : band.column_stride};
}

static void multiply_block(const integer_gemm *self, const task *block, bool is_kept) {
  const simd_path *simd = self->device->simd;
  const integer_panels *panels = &block->panels;
  int64_t width = integer_panel_columns(simd), count = divide_up(block->columns.count, width);
  _Alignas(CACHE_LINE) uint32_t start[INTEGER_BLOCK_COLUMNS], sums[BAND_ELEMENTS];
  for (int64_t i = 0; i < count * width; i++) {
    start[i] = -block->columns.x_zero * panels->column_sums[block->first_panel * width + i];
  }
  const integer_form *form = panels->form;
  tile x = ((const staged_rows *)block->scratch)->rows;
  integer_product part = {
      .a_pitch = x.row_stride,
      .row_lines = (int)divide_up(form->panels * width * self->epilogue.out_type.size, CACHE_LINE)};

  /* A kept weight comes from memory, so the next block, which follows this one, is fetched at the
   * pace of the arithmetic. The hardware keeps up with a single strip by itself. */
  int64_t strips = divide_up(block->rows, form->strip_rows);
  part.by_step.address = (uintptr_t)sums;
  if (is_kept && strips > 1) {
    int64_t end = first_step(panels, block->first_panel + count) * panels->step_bytes;
    part.by_step =
        (prefetch_walk){(uintptr_t)(panels->data + end), divide_up(panels->step_bytes, strips)};
  }

  for (int64_t row = 0; row < block->rows; row += BAND_ROWS) {
    part.rows = min64(BAND_ROWS, block->rows - row);
    part.a = tile_from(x, row, 0).data;
    tile targets[2];
    epilogue_locate(&self->epilogue, &block->columns, block->first_row + row, targets);
    for (int64_t i = 0; i < count; i += part.panels) {
      int64_t step = first_step(panels, block->first_panel + i);
      part.panels = min64(form->panels, count - i);
      part.steps = first_step(panels, block->first_panel + i + 1) - step;
      part.panel = panels->data + step * panels->step_bytes;
      part.terms = panels->terms ? panels->terms + step : NULL;
      part.start = start + i * width;
      part.sums = sums + i * width;
      part.by_row[0] = lines_of(targets[0], i * width);
      if (self->epilogue.add_residual) part.by_row[1] = lines_of(targets[1], i * width);
      form->multiply(&part);
      int64_t steps = part.steps * part.panels * divide_up(part.rows, form->strip_rows);
      part.by_step.address += (uintptr_t)(part.by_step.stride * steps);
    }
    if (block->columns.has_weight_zeros) {
      const uint32_t *row_sums = (const uint32_t *)(block->scratch + self->row_sums_at);
      simd->integers->subtract_outer(sums, row_sums + row, block->columns.weight_zeros, part.rows,
                                     block->columns.count);
    }
    epilogue_finish(&self->epilogue, &block->columns, block->first_row + row, part.rows, sums);
  }
}

static void multiply_blocks(void *context, int64_t begin, int64_t end, int slot) {
  const gemm_job *job = context;
  const integer_gemm *self = job->plan;
  const simd_path *simd = self->device->simd;
  const loop *columns = &self->blocks.loops[0];
  int64_t width = integer_panel_columns(simd);
  task block;
  block.scratch = job->at->workspace + slot * self->slot_bytes;
  epilogue_begin(&self->epilogue, job->at, &block.columns);
  cursor at;
  cursor_seek(&at, &self->blocks, begin);
  for (int64_t i = begin; i < end; i++, cursor_next(&at, &self->blocks)) {
    int64_t count = cursor_span(&at, &self->blocks, 0);
    block.first_row = at.indices[1];
    block.rows = cursor_span(&at, &self->blocks, 1);
    block.x = job->at->data[X] + at.offsets[X];
    if (job->kept.form) {
      int64_t group = self->weight.groups.extent > 1 ? at.indices[2] : 0;
      block.panels = job->kept;
      block.first_panel = group * divide_up(columns->extent, width) + at.indices[0] / width;
    } else {
      block.panels = block_panels(simd, &self->weight, job->at->data[WEIGHT] + at.offsets[WEIGHT],
                                  count, block.scratch + self->panels_at);
      block.first_panel = 0;
    }
    epilogue_select(&self->epilogue, job->at, at.offsets, count, &block.columns);
    stage_rows(job, &block, i / divide_up(columns->extent, columns->step));
    multiply_block(self, &block, job->kept.form != NULL);
  }
}

void integer_gemm_run(const integer_gemm *self, const operands *at) {
  gemm_job job = {.plan = self, .at = at};
  if (self->keeps_weight) job.kept = constant_panels(self->device, at, &self->weight);
  for (int slot = 0; slot < pool_slots(self->base.pool, self->work); slot++) {
    *(staged_rows *)(at->workspace + slot * self->slot_bytes) = (staged_rows){.block = -1};
  }
  pool_run(self->base.pool, self->work, multiply_blocks, &job);
}
