/* Describes a call of attention or grouped_attention, and chooses its blocks. */
#include "kernels/attention.h"
#include "kernels/registry.h"

#define FEWEST_SHARED_ROWS (4 * STRIP_ROWS)
#define KEY_BLOCK 256
#define FEW_ROWS (2 * THIN_ROWS) /* up to so many, packing costs more than it saves */
#define DEEPEST 1024             /* beyond this a block of keys outgrows the L2 cache */
#define WEIGHT_COST 4
#define ENOUGH_TASKS 48 /* for any number of threads, on which no result may depend */

/* The caller has set the extents and strides of all loops. */
static void choose_blocks(attention_plan *plan, int threads) {
  loop *queries = &plan->blocks.loops[0], *heads = &plan->blocks.loops[1];
  cut(&plan->keys, divide_up(plan->keys.extent, KEY_BLOCK), panel_columns(plan->simd, &plan->type));
  cut(heads, divide_up(heads->extent, MOST_ROWS / STRIP_ROWS), 1);
  queries->step = max64(queries->extent, 1);
  int64_t tasks = max64(nest_iterations(&plan->blocks), 1), rows = queries->extent * heads->step;
  /* With a window, a block's first key depends on its queries, and the rounding on that. */
  int64_t wanted = plan->window ? 1 : divide_up(threads, tasks);
  int64_t tallest = MOST_ROWS / STRIP_ROWS / heads->step * STRIP_ROWS;
  cut(queries, max64(divide_up(queries->extent, tallest), min64(wanted, rows / FEWEST_SHARED_ROWS)),
      STRIP_ROWS);
  plan->rows = min64(queries->step, queries->extent) * heads->step;
  plan->most_pieces = rows < FEWEST_SHARED_ROWS ? divide_up(ENOUGH_TASKS, tasks) : 1;
  plan->most_pieces = min64(plan->most_pieces, max64(plan->keys.extent / SHORTEST_PIECE, 1));

  const thin_routines *thin = &plan->simd->thin[plan->type.stored];
  if (rows <= FEW_ROWS && plan->depth.strides[KEY] == plan->type.size) plan->dots = thin->dots;
  if (rows <= FEW_ROWS && plan->width.strides[VALUE] == plan->type.size) plan->sweep = thin->sweep;
  plan->strip_rows = plan->dots && plan->sweep ? FEW_ROWS : STRIP_ROWS;
}

/* Returns the bytes of the workspace. */
static int64_t plan_buffers(attention_plan *plan, int threads) {
  int64_t size = plan->type.compute_size, panel = panel_columns(plan->simd, &plan->type);
  int64_t keys = plan->keys.step, depth = plan->depth.extent, width = plan->width.extent;
  reserve(&plan->totals_bytes, plan->rows * (int64_t)sizeof(softmax_state));
  plan->sums_at = reserve(&plan->totals_bytes, plan->rows * width * size);

  int64_t *used = &plan->slot_bytes;
  plan->queries_at = reserve(used, plan->rows * depth * size);
  plan->keys_at = reserve(used, plan->dots ? 0 : depth * keys * size);
  plan->values_at = reserve(used, plan->sweep ? 0 : keys * round_up(width, panel) * size);
  plan->scores_at = reserve(used, plan->strip_rows * keys * size);
  plan->mask_at = reserve(used, plan->has_mask ? keys * size : 0);
  plan->residual_at = reserve(used, plan->has_residual ? plan->rows * width * size : 0);
  plan->totals_at = reserve(used, plan->totals_bytes);

  int64_t tasks = nest_iterations(&plan->blocks) * plan->most_pieces;
  plan->pieces_at = min64(threads, tasks) * plan->slot_bytes;
  return plan->pieces_at + (plan->most_pieces > 1 ? tasks * plan->totals_bytes : 0);
}

/* The caller has set `run`, the loops and the attributes. */
static dsdk_status publish(dsdk_device *device, const dsdk_call *call, attention_plan *plan,
                           dsdk_prepared *prepared, dsdk_sink *sink) {
  const dsdk_tensor *out = call->outputs[0];
  plan->simd = device->simd;
  TRY(format_for_arithmetic(plan->simd, out, &plan->type, sink));
  plan->routines = plan->simd->attentions[plan->type.compute];
  if (!plan->routines) return unsupported_dtype(out, sink);
  if (max64(plan->depth.extent, plan->width.extent) > DEEPEST) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "a head has more than %d features", DEEPEST);
  }
  choose_blocks(plan, pool_threads(device->pool));
  int64_t workspace_bytes = plan_buffers(plan, pool_threads(device->pool));
  plan->key_cost =
      product_cost(plan->rows, plan->depth.extent + plan->width.extent) + plan->rows * WEIGHT_COST;
  plan->base.cost = nest_iterations(&plan->blocks) * max64(plan->keys.extent, 1) * plan->key_cost;
  return kernel_publish(device, call, &plan->base, sizeof *plan, workspace_bytes, prepared, sink);
}

static dsdk_status prepare_attention(dsdk_device *device, const dsdk_call *call,
                                     dsdk_prepared *prepared, dsdk_sink *sink) {
  const dsdk_tensor *t[MAX_OPERANDS];
  list_operands(call, t);
  uint32_t row = t[OUT]->rank - 2, column = row + 1;
  loop_nest batch = nest_over(t, RESIDUAL + 1, OUT, ~(only_axis(row) | only_axis(column)));
  loop queries = loop_along(t, RESIDUAL + 1, OUT, row);
  queries.strides[KEY] = queries.strides[VALUE] = 0;
  attention_plan plan = {.base.run = run_attention,
                         .scale = call->attributes[0]->float_value,
                         .causal = call->attributes[1]->int_value != 0,
                         .has_mask = t[MASK] != NULL,
                         .has_residual = t[RESIDUAL] != NULL,
                         .blocks = {2 + batch.depth, {queries, {.extent = 1}}},
                         .keys = loop_along(t, RESIDUAL + 1, KEY, row),
                         .depth = loop_along(t, RESIDUAL + 1, QUERY, column),
                         .width = loop_along(t, RESIDUAL + 1, OUT, column)};
  plan.keys.strides[MASK] = byte_stride(t[MASK], column);
  memcpy(&plan.blocks.loops[2], batch.loops, batch.depth * sizeof(loop));
  return publish(device, call, &plan, prepared, sink);
}

/* ---- grouped_attention --------------------------------------------------------------------- */

/* The call has its lengths and its mask in each other's places. */
static dsdk_status run_grouped(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  operands given = *at;
  operands_move(&given, MASK, at, LENGTHS);
  operands_move(&given, LENGTHS, at, MASK);
  return run_attention(base, &given, sink);
}

/* `axes` has each operand's letters, such as "bqhd". Those that lack `letter` stand still. */
static loop loop_named(const dsdk_tensor *const t[], const char *const axes[], char letter) {
  loop along = {.step = 1};
  for (int i = 0; i < MAX_OPERANDS; i++) {
    const char *found = strchr(axes[i], letter);
    if (!found || !t[i]) continue;
    along.extent = t[i]->shape[found - axes[i]];
    along.strides[i] = byte_stride(t[i], (uint32_t)(found - axes[i]));
  }
  return along;
}

static dsdk_status prepare_grouped(dsdk_device *device, const dsdk_call *call,
                                   dsdk_prepared *prepared, dsdk_sink *sink) {
  static const char *const axes[MAX_OPERANDS] = {
      [OUT] = "bqhe",  [QUERY] = "bqhd", [KEY] = "bgkd", [VALUE] = "bgke",
      [MASK] = "bhqk", [LENGTHS] = "b",  [SINKS] = "h"};
  const dsdk_tensor *t[MAX_OPERANDS];
  list_operands(call, t);
  t[MASK] = operand_of(call, LENGTHS);
  t[LENGTHS] = operand_of(call, MASK);
  loop heads = loop_named(t, axes, 'h'), groups = loop_named(t, axes, 'g');
  heads.extent /= groups.extent;
  for (int i = 0; i < MAX_OPERANDS; i++) groups.strides[i] += heads.extent * heads.strides[i];
  attention_plan plan = {
      .base.run = run_grouped,
      .is_grouped = true,
      .scale = call->attributes[0]->float_value,
      .causal = call->attributes[1]->int_value != 0,
      .window = call->attributes[2]->int_value,
      .softcap = call->attributes[3]->float_value,
      .has_mask = t[MASK] != NULL,
      .has_lengths = t[LENGTHS] != NULL,
      .has_sinks = t[SINKS] != NULL,
      .blocks = {4, {loop_named(t, axes, 'q'), heads, groups, loop_named(t, axes, 'b')}},
      .keys = loop_named(t, axes, 'k'),
      .depth = loop_named(t, axes, 'd'),
      .width = loop_named(t, axes, 'e')};
  return publish(device, call, &plan, prepared, sink);
}

const dsdk_kernel attention_kernels[] = {
    KERNEL("attention", prepare_attention, NULL),
    KERNEL("grouped_attention", prepare_grouped, NULL),
    {0},
};
