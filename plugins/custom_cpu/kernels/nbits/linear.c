/* linear_nbits and gated_feed_forward_nbits. The rows pass a band at a time, which bounds the
 * workspace and keeps it in the cache. */
#include "kernels/activation.h"
#include "kernels/nbits/product.h"
#include "kernels/registry.h"

enum { X = 1, WEIGHT, SCALES, ZERO_POINTS, BIAS, RESIDUAL };
enum { GATE = 2, UP = 5, DOWN = 8, GATED_RESIDUAL = 11 }; /* each matrix is three operands */

#define TALLEST_BAND 528

typedef struct {
  dsdk_executable base;
  int64_t rows;
  nbits_product gated, last; /* only the feed-forward layer has the first */
  int64_t hidden_at;
} linear_plan;

static void skip_rows(operands *at, const matrix_operand *operand, int64_t rows) {
  if (operand->present) at->data[operand->position] += rows * operand->row_stride;
}

static dsdk_status run_bands(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  const linear_plan *plan = (const linear_plan *)base;
  const nbits_product *gated = &plan->gated, *last = &plan->last;
  for (int64_t row = 0; row < plan->rows; row += last->rows) {
    int64_t rows = min64(last->rows, plan->rows - row);
    operands band = *at;
    skip_rows(&band, gated->activation ? &gated->x : &last->x, row);
    skip_rows(&band, &last->out, row);
    skip_rows(&band, &last->residual, row);
    if (gated->activation) {
      operands inward = band;
      inward.data[OUT] = band.data[X] = at->workspace + plan->hidden_at;
      nbits_run(gated, base->pool, &inward, rows);
    }
    nbits_run(last, base->pool, &band, rows);
  }
  return DSDK_OK;
}

/* All of a product but its addends. */
static dsdk_status describe(const simd_path *simd, const dsdk_call *call, const dsdk_tensor *out,
                            const dsdk_tensor *x, int weight, nbits_product *self,
                            dsdk_sink *sink) {
  int64_t rows = x->shape[0];
  self->rows = divide_up(rows, max64(divide_up(rows, TALLEST_BAND), 1));
  self->may_round = find_attribute(call, "input_bits")->int_value == 8;
  TRY(describe_floats(simd, x, X, &self->x, sink));
  TRY(describe_floats(simd, out, OUT, &self->out, sink));
  return describe_nbits(simd, call, weight, weight + 1, &self->weight, sink);
}

static dsdk_status describe_addend(const simd_path *simd, const dsdk_call *call, int position,
                                   matrix_operand *operand, dsdk_sink *sink) {
  return describe_floats(simd, operand_of(call, position), position, operand, sink);
}

static dsdk_status prepare_linear(dsdk_device *device, const dsdk_call *call,
                                  dsdk_prepared *prepared, dsdk_sink *sink) {
  const simd_path *simd = device->simd;
  const dsdk_tensor *out = operand_of(call, OUT);
  linear_plan plan = {.rows = out->shape[0]};
  nbits_product *last = &plan.last;
  TRY(describe(simd, call, out, operand_of(call, X), WEIGHT, last, sink));
  TRY(describe_addend(simd, call, BIAS, &last->bias, sink));
  TRY(describe_addend(simd, call, RESIDUAL, &last->residual, sink));
  nbits_plan(last, device);
  plan.base = (dsdk_executable){.run = run_bands, .cost = last->cost};
  return kernel_publish(device, call, &plan.base, sizeof plan, last->workspace_bytes, prepared,
                        sink);
}

static dsdk_status prepare_gated(dsdk_device *device, const dsdk_call *call,
                                 dsdk_prepared *prepared, dsdk_sink *sink) {
  const simd_path *simd = device->simd;
  const dsdk_tensor *out = operand_of(call, OUT);
  int64_t width = operand_of(call, UP)->shape[0];
  int64_t pitch = spread_pitch(width * (int64_t)sizeof(float));
  dsdk_tensor hidden = {.dtype = {.code = DSDK_FLOAT, .bits = 32, .lanes = 1},
                        .rank = 2,
                        .shape = (const int64_t[]){out->shape[0], width},
                        .strides = (const int64_t[]){pitch / (int64_t)sizeof(float), 1}};
  linear_plan plan = {.rows = out->shape[0]};
  nbits_product *gated = &plan.gated, *last = &plan.last;
  TRY(describe(simd, call, &hidden, operand_of(call, X), UP, gated, sink));
  TRY(describe_nbits(simd, call, GATE, GATE + 1, &gated->gate, sink));
  TRY(find_activation(simd, call, TYPE_FLOAT32, &gated->activation, sink));
  TRY(describe(simd, call, out, &hidden, DOWN, last, sink));
  TRY(describe_addend(simd, call, GATED_RESIDUAL, &last->residual, sink));
  nbits_plan(gated, device);
  nbits_plan(last, device);
  plan.hidden_at = max64(gated->workspace_bytes, last->workspace_bytes);
  plan.base = (dsdk_executable){.run = run_bands, .cost = gated->cost + last->cost};
  return kernel_publish(device, call, &plan.base, sizeof plan, plan.hidden_at + last->rows * pitch,
                        prepared, sink);
}

const dsdk_kernel nbits_linear_kernels[] = {
    KERNEL("linear_nbits", prepare_linear, NULL),
    KERNEL("gated_feed_forward_nbits", prepare_gated, NULL),
    {0},
};
