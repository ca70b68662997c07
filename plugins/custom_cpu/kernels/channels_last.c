/* The convolution is a product with a row for each window and a column for each filter. A window's
 * terms are every channel of one tap and then of the next, so most lie in long runs in the image,
 * and are read where they are. The weight is the right factor, which a constant packs once. */
#include "kernels/channels_last.h"

#include "kernels/activation.h"
#include "kernels/gemm.h"
#include "kernels/staged.h"

#define FEWEST_FILTERS 8 /* below this, vectors are fuller if they run along the windows */
#define SHORTEST_PASS (BLOCK_DEPTH / 4) /* that repays a pass over the output */

typedef struct {
  staged_plan staged;
  window shape;
  int64_t channels, size;
  gemm gemm;
} convolution_plan;

static const char zeros[BLOCK_DEPTH * sizeof(double)];

/* A place among a window's terms. */
typedef struct {
  int64_t down, across, byte; /* the last within the pixel */
} term;

/* Returns `bytes` of one window's terms: where they are if they are one run, else in `buffer`. */
static inline const char *find_window(const window *shape, int64_t pixel_bytes, const char *images,
                                      window_position at, term next, int64_t bytes, char *buffer) {
  const window_axis *across = &shape->across;
  for (int64_t done = 0; done < bytes; next.byte = 0) {
    const char *line = line_under(shape, pixel_bytes, images, at, next.down), *from = zeros;
    int64_t x = pixel_under(across, at.across, next.across), taps = across->taps - next.across;
    if (line && is_inside(across, x)) {
      from = line + x * pixel_bytes + next.byte;
      taps = across->dilation == 1 ? min64(taps, across->pixels - x) : 1;
    } else if (line) {
      taps = 1;
    }
    int64_t run = min64(taps * pixel_bytes - next.byte, bytes - done);
    if (run == bytes) return from;
    memcpy(buffer + done, from, (size_t)run);
    done += run;
    if ((next.across += taps) == across->taps) next.across = 0, next.down++;
  }
  return buffer;
}

static void find_windows(const void *context, const char *images, int64_t k, int64_t depth,
                         int64_t row, int64_t count, const char *rows[], char *buffer) {
  const convolution_plan *plan = context;
  const window shape = plan->shape; /* a copy, which stores to the buffer cannot change */
  int64_t tap = k / plan->channels, bytes = depth * plan->size;
  int64_t pixel_bytes = plan->channels * plan->size;
  term first = {tap / shape.across.taps, tap % shape.across.taps, k % plan->channels * plan->size};
  if (depth == plan->gemm.depth.extent && shape.down.taps > 1) { /* whole windows: never one run */
    window_rows matrix = {shape, images, pixel_bytes, pixel_bytes, 0};
    plan->staged.device->simd->gather_windows(&(tile){buffer, bytes, 1}, &matrix, row, count);
    for (int64_t i = 0; i < count; i++) rows[i] = buffer + i * bytes;
    return;
  }
  window_position at = position_of(&shape, row);
  for (int64_t i = 0; i < count; i++, advance_window(&at, &shape)) {
    rows[i] = find_window(&shape, pixel_bytes, images, at, first, bytes, buffer);
    if (rows[i] == buffer) buffer += bytes;
  }
}

static void convolve(const staged_plan *staged, const operands *at) {
  const convolution_plan *plan = (const convolution_plan *)staged;
  gemm_run(&plan->gemm, at, &(gemm_source){plan, .find_a = find_windows});
}

/* A pass that stays within a row of taps, or better within one tap, copies the fewest windows. */
static int64_t terms_per_pass(const window *shape, int64_t channels) {
  int64_t pieces = divide_up(channels, BLOCK_DEPTH), row = shape->across.taps * channels;
  if (shape->across.dilation == 1 && row <= BLOCK_DEPTH) return row >= SHORTEST_PASS ? row : 0;
  return channels >= SHORTEST_PASS && channels % pieces == 0 ? channels / pieces : 0;
}

bool suits_channels_last(const dsdk_call *call) {
  const dsdk_tensor *x = call->inputs[0], *weight = call->inputs[1], *y = call->outputs[0];
  if (x->shape[1] != weight->shape[1] || weight->shape[0] < FEWEST_FILTERS) return false;
  if (is_empty(x) || is_empty(weight)) return false;
  /* Any other weight is packed on every call, so both images must spare a transposition. */
  return is_constant(weight) ? has_channels_last(x) || has_channels_last(y)
                             : has_channels_last(x) && has_channels_last(y);
}

dsdk_status prepare_channels_last(dsdk_device *device, const dsdk_call *call, const window *shape,
                                  dsdk_prepared *prepared, dsdk_sink *sink) {
  const dsdk_tensor *x = operand_of(call, GEMM_A), *weight = operand_of(call, GEMM_B);
  const dsdk_tensor *bias = operand_of(call, GEMM_BIAS);
  const dsdk_tensor *residual = operand_of(call, GEMM_RESIDUAL);
  convolution_plan plan = {.shape = *shape, .channels = x->shape[1]};
  TRY(staged_begin(&plan.staged, device, call, sink));
  plan.staged.compute = convolve;
  staged_operand(&plan.staged, GEMM_A, x, channels_last_order);
  staged_operand(&plan.staged, GEMM_BIAS, bias, NULL);
  staged_operand(&plan.staged, GEMM_RESIDUAL, residual, channels_last_order);
  staged_operand(&plan.staged, OUT, call->outputs[0], channels_last_order);

  int64_t size = plan.size = plan.staged.type.size, filters = weight->shape[0];
  right_factor b = {.type = plan.staged.stored,
                    .down = {weight->shape[2], byte_stride(weight, 2)},
                    .across = {weight->shape[3], byte_stride(weight, 3)},
                    .channels = {weight->shape[1], byte_stride(weight, 1)},
                    .columns = {filters, byte_stride(weight, 0)}};
  bool unfolds = !is_pointwise(shape);
  gemm_problem problem = {.type = plan.staged.type,
                          .rows = {x->shape[0] * window_count(shape),
                                   1,
                                   {[OUT] = filters * size,
                                    [GEMM_A] = unfolds ? 0 : plan.channels * size,
                                    [GEMM_RESIDUAL] = filters * size}},
                          .columns = {filters,
                                      1,
                                      {[OUT] = size,
                                       [GEMM_B] = b.columns.stride,
                                       [GEMM_BIAS] = size,
                                       [GEMM_RESIDUAL] = size}},
                          .depth = {factor_terms(&b), 1, {[GEMM_A] = unfolds ? 0 : size}},
                          .has_bias = bias != NULL,
                          .has_addend = residual != NULL,
                          .b_is_constant = is_constant(weight),
                          .a_is_made = unfolds,
                          .b = &b,
                          .depth_step = terms_per_pass(shape, plan.channels)};
  TRY(find_activation(device->simd, call, problem.type.compute, &problem.activation, sink));
  gemm_plan(&plan.gemm, device, &problem);
  return staged_publish(&plan.staged, sizeof plan, plan.gemm.cost, plan.gemm.workspace_bytes,
                        device, call, prepared, sink);
}
