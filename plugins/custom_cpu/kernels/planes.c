#include "kernels/planes.h"

#include "kernels/activation.h"
#include "kernels/staged.h"
#include "kernels/window.h"
#include "runtime/host.h"

#define BAND_BYTES (96 << 10) /* of one panel; a task's three stay in the L2 cache */
#define TAPS_PER_COST 2
#define NONE (-1)
#define RESIDUAL 4 /* its position in fused_conv2d */

/* The position of each operand in the call. A gradient has the name of what it belongs to. */
typedef struct {
  int x, y, weight, bias, x_grad;
} roles;

static const roles roles_of[BAND_COUNT] = {
    [BAND_MAX] = {.x = 1, .y = OUT, .weight = NONE, .bias = NONE, .x_grad = NONE},
    [BAND_MAX_GRAD] = {.x = 1, .y = 2, .weight = NONE, .bias = NONE, .x_grad = OUT},
    [BAND_MEAN] = {.x = 1, .y = OUT, .weight = NONE, .bias = NONE, .x_grad = NONE},
    [BAND_MEAN_GRAD] = {.x = NONE, .y = 1, .weight = NONE, .bias = NONE, .x_grad = OUT},
    [BAND_FILTER] = {.x = 1, .y = OUT, .weight = 2, .bias = 3, .x_grad = NONE},
    [BAND_FILTER_INPUT_GRAD] = {.x = NONE, .y = 1, .weight = 2, .bias = NONE, .x_grad = OUT},
    [BAND_FILTER_WEIGHT_GRAD] = {.x = 1, .y = 2, .weight = OUT, .bias = NONE, .x_grad = NONE},
};

typedef struct {
  staged_plan staged;
  band_routine *routine;
  map_routine *add, *activation; /* the latter may be NULL */
  roles has;
  window shape;
  bool counts_padding, has_residual;
  bool is_channels_last[MAX_OPERANDS];
  int64_t images, channels; /* all planes may count as one image's */
  int64_t panel_bytes, lanes;
  int64_t band_rows, bands; /* rows of the output if it is x_grad, else rows of windows */
  /* Where each panel lies in a thread's share of the workspace. */
  int64_t x_at, y_at, x_grad_at, residual_at, weight_at, bias_at, total_at, slot_bytes;
  work_split work;
} planes_plan;

/* ---- Running ------------------------------------------------------------------------------- */

/* Some planes of an operand. */
typedef struct {
  int64_t image, first, count;
} plane_range;

/* The elements from `start` on, as a matrix with a column for each plane of `length` elements. */
static tile across_planes(const planes_plan *plan, const operands *at, int operand,
                          plane_range planes, int64_t length, int64_t start) {
  int size = plan->staged.type.size;
  tile image = {at->data[operand] + planes.image * plan->channels * length * size, size,
                length * size};
  if (plan->is_channels_last[operand]) image = (tile){image.data, plan->channels * size, size};
  return tile_from(image, start, planes.first);
}

static void load_panel(const planes_plan *plan, char *panel, tile from, int64_t rows,
                       plane_range planes) {
  /* Idle lanes hold zeros, since arithmetic on leftovers could be slow. */
  if (planes.count < plan->lanes) memset(panel, 0, (size_t)(rows * plan->panel_bytes));
  tile_load(&plan->staged.type, &from, rows, planes.count, panel, plan->panel_bytes);
}

static void store_panel(const planes_plan *plan, const char *panel, tile to, int64_t rows,
                        plane_range planes) {
  tile_store(&plan->staged.type, &to, rows, planes.count, panel, plan->panel_bytes);
}

static int64_t span_of(const window_axis *axis) { return (axis->taps - 1) * axis->dilation + 1; }

static int64_t clamp64(int64_t x, int64_t low, int64_t high) { return min64(max64(x, low), high); }

/* `b` has its panels, of which the weight and the bias are ready. */
static void run_band(const planes_plan *plan, const operands *at, band b, plane_range planes,
                     int64_t number) {
  const window_axis *down = &plan->shape.down, *across = &plan->shape.across;
  const roles *has = &plan->has;
  int64_t first = number * plan->band_rows, end = first + plan->band_rows;
  if (has->x_grad == OUT) { /* every window that reaches these rows, so that tasks share nothing */
    end = min64(end, down->pixels);
    b.first = divide_up(max64(first + down->before - span_of(down) + 1, 0), down->stride);
    b.end = min64((end - 1 + down->before) / down->stride + 1, down->windows);
    b.first = min64(b.first, b.end);
  } else {
    b.first = first;
    b.end = min64(end, down->windows);
  }
  b.top = clamp64(b.first * down->stride - down->before, 0, down->pixels);
  int64_t bottom = (b.end - 1) * down->stride - down->before + span_of(down);
  bottom = clamp64(bottom, b.top, down->pixels);
  if (has->x_grad == OUT) {
    b.top = b.first < b.end ? min64(b.top, first) : first;
    bottom = b.first < b.end ? max64(bottom, end) : end;
  }

  int64_t length = pixel_count(&plan->shape), pixels = (bottom - b.top) * across->pixels;
  int64_t windows = (b.end - b.first) * across->windows;
  tile y = across_planes(plan, at, has->y, planes, window_count(&plan->shape),
                         b.first * across->windows);
  if (has->x != NONE) {
    tile x = across_planes(plan, at, has->x, planes, length, b.top * across->pixels);
    load_panel(plan, (char *)b.x, x, pixels, planes);
  }
  if (has->y != OUT) load_panel(plan, b.y, y, windows, planes);
  if (has->x_grad == OUT) memset(b.x_grad, 0, (size_t)(pixels * plan->panel_bytes));
  plan->routine(&b);
  if (plan->has_residual) {
    char *added = b.y + (plan->residual_at - plan->y_at);
    tile residual = across_planes(plan, at, RESIDUAL, planes, window_count(&plan->shape),
                                  b.first * across->windows);
    load_panel(plan, added, residual, windows, planes);
    plan->add(b.y, (const void *[]){b.y, added}, windows * plan->lanes);
  }
  if (plan->activation) convert(plan->activation, b.y, b.y, windows * plan->lanes);
  if (has->y == OUT) store_panel(plan, b.y, y, windows, planes);
  if (has->x_grad == OUT) {
    tile out = across_planes(plan, at, OUT, planes, length, first * across->pixels);
    const char *own = b.x_grad + (first - b.top) * across->pixels * plan->panel_bytes;
    store_panel(plan, own, out, (end - first) * across->pixels, planes);
  }
}

static band panels_in(const planes_plan *plan, char *scratch) {
  return (band){.shape = plan->shape,
                .counts_padding = plan->counts_padding,
                .x = scratch + plan->x_at,
                .bias = scratch + plan->bias_at,
                .y = scratch + plan->y_at,
                .weight = scratch + plan->weight_at,
                .x_grad = scratch + plan->x_grad_at};
}

static plane_range channels_of(const planes_plan *plan, int64_t block) {
  return (plane_range){0, block * plan->lanes,
                       min64(plan->lanes, plan->channels - block * plan->lanes)};
}

static plane_range in_image(plane_range channels, int64_t image) {
  return (plane_range){image, channels.first, channels.count};
}

/* An item is one band of one block of channels of one image. */
static void run_bands(void *context, int64_t begin, int64_t end, int slot) {
  const kernel_job *job = context;
  const planes_plan *plan = job->plan;
  band b = panels_in(plan, job->at->workspace + slot * plan->slot_bytes);
  int64_t taps = tap_count(&plan->shape), blocks = divide_up(plan->channels, plan->lanes);
  memset((char *)b.bias, 0, (size_t)plan->panel_bytes);
  for (int64_t i = begin; i < end; i++) {
    plane_range channels = channels_of(plan, i % blocks);
    if (plan->has.weight != NONE) {
      tile weight = across_planes(plan, job->at, plan->has.weight, channels, taps, 0);
      load_panel(plan, b.weight, weight, taps, channels);
    }
    if (plan->has.bias != NONE) {
      tile bias = across_planes(plan, job->at, plan->has.bias, channels, 1, 0);
      load_panel(plan, (char *)b.bias, bias, 1, channels);
    }
    run_band(plan, job->at, b, in_image(channels, i / blocks / plan->bands),
             i / blocks % plan->bands);
  }
}

/* An item is one block of channels. Each band has a sum of its own, which keeps the sums short. */
static void sum_bands(void *context, int64_t begin, int64_t end, int slot) {
  const kernel_job *job = context;
  const planes_plan *plan = job->plan;
  char *scratch = job->at->workspace + slot * plan->slot_bytes, *total = scratch + plan->total_at;
  band b = panels_in(plan, scratch);
  int64_t taps = tap_count(&plan->shape);
  for (int64_t block = begin; block < end; block++) {
    plane_range channels = channels_of(plan, block);
    memset(total, 0, (size_t)(taps * plan->panel_bytes));
    for (int64_t i = 0; i < plan->images * plan->bands; i++) {
      memset(b.weight, 0, (size_t)(taps * plan->panel_bytes));
      run_band(plan, job->at, b, in_image(channels, i / plan->bands), i % plan->bands);
      plan->add(total, (const void *[]){total, b.weight}, taps * plan->lanes);
    }
    tile out = across_planes(plan, job->at, OUT, channels, taps, 0);
    store_panel(plan, total, out, taps, channels);
  }
}

static void compute_planes(const staged_plan *staged, const operands *at) {
  const planes_plan *plan = (const planes_plan *)staged;
  range_function *run = plan->has.weight == OUT ? sum_bands : run_bands;
  pool_run(staged->base.pool, plan->work, run, &(kernel_job){plan, at});
}

/* ---- Planning ------------------------------------------------------------------------------ */

/* Returns the place of a panel in a thread's share of the workspace. */
static int64_t reserve_panel(planes_plan *plan, int64_t rows) {
  return reserve(&plan->slot_bytes, rows * plan->panel_bytes);
}

/* Neighbouring bands both load the rows that their windows share, so a band spans a few windows
 * even if that outgrows the cache. Returns the cost of one. */
static int64_t choose_bands(planes_plan *plan) {
  const window_axis *down = &plan->shape.down, *across = &plan->shape.across;
  int64_t span = span_of(down), pixel_rows, window_rows;
  int64_t fitting = max64(BAND_BYTES / (across->pixels * plan->panel_bytes), 2 * span);
  if (plan->has.x_grad == OUT) {
    plan->bands = divide_up(down->pixels, fitting);
    plan->band_rows = divide_up(down->pixels, plan->bands);
    pixel_rows = plan->band_rows + 2 * (span - 1);
    window_rows = min64((plan->band_rows + span - 1) / down->stride + 1, down->windows);
  } else {
    plan->bands = divide_up(down->windows, divide_up(fitting, down->stride));
    plan->band_rows = window_rows = divide_up(down->windows, plan->bands);
    pixel_rows = (window_rows - 1) * down->stride + span;
  }
  int64_t pixels = min64(pixel_rows, down->pixels) * across->pixels;
  int64_t windows = window_rows * across->windows, taps = tap_count(&plan->shape);
  plan->x_at = reserve_panel(plan, plan->has.x != NONE ? pixels : 0);
  plan->y_at = reserve_panel(plan, windows);
  plan->x_grad_at = reserve_panel(plan, plan->has.x_grad != NONE ? pixels : 0);
  plan->residual_at = reserve_panel(plan, plan->has_residual ? windows : 0);
  plan->weight_at = reserve_panel(plan, plan->has.weight != NONE ? taps : 0);
  plan->total_at = reserve_panel(plan, plan->has.weight == OUT ? taps : 0);
  plan->bias_at = reserve_panel(plan, 1);
  return (pixels + windows + windows * taps / TAPS_PER_COST) * plan->lanes;
}

dsdk_status prepare_planes(dsdk_device *device, const dsdk_call *call, band_op op,
                           const window *shape, dsdk_prepared *prepared, dsdk_sink *sink) {
  planes_plan plan = {.has = roles_of[op], .shape = *shape};
  TRY(staged_begin(&plan.staged, device, call, sink));
  TRY(find_activation(device->simd, call, plan.staged.type.compute, &plan.activation, sink));
  plan.has_residual = operand_of(call, RESIDUAL) != NULL;
  bool joins_images = plan.has.weight == NONE;
  for (int i = 0; i <= (int)call->input_count; i++) {
    const dsdk_tensor *tensor = operand_of(call, (uint32_t)i);
    bool is_image = tensor && i != plan.has.weight && i != plan.has.bias;
    plan.is_channels_last[i] =
        is_image && has_channels_last(tensor) && tensor->shape[2] * tensor->shape[3] > 1;
    joins_images &= !plan.is_channels_last[i];
    staged_operand(&plan.staged, i, tensor, plan.is_channels_last[i] ? channels_last_order : NULL);
  }
  if (plan.has.bias != NONE && !call->inputs[plan.has.bias - 1]) plan.has.bias = NONE;

  const simd_path *simd = device->simd;
  const dsdk_attribute *counts_padding = find_attribute(call, "count_include_pad");
  const int64_t *extents = call->inputs[0]->shape;
  plan.staged.compute = compute_planes;
  plan.routine = simd->windows[plan.staged.type.compute]->bands[op];
  plan.add = simd->maps[plan.staged.type.compute][MAP_ADD];
  plan.counts_padding = counts_padding && counts_padding->int_value;
  plan.images = joins_images ? 1 : extents[0];
  plan.channels = joins_images ? extents[0] * extents[1] : extents[1];
  plan.panel_bytes = simd->panel_bytes;
  plan.lanes = simd->panel_bytes / plan.staged.type.size;

  int64_t band_cost = choose_bands(&plan), blocks = divide_up(plan.channels, plan.lanes);
  int64_t bands = plan.images * plan.bands;
  plan.work = plan.has.weight == OUT ? split_work(blocks, bands * band_cost)
                                     : split_work(blocks * bands, band_cost);
  return staged_publish(&plan.staged, sizeof plan, blocks * bands * band_cost,
                        plan.slot_bytes * pool_slots(device->pool, plan.work), device, call,
                        prepared, sink);
}
