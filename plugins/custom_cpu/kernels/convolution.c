/* Convolution and its gradients. Each is a matrix product for each group of channels:
 *
 *   y            = weight [filters, rows] @ unfolded x [rows, windows]
 *   weight's     = y's [filters, windows] @ unfolded x, transposed
 *   x's          = the first, with the window mirrored and the weight's channels exchanged; or,
 *                  with a stride, the folded product of the transposed weight and y's
 *
 * Unfolding happens while the product packs its panels, so the unfolded x is never stored.
 * Images with their channels last have a forward pass of their own, in channels_last.c. */
#include "kernels/activation.h"
#include "kernels/channels_last.h"
#include "kernels/gemm.h"
#include "kernels/planes.h"
#include "kernels/registry.h"
#include "kernels/staged.h"
#include "kernels/window.h"
#include "runtime/host.h"

/* Images with fewer panels of windows than these share panels: the first always, so that the
 * weight is read less often, and the second if their last panel would not be full. */
#define FEW_PANELS 4
#define SOME_PANELS 16

#define MOST_SHARES 16
#define SHORTEST_SHARE 256         /* windows */
#define PARTIAL_ELEMENTS (1 << 17) /* of all shares together, which one thread adds up */
#define FOLDED_BYTES (4 << 20)     /* of the product that waits to be folded */
#define FOLD_COST 4

/* What all the ops know of the convolution. */
typedef struct {
  const dsdk_tensor *x, *weight, *y;  /* or their gradients */
  const dsdk_tensor *bias, *residual; /* or NULL */
  map_routine *activation;
  window shape;
  int64_t images, groups, channels, filters; /* the last two within a group */
} layer;

typedef struct {
  staged_plan staged;
  const simd_path *simd;
  unfolding unfolded;
  bool unfolds;
  gemm gemm;

  /* A gradient may go through a buffer in the workspace, which the product's own precedes. */
  int64_t shares, weight_elements;
  int64_t passes, pass_planes, pass_grad_bytes;
  work_split folds;
} convolution_plan;

/* ---- Running ------------------------------------------------------------------------------- */

static void pack_unfolded(const void *context, const char *images, int64_t k, int64_t depth,
                          int64_t column, int64_t columns, char *packed) {
  const convolution_plan *plan = context;
  int64_t width = plan->gemm.panel_columns;
  for (int64_t i = 0; i < columns; i += width, packed += depth * plan->gemm.panel_bytes) {
    plan->simd->unfold(packed, &plan->unfolded, images, k, depth, column + i, columns - i);
  }
}

/* Here `k` counts windows and `column` the rows of the unfolded matrix. */
static void pack_transposed(const void *context, const char *images, int64_t k, int64_t depth,
                            int64_t column, int64_t columns, char *packed) {
  const convolution_plan *plan = context;
  const format *type = &plan->staged.type;
  int64_t width = plan->gemm.panel_columns, pitch = plan->gemm.panel_bytes;
  tile_buffer buffer;
  int64_t most = (int64_t)sizeof buffer / pitch;
  for (int64_t first = 0; first < columns; first += most) {
    int64_t rows = min64(most, columns - first);
    memset(buffer.bytes + rows * pitch, 0, (size_t)((round_up(rows, width) - rows) * pitch));
    for (int64_t i = 0; i < depth; i += width) {
      int64_t windows = min64(width, depth - i);
      plan->simd->unfold(buffer.bytes, &plan->unfolded, images, column + first, rows, k + i,
                         windows);
      for (int64_t row = 0; row < rows; row += width) {
        tile square = {buffer.bytes + row * pitch, type->size, pitch};
        char *to = packed + ((first + row) / width * depth + i) * pitch;
        tile_load(type, &square, windows, width, to, pitch);
      }
    }
  }
}

/* In all the ops the second input is the left factor. */
static operands factors(const operands *at) {
  operands given = *at;
  given.data[GEMM_A] = at->data[2];
  given.data[GEMM_B] = at->data[1];
  return given;
}

static void correlate(const staged_plan *staged, const operands *at) {
  const convolution_plan *plan = (const convolution_plan *)staged;
  operands given = factors(at);
  gemm_run(&plan->gemm, &given, &(gemm_source){plan, .pack_b = pack_unfolded});
}

static void sum_weight_grad(const staged_plan *staged, const operands *at) {
  const convolution_plan *plan = (const convolution_plan *)staged;
  operands given = factors(at);
  if (plan->shares > 1) given.data[OUT] = at->workspace + plan->gemm.workspace_bytes;
  gemm_run(&plan->gemm, &given, &(gemm_source){plan, .pack_b = pack_transposed});
  const char *sum = given.data[OUT];
  for (int64_t share = 1; share < plan->shares; share++, sum = at->data[OUT]) {
    const void *terms[] = {sum,
                           given.data[OUT] + share * plan->weight_elements * staged->type.size};
    plan->simd->maps[staged->type.compute][MAP_ADD](at->data[OUT], terms, plan->weight_elements);
  }
}

static void fold_planes(void *context, int64_t begin, int64_t end, int slot) {
  const kernel_job *job = context;
  const convolution_plan *plan = job->plan;
  const window *shape = &plan->unfolded.shape;
  const char *product = job->at->workspace + plan->gemm.workspace_bytes;
  for (int64_t plane = begin; plane < end; plane += plan->folds.grain) {
    int64_t bytes = plane * plan->staged.type.size;
    plan->simd->windows[plan->staged.type.compute]->fold(
        job->at->data[OUT] + bytes * pixel_count(shape),
        product + bytes * tap_count(shape) * window_count(shape),
        min64(plan->folds.grain, end - plane), shape);
  }
}

static void multiply_and_fold(const staged_plan *staged, const operands *at) {
  const convolution_plan *plan = (const convolution_plan *)staged;
  operands given = factors(at), folded = *at;
  given.data[OUT] = at->workspace + plan->gemm.workspace_bytes;
  for (int64_t pass = 0; pass < plan->passes; pass++) {
    gemm_run(&plan->gemm, &given, NULL);
    pool_run(staged->base.pool, plan->folds, fold_planes, &(kernel_job){plan, &folded});
    given.data[GEMM_B] += plan->pass_grad_bytes;
    folded.data[OUT] += plan->pass_planes * pixel_count(&plan->unfolded.shape) * staged->type.size;
  }
}

/* ---- Planning ------------------------------------------------------------------------------ */

static const int channels_first[] = {1, 0, 2, 3};

/* A loop of the product, from strides in elements. */
static loop along(const convolution_plan *plan, int64_t extent, int64_t out, int64_t a, int64_t b) {
  int size = plan->staged.type.size;
  return (loop){
      extent,
      1,
      {[OUT] = out * size, [GEMM_A] = a * size, [GEMM_B] = b * size, [GEMM_RESIDUAL] = out * size}};
}

static int64_t largest_divisor(int64_t number, int64_t most) {
  int64_t divisor = max64(min64(number, most), 1);
  while (number % divisor != 0) divisor--;
  return divisor;
}

static void plan_unfolding(convolution_plan *plan, const layer *l) {
  int size = plan->staged.type.size;
  int64_t image = l->groups * l->channels * pixel_count(&l->shape);
  plan->unfolded = (unfolding){.shape = l->shape, .image_pitch = image * size, .size = size};
}

/* The weight is staged already. `l->x` is the call's first input, and `l->y` its output. */
static void plan_correlation(convolution_plan *plan, dsdk_device *device, const layer *l) {
  int size = plan->staged.type.size;
  int64_t pixels = pixel_count(&l->shape), windows = window_count(&l->shape);
  int64_t depth = l->channels * tap_count(&l->shape), width = device->simd->panel_bytes / size;
  bool joined = l->images > 1 && windows < (windows % width ? SOME_PANELS : FEW_PANELS) * width;
  int64_t columns = joined ? l->images * windows : windows;
  staged_operand(&plan->staged, 1, l->x, NULL);
  staged_operand(&plan->staged, OUT, l->y, joined ? channels_first : NULL);
  staged_operand(&plan->staged, GEMM_RESIDUAL, l->residual, joined ? channels_first : NULL);
  plan_unfolding(plan, l);
  plan->unfolds = joined || !is_pointwise(&l->shape);
  plan->staged.compute = correlate;

  loop groups =
      along(plan, l->groups, l->filters * columns, l->filters * depth, l->channels * pixels);
  loop images = along(plan, joined ? 1 : l->images, l->groups * l->filters * columns, 0,
                      l->groups * l->channels * pixels);
  gemm_problem problem = {.type = plan->staged.type,
                          .batch = {2, {groups, images}},
                          .rows = along(plan, l->filters, columns, depth, 0),
                          .columns = along(plan, columns, 1, 0, plan->unfolds ? 0 : 1),
                          .depth = along(plan, depth, 0, 1, plan->unfolds ? 0 : pixels),
                          .has_row_bias = l->bias != NULL,
                          .has_addend = l->residual != NULL,
                          .activation = l->activation,
                          .b_is_made = plan->unfolds};
  problem.rows.strides[GEMM_BIAS] = size;
  problem.batch.loops[0].strides[GEMM_BIAS] = l->filters * size;
  gemm_plan(&plan->gemm, device, &problem);
}

/* Each of these returns the bytes of its buffer. */
typedef int64_t planner(convolution_plan *plan, dsdk_device *device, const layer *l);

static int64_t plan_forward(convolution_plan *plan, dsdk_device *device, const layer *l) {
  staged_operand(&plan->staged, 2, l->weight, NULL);
  staged_operand(&plan->staged, GEMM_BIAS, l->bias, NULL);
  plan_correlation(plan, device, l);
  return 0;
}

/* `order` is of the axes group, filter, channel, height and width. */
static void stage_weight(convolution_plan *plan, const layer *l, const int order[5]) {
  const int64_t *extents = l->weight->shape, *steps = l->weight->strides;
  int64_t shape[] = {l->groups, l->filters, extents[1], extents[2], extents[3]};
  int64_t strides[] = {l->groups > 1 ? l->filters * steps[0] : 0, steps[0], steps[1], steps[2],
                       steps[3]};
  dsdk_tensor grouped = {.flags = l->weight->flags,
                         .dtype = l->weight->dtype,
                         .rank = 5,
                         .shape = shape,
                         .strides = strides};
  staged_operand(&plan->staged, 2, &grouped, order);
}

/* With a stride of 1: from each pixel to the windows that hold it. */
static window_axis mirrored(window_axis axis) {
  return (window_axis){.pixels = axis.windows,
                       .windows = axis.pixels,
                       .taps = axis.taps,
                       .stride = 1,
                       .dilation = -axis.dilation,
                       .before = -axis.before};
}

static int64_t plan_folding(convolution_plan *plan, dsdk_device *device, const layer *l) {
  stage_weight(plan, l, (const int[]){0, 2, 3, 4, 1});
  staged_operand(&plan->staged, 1, l->y, NULL);
  staged_operand(&plan->staged, OUT, l->x, NULL);
  plan_unfolding(plan, l);
  plan->staged.compute = multiply_and_fold;

  int size = plan->staged.type.size;
  int64_t windows = window_count(&l->shape), taps = tap_count(&l->shape), rows = l->channels * taps;
  int64_t product = l->groups * rows * windows, grad = l->groups * l->filters * windows;
  int64_t images = largest_divisor(l->images, FOLDED_BYTES / (product * size));
  plan->passes = l->images / images;
  plan->pass_planes = images * l->groups * l->channels;
  plan->pass_grad_bytes = images * grad * size;
  plan->folds = split_work(plan->pass_planes, pixel_count(&l->shape) + taps * windows * FOLD_COST);
  loop groups = along(plan, l->groups, rows * windows, rows * l->filters, l->filters * windows);
  gemm_problem problem = {.type = plan->staged.type,
                          .batch = {2, {groups, along(plan, images, product, 0, grad)}},
                          .rows = along(plan, rows, windows, l->filters, 0),
                          .columns = along(plan, windows, 1, 0, 1),
                          .depth = along(plan, l->filters, 0, 1, windows)};
  gemm_plan(&plan->gemm, device, &problem);
  plan->staged.base.cost += dsdk_element_count(l->x) + l->images * product * FOLD_COST;
  return images * product * size;
}

static int64_t plan_input_grad(convolution_plan *plan, dsdk_device *device, const layer *l) {
  if (l->shape.down.stride > 1 || l->shape.across.stride > 1) return plan_folding(plan, device, l);
  /* The mirrored window visits every pixel, so with few windows it multiplies mostly padding. */
  if (2 * window_count(&l->shape) < pixel_count(&l->shape)) return plan_folding(plan, device, l);
  stage_weight(plan, l, (const int[]){0, 2, 1, 3, 4});
  layer backwards = {.x = l->y,
                     .y = l->x,
                     .shape = {mirrored(l->shape.down), mirrored(l->shape.across)},
                     .images = l->images,
                     .groups = l->groups,
                     .channels = l->filters,
                     .filters = l->channels};
  plan_correlation(plan, device, &backwards);
  return 0;
}

/* A small weight would be one task with a long sum, so the batch is cut into shares. Their number
 * does not depend on the threads, and so neither does the result. */
static int64_t plan_weight_grad(convolution_plan *plan, dsdk_device *device, const layer *l) {
  staged_operand(&plan->staged, 1, l->x, NULL);
  staged_operand(&plan->staged, 2, l->y, channels_first);
  staged_operand(&plan->staged, OUT, l->weight, NULL);
  plan_unfolding(plan, l);
  plan->staged.compute = sum_weight_grad;

  int64_t terms = l->images * window_count(&l->shape),
          planes = l->channels * pixel_count(&l->shape);
  int64_t columns = l->channels * tap_count(&l->shape);
  plan->weight_elements = dsdk_element_count(l->weight);
  int64_t most = min64(PARTIAL_ELEMENTS / plan->weight_elements, terms / SHORTEST_SHARE);
  plan->shares = largest_divisor(l->images, min64(most, MOST_SHARES));
  loop groups = along(plan, l->groups, l->filters * columns, l->filters * terms, planes);
  loop shares = along(plan, plan->shares, plan->weight_elements, terms / plan->shares,
                      l->images / plan->shares * l->groups * planes);
  gemm_problem problem = {.type = plan->staged.type,
                          .batch = {2, {groups, shares}},
                          .rows = along(plan, l->filters, columns, terms, 0),
                          .columns = along(plan, columns, 1, 0, 0),
                          .depth = along(plan, terms / plan->shares, 0, 1, 0),
                          .b_is_made = true};
  gemm_plan(&plan->gemm, device, &problem);
  return plan->shares > 1 ? plan->shares * plan->weight_elements * plan->staged.type.size : 0;
}

typedef struct {
  int x, weight, y; /* their positions in the call */
  planner *plan;
  band_op depthwise;
} convolution_op;

static dsdk_status prepare_convolution(dsdk_device *device, const dsdk_call *call,
                                       dsdk_prepared *prepared, dsdk_sink *sink) {
  const convolution_op *op = call->kernel_data;
  const dsdk_tensor *tensors[MAX_OPERANDS];
  list_operands(call, tensors);
  layer l = {.x = tensors[op->x],
             .weight = tensors[op->weight],
             .y = tensors[op->y],
             .bias = tensors[GEMM_BIAS],
             .residual = tensors[GEMM_RESIDUAL]};
  l.shape = window_of(call, l.x, l.y, l.weight->shape + 2);
  l.images = l.x->shape[0];
  l.groups = find_attribute(call, "groups")->int_value;
  l.channels = l.weight->shape[1];
  l.filters = l.weight->shape[0] / l.groups;
  if (l.groups > 1 && l.channels == 1 && l.filters == 1) {
    return prepare_planes(device, call, op->depthwise, &l.shape, prepared, sink);
  }
  if (op->y == OUT && suits_channels_last(call)) {
    return prepare_channels_last(device, call, &l.shape, prepared, sink);
  }

  convolution_plan plan = {.simd = device->simd, .passes = 1};
  TRY(staged_begin(&plan.staged, device, call, sink));
  TRY(find_activation(device->simd, call, plan.staged.type.compute, &l.activation, sink));
  int64_t buffer_bytes = op->plan(&plan, device, &l);
  return staged_publish(&plan.staged, sizeof plan, plan.passes * plan.gemm.cost,
                        plan.gemm.workspace_bytes + buffer_bytes, device, call, prepared, sink);
}

static const convolution_op forward = {.x = 1, .weight = 2, .y = OUT, plan_forward, BAND_FILTER};
static const convolution_op input_grad = {
    .x = OUT, .weight = 2, .y = 1, plan_input_grad, BAND_FILTER_INPUT_GRAD};
static const convolution_op weight_grad = {
    .x = 1, .weight = OUT, .y = 2, plan_weight_grad, BAND_FILTER_WEIGHT_GRAD};

const dsdk_kernel convolution_kernels[] = {
    IMAGE_KERNEL("conv2d", prepare_convolution, &forward),
    IMAGE_KERNEL("fused_conv2d", prepare_convolution, &forward),
    KERNEL("conv2d_input_grad", prepare_convolution, &input_grad),
    KERNEL("conv2d_weight_grad", prepare_convolution, &weight_grad),
    {0},
};
