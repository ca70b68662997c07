/* integer_conv2d and quantized_conv2d.
 *
 * The images are first copied with their channels last, unless they have them so. A window is then
 * a few runs of bytes, and the convolution is a product with a row for each window and a column for
 * each filter. */
#include "kernels/integer/gemm.h"
#include "kernels/mapping.h"
#include "kernels/registry.h"
#include "kernels/window.h"

#define DEPTHWISE_ROWS (16 * BAND_ROWS)
#define TAPS_PER_COST 2
#define OUTPUT_COST 2

typedef struct {
  integer_gemm gemm; /* of which a depthwise convolution has the operands, blocks and work */
  window shape;
  mapping reorder;
  int64_t pixel_bytes, images_bytes; /* of the copy, which starts the workspace */
  bool is_depthwise, reorders;
  int64_t weights_at, taps_at; /* in a depthwise thread's share of the workspace */
} convolution_plan;

/* ---- As a product -------------------------------------------------------------------------- */

static tile unfold_rows(const integer_gemm *gemm, char *images, uint8_t zero, int64_t first,
                        int64_t count, tile buffer) {
  const convolution_plan *plan = (const convolution_plan *)gemm;
  window_rows source = {plan->shape, images, plan->pixel_bytes, gemm->weight.channels.extent, zero};
  gemm->device->simd->gather_windows(&buffer, &source, first, count);
  return buffer;
}

/* For a window of one tap that visits every pixel. */
static tile find_pixels(const integer_gemm *gemm, char *images, uint8_t zero, int64_t first,
                        int64_t count, tile buffer) {
  return tile_from((tile){images, ((const convolution_plan *)gemm)->pixel_bytes, 1}, first, 0);
}

static int64_t plan_product(convolution_plan *plan, dsdk_device *device) {
  integer_gemm *gemm = &plan->gemm;
  loop *columns = &gemm->epilogue.columns, groups = {gemm->weight.groups.extent, 1, {0}};
  columns->extent = gemm->weight.columns.extent;
  for (int i = 0; i < MAX_OPERANDS; i++) groups.strides[i] = columns->strides[i] * columns->extent;
  groups.strides[X] = gemm->weight.channels.extent;
  groups.strides[WEIGHT] = gemm->weight.groups.stride;
  gemm->finds_in_place = is_pointwise(&plan->shape);
  gemm->source = gemm->finds_in_place ? find_pixels : unfold_rows;
  return integer_gemm_plan(gemm, device, &(loop_nest){2, {groups, {1, 1, {0}}}});
}

/* ---- Depthwise: vectors run across the channels -------------------------------------------- */

/* Writes the weights less their zero points, and the sums that take out x's. */
static void load_filters(const convolution_plan *plan, const char *weight,
                         const column_block *columns, uint32_t *weights, uint32_t *start) {
  const weight_layout *w = &plan->gemm.weight;
  memset(start, 0, INTEGER_BLOCK_COLUMNS * sizeof *start);
  for (int64_t tap = 0; tap < tap_count(&plan->shape); tap++, weights += INTEGER_BLOCK_COLUMNS) {
    const char *from = weight + tap / w->across.extent * w->down.stride +
                       tap % w->across.extent * w->across.stride;
    memset(weights, 0, INTEGER_BLOCK_COLUMNS * sizeof *weights);
    for (int64_t i = 0; i < columns->count; i++) {
      weights[i] =
          (uint32_t)(int8_t)(from[i * w->columns.stride] ^ w->flip) - columns->weight_zeros[i];
      start[i] -= columns->x_zero * weights[i];
    }
  }
}

static void find_taps(const convolution_plan *plan, const char *images, window_position at,
                      const uint8_t *padding, const uint8_t **taps) {
  const window shape = plan->shape;
  int64_t pixel_bytes = plan->pixel_bytes, left = pixel_under(&shape.across, at.across, 0);
  for (int64_t down = 0; down < shape.down.taps; down++) {
    const uint8_t *line = (const uint8_t *)line_under(&shape, pixel_bytes, images, at, down);
    for (int64_t tap = 0, x = left; tap < shape.across.taps; tap++, x += shape.across.dilation) {
      *taps++ = line && is_inside(&shape.across, x) ? line + x * pixel_bytes : padding;
    }
  }
}

static void filter_blocks(void *context, int64_t begin, int64_t end, int slot) {
  const kernel_job *job = context;
  const convolution_plan *plan = job->plan;
  const epilogue *finish = &plan->gemm.epilogue;
  const loop_nest *blocks = &plan->gemm.blocks;
  char *const *data = job->at->data, *scratch = job->at->workspace + slot * plan->gemm.slot_bytes;
  uint32_t *weights = (uint32_t *)(scratch + plan->weights_at);
  const uint8_t **taps = (const uint8_t **)(scratch + plan->taps_at);
  _Alignas(CACHE_LINE) uint32_t start[INTEGER_BLOCK_COLUMNS], sums[BAND_ELEMENTS];
  uint8_t padding[INTEGER_BLOCK_COLUMNS];
  memset(padding, x_zero_of(finish, job->at), sizeof padding);
  column_block columns;
  epilogue_begin(finish, job->at, &columns);
  cursor at;
  cursor_seek(&at, blocks, begin);
  for (int64_t i = begin; i < end; i++, cursor_next(&at, blocks)) {
    epilogue_select(finish, job->at, at.offsets, cursor_span(&at, blocks, 0), &columns);
    load_filters(plan, data[WEIGHT] + at.offsets[WEIGHT], &columns, weights, start);
    int64_t first = at.indices[1], last = first + cursor_span(&at, blocks, 1);
    for (window_position place = position_of(&plan->shape, first); first < last;
         first += BAND_ROWS) {
      int64_t rows = min64(BAND_ROWS, last - first);
      for (int64_t row = 0; row < rows; row++, advance_window(&place, &plan->shape)) {
        find_taps(plan, data[X] + at.offsets[X], place, padding, taps);
        finish->simd->integers->filter(sums + row * INTEGER_BLOCK_COLUMNS, start, taps, weights,
                                       tap_count(&plan->shape), columns.count, finish->x_flip);
      }
      epilogue_finish(finish, &columns, first, rows, sums);
    }
  }
}

static int64_t plan_depthwise(convolution_plan *plan, dsdk_device *device) {
  integer_gemm *gemm = &plan->gemm;
  loop columns = gemm->epilogue.columns, rows = {.extent = nest_iterations(&gemm->epilogue.rows)};
  columns.step = INTEGER_BLOCK_COLUMNS;
  columns.strides[X] = 1;
  columns.strides[WEIGHT] = gemm->weight.columns.stride;
  cut(&rows, divide_up(rows.extent, DEPTHWISE_ROWS), BAND_ROWS);
  gemm->blocks = (loop_nest){2, {columns, rows}};
  int64_t taps = tap_count(&plan->shape), tasks = nest_iterations(&gemm->blocks);
  int64_t cost = rows.extent * round_up(columns.extent, INTEGER_FILTER_COLUMNS) *
                 (taps / TAPS_PER_COST + OUTPUT_COST);
  gemm->base.cost += cost;
  gemm->work = split_work(tasks, cost / max64(tasks, 1));
  plan->weights_at = reserve(&gemm->slot_bytes, taps * INTEGER_BLOCK_COLUMNS * 4);
  plan->taps_at = reserve(&gemm->slot_bytes, taps * (int64_t)sizeof(char *));
  return gemm->slot_bytes * pool_slots(device->pool, gemm->work);
}

/* ---- The kernel ---------------------------------------------------------------------------- */

static dsdk_status run_convolution(const dsdk_executable *base, const operands *at,
                                   dsdk_sink *sink) {
  const convolution_plan *plan = (const convolution_plan *)base;
  operands given = *at;
  if (plan->reorders) {
    given.data[X] = at->workspace;
    given.workspace += plan->images_bytes;
    mapping_run(&plan->reorder, base->pool, (char *[]){given.data[X], at->data[X]});
  }
  if (plan->is_depthwise) {
    pool_run(base->pool, plan->gemm.work, filter_blocks, &(kernel_job){plan, &given});
  } else {
    integer_gemm_run(&plan->gemm, &given);
  }
  return DSDK_OK;
}

/* The copy has each channel `repeats` times over. */
static void plan_reorder(convolution_plan *plan, const simd_path *simd, const dsdk_tensor *x,
                         int64_t repeats) {
  int64_t pixel = x->shape[1] * repeats, line = x->shape[3] * pixel, image = x->shape[2] * line;
  int64_t shape[] = {x->shape[0], x->shape[1], x->shape[2], x->shape[3], repeats};
  int64_t stored[] = {x->strides[0], x->strides[1], x->strides[2], x->strides[3], 0};
  int64_t dense[] = {image, repeats, line, pixel, 1};
  dsdk_tensor from = {.dtype = x->dtype, .rank = 5, .shape = shape, .strides = stored}, to = from;
  to.strides = dense;
  plan->pixel_bytes = pixel;
  /* A depthwise convolution reads whole vectors, which may pass the last channel. */
  plan->reorders =
      repeats > 1 || is_empty(x) || (plan->is_depthwise && pixel % INTEGER_FILTER_COLUMNS);
  for (int axis = 0; axis < 4; axis++)
    plan->reorders |= shape[axis] > 1 && stored[axis] != dense[axis];
  if (!plan->reorders) return;
  map_step step = copying_step(simd, x);
  mapping_plan(&plan->reorder, &step, (const dsdk_tensor *[]){&to, &from});
  reserve(&plan->images_bytes, x->shape[0] * image + INTEGER_FILTER_COLUMNS);
  plan->gemm.base.cost += plan->reorder.cost;
}

static dsdk_status prepare_convolution(dsdk_device *device, const dsdk_call *call,
                                       dsdk_prepared *prepared, dsdk_sink *sink) {
  const dsdk_tensor *x = operand_of(call, X), *weight = operand_of(call, WEIGHT);
  int64_t groups = find_attribute(call, "groups")->int_value, filters = weight->shape[0] / groups;
  weight_layout layout = {.groups = {groups, groups > 1 ? filters * byte_stride(weight, 0) : 0},
                          .down = {weight->shape[2], byte_stride(weight, 2)},
                          .across = {weight->shape[3], byte_stride(weight, 3)},
                          .channels = {weight->shape[1], byte_stride(weight, 1)},
                          .columns = {filters, byte_stride(weight, 0)},
                          .flip = flip_to_signed(weight)};
  convolution_plan plan = {
      .gemm = {.base.run = run_convolution, .weight = layout, .keeps_weight = is_constant(weight)},
      .shape = window_of(call, x, call->outputs[0], weight->shape + 2),
      .is_depthwise =
          groups > 1 && weight->shape[1] == 1 && filters < integer_panel_columns(device->simd)};
  TRY(epilogue_plan(&plan.gemm.epilogue, device->simd, call, ~only_axis(1), 1, sink));
  plan_reorder(&plan, device->simd, x, plan.is_depthwise ? filters : 1);
  int64_t bytes = (plan.is_depthwise ? plan_depthwise : plan_product)(&plan, device);
  return kernel_publish(device, call, &plan.gemm.base, sizeof plan, plan.images_bytes + bytes,
                        prepared, sink);
}

const dsdk_kernel integer_convolution_kernels[] = {
    IMAGE_KERNEL("integer_conv2d", prepare_convolution, NULL),
    IMAGE_KERNEL("quantized_conv2d", prepare_convolution, NULL),
    {0},
};
