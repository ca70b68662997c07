/* attention, without ever holding the whole matrix of scores.
 *
 * A task takes a block of one head's queries past the keys, a block at a time. Each query keeps
 * the largest score so far, the sum of its weights relative to that, and the weighted sum of
 * values. When a larger score arrives, both sums are scaled down to match. */
#include <math.h>

#include "kernels/panels.h"
#include "kernels/registry.h"
#include "runtime/host.h"

enum { QUERY = 1, KEY, VALUE, MASK, RESIDUAL };

#define QUERY_BLOCK (24 * STRIP_ROWS) /* each block of queries packs the keys and values again */
#define FEWEST_SHARED_QUERIES (4 * STRIP_ROWS)
#define KEY_BLOCK 256
#define FEW_QUERIES 3 /* up to so many, packing costs more than it saves */
#define DEEPEST 1024  /* beyond this a block of keys outgrows the L2 cache */
#define WEIGHT_COST 4

typedef struct {
  dsdk_executable base;
  const simd_path *simd;
  const product_routines *products;
  const attention_routines *routines;
  format type;
  double scale;
  bool causal, has_mask, has_residual;
  bool packs_keys, packs_values, stages_mask;

  loop_nest blocks; /* the queries, and then the batch */
  loop keys, depth, width;
  work_split work;
  /* Where each buffer lies in a thread's share of the workspace. */
  int64_t queries_at, keys_at, values_at, scores_at, mask_at, sums_at, residual_at, slot_bytes;
} attention_plan;

/* ---- Running ------------------------------------------------------------------------------- */

typedef struct {
  int64_t first, count;  /* of the queries */
  tile key, value, mask; /* the keys are the columns of `key` */
  char *scratch;
  softmax_state states[QUERY_BLOCK];
} task;

/* Turns a strip's scores into weights, which are zero for keys that a query must not see. */
static void weigh_strip(const attention_plan *plan, task *self, int64_t row, int64_t first_key,
                        const product *scores) {
  int64_t size = plan->type.compute_size, width = plan->width.extent;
  tile mask = tile_from(self->mask, row, first_key);
  if (plan->stages_mask) {
    char *staged = self->scratch + plan->mask_at;
    int64_t rows = mask.row_stride ? scores->rows : 1;
    tile_load(&plan->type, &mask, rows, scores->columns, staged, scores->c_pitch);
    mask = (tile){.data = staged, .row_stride = mask.row_stride ? scores->c_pitch : 0};
  }
  for (int64_t i = 0; i < scores->rows; i++) {
    char *line = scores->c + i * scores->c_pitch;
    int64_t seen = scores->columns;
    if (plan->causal) {
      seen = max64(min64(seen, self->first + row + i + 1 - first_key), 0);
      memset(line + seen * size, 0, (size_t)((scores->columns - seen) * size));
    }
    const char *added = plan->has_mask ? mask.data + i * mask.row_stride : NULL;
    double shrink = plan->routines->weigh(line, added, seen, plan->scale, &self->states[row + i]);
    if (first_key > 0 && shrink != 1) {
      plan->routines->scale(self->scratch + plan->sums_at + (row + i) * width * size, width,
                            shrink);
    }
  }
}

static void attend_to_block(const attention_plan *plan, task *self, int64_t first_key,
                            int64_t keys) {
  const simd_path *simd = plan->simd;
  int64_t size = plan->type.compute_size, depth = plan->depth.extent, width = plan->width.extent;
  tile key = tile_from(self->key, 0, first_key), value = tile_from(self->value, first_key, 0);
  product scores = {.depth = depth,
                    .a_pitch = depth * size,
                    .b = key.data,
                    .b_pitch = key.column_stride,
                    .c = self->scratch + plan->scores_at,
                    .c_pitch = plan->keys.step * size};
  product sums = {.columns = width,
                  .a = scores.c,
                  .a_pitch = scores.c_pitch,
                  .b = value.data,
                  .b_pitch = value.row_stride,
                  .panel_pitch = simd->panel_bytes,
                  .c_pitch = width * size,
                  .addend_pitch = width * size};
  if (plan->packs_keys) {
    panels_pack(simd, &plan->type, key, depth, keys, self->scratch + plan->keys_at);
    read_from_panels(&scores, simd, self->scratch + plan->keys_at, depth);
  }
  if (plan->packs_values) {
    panels_pack(simd, &plan->type, value, keys, width, self->scratch + plan->values_at);
    read_from_panels(&sums, simd, self->scratch + plan->values_at, keys);
  }
  scores.ahead.address = sums.ahead.address = (uintptr_t)scores.c; /* nothing to fetch */
  for (int64_t row = 0; row < self->count; row += STRIP_ROWS) {
    scores.rows = sums.rows = min64(STRIP_ROWS, self->count - row);
    int64_t seen = plan->causal ? min64(keys, self->first + row + sums.rows - first_key) : keys;
    if (seen <= 0) continue;
    scores.columns = sums.depth = seen;
    scores.a = self->scratch + plan->queries_at + row * scores.a_pitch;
    (plan->packs_keys ? plan->products->strip : plan->products->dots)(&scores);
    weigh_strip(plan, self, row, first_key, &scores);
    sums.c = self->scratch + plan->sums_at + row * sums.c_pitch;
    sums.addend = first_key > 0 ? sums.c : NULL;
    plan->products->strip(&sums);
  }
}

/* Divides each query's sum of values by its sum of weights, and adds the residual. */
static void finish(const attention_plan *plan, const task *self, tile residual, tile out) {
  int64_t width = plan->width.extent, pitch = width * plan->type.compute_size;
  char *sums = self->scratch + plan->sums_at;
  if (plan->keys.extent == 0) memset(sums, 0, (size_t)(self->count * pitch));
  for (int64_t row = 0; plan->keys.extent > 0 && row < self->count; row++) {
    plan->routines->scale(sums + row * pitch, width, 1 / self->states[row].total);
  }
  if (plan->has_residual) {
    char *staged = self->scratch + plan->residual_at;
    const void *terms[] = {sums, tile_read(&plan->type, residual, self->count, width, staged)};
    plan->simd->maps[plan->type.compute][MAP_ADD](sums, terms, self->count * width);
  }
  tile_store(&plan->type, &out, self->count, width, sums, pitch);
}

static void attend(void *context, int64_t begin, int64_t end, int slot) {
  const kernel_job *job = context;
  const attention_plan *plan = job->plan;
  const loop *queries = &plan->blocks.loops[0], *keys = &plan->keys;
  task self;
  self.scratch = job->at->workspace + slot * plan->slot_bytes;
  cursor at;
  cursor_seek(&at, &plan->blocks, begin);
  for (int64_t i = begin; i < end; i++, cursor_next(&at, &plan->blocks)) {
    char *data[RESIDUAL + 1];
    for (int j = OUT; j <= RESIDUAL; j++) data[j] = job->at->data[j] + at.offsets[j];
    self.first = at.indices[0];
    self.count = cursor_span(&at, &plan->blocks, 0);
    self.key = tile_of(data[KEY], &plan->depth, keys, KEY);
    self.value = tile_of(data[VALUE], keys, &plan->width, VALUE);
    self.mask = tile_of(data[MASK], queries, keys, MASK);
    for (int64_t row = 0; row < self.count; row++) self.states[row] = (softmax_state){-INFINITY, 0};

    tile query = tile_of(data[QUERY], queries, &plan->depth, QUERY);
    tile_load(&plan->type, &query, self.count, plan->depth.extent, self.scratch + plan->queries_at,
              plan->depth.extent * plan->type.compute_size);
    int64_t seen = plan->causal ? min64(keys->extent, self.first + self.count) : keys->extent;
    for (int64_t key = 0; key < seen; key += keys->step) {
      attend_to_block(plan, &self, key, min64(keys->step, seen - key));
    }
    finish(plan, &self, tile_of(data[RESIDUAL], queries, &plan->width, RESIDUAL),
           tile_of(data[OUT], queries, &plan->width, OUT));
  }
}

static dsdk_status run_attention(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  (void)sink;
  const attention_plan *plan = (const attention_plan *)base;
  pool_run(base->pool, plan->work, attend, &(kernel_job){plan, at});
  return DSDK_OK;
}

/* ---- Planning ------------------------------------------------------------------------------ */

static void plan_loops(attention_plan *plan, const dsdk_tensor *const t[], int threads) {
  uint32_t row = t[OUT]->rank - 2, column = row + 1;
  loop queries = loop_along(t, RESIDUAL + 1, OUT, row);
  queries.strides[KEY] = queries.strides[VALUE] = 0;
  plan->depth = loop_along(t, RESIDUAL + 1, QUERY, column);
  plan->width = loop_along(t, RESIDUAL + 1, OUT, column);
  plan->keys = loop_along(t, RESIDUAL + 1, KEY, row);
  plan->keys.strides[MASK] = byte_stride(t[MASK], column);
  cut(&plan->keys, divide_up(plan->keys.extent, KEY_BLOCK), panel_columns(plan->simd, &plan->type));

  loop_nest batch = nest_over(t, RESIDUAL + 1, OUT, ~(only_axis(row) | only_axis(column)));
  int64_t heads = max64(nest_iterations(&batch), 1);
  int64_t shared = min64(divide_up(threads, heads), queries.extent / FEWEST_SHARED_QUERIES);
  cut(&queries, max64(divide_up(queries.extent, QUERY_BLOCK), shared), STRIP_ROWS);
  plan->blocks = (loop_nest){.depth = 1 + batch.depth, .loops = {queries}};
  memcpy(&plan->blocks.loops[1], batch.loops, batch.depth * sizeof(loop));
}

static void plan_buffers(attention_plan *plan) {
  const format *type = &plan->type;
  const loop *queries = &plan->blocks.loops[0];
  int64_t size = type->compute_size, panel = panel_columns(plan->simd, type);
  int64_t keys = plan->keys.step, depth = plan->depth.extent, width = plan->width.extent;
  bool few = queries->extent <= FEW_QUERIES;
  plan->packs_keys = !few || !is_dense(type, &plan->depth, KEY);
  plan->packs_values = !few || !is_dense(type, &plan->width, VALUE) || width % panel != 0;
  plan->stages_mask = plan->has_mask && !is_dense(type, &plan->keys, MASK);

  int64_t *used = &plan->slot_bytes;
  plan->queries_at = reserve(used, queries->step * depth * size);
  plan->keys_at = reserve(used, plan->packs_keys ? depth * keys * size : 0);
  plan->values_at = reserve(used, plan->packs_values ? keys * round_up(width, panel) * size : 0);
  plan->scores_at = reserve(used, STRIP_ROWS * keys * size);
  plan->mask_at = reserve(used, plan->stages_mask ? STRIP_ROWS * keys * size : 0);
  plan->sums_at = reserve(used, queries->step * width * size);
  plan->residual_at = reserve(used, plan->has_residual ? queries->step * width * size : 0);
}

static dsdk_status prepare_attention(dsdk_device *device, const dsdk_call *call,
                                     dsdk_prepared *prepared, dsdk_sink *sink) {
  const dsdk_tensor *tensors[MAX_OPERANDS];
  list_operands(call, tensors);
  attention_plan plan = {.simd = device->simd,
                         .scale = call->attributes[0]->float_value,
                         .causal = call->attributes[1]->int_value != 0,
                         .has_mask = tensors[MASK] != NULL,
                         .has_residual = tensors[RESIDUAL] != NULL};
  dsdk_status status = format_for_arithmetic(device->simd, tensors[OUT], &plan.type, sink);
  if (status != DSDK_OK) return status;
  plan.products = device->simd->products[plan.type.compute];
  plan.routines = device->simd->attentions[plan.type.compute];
  if (!plan.routines) return unsupported_dtype(tensors[OUT], sink);
  plan_loops(&plan, tensors, pool_threads(device->pool));
  if (max64(plan.depth.extent, plan.width.extent) > DEEPEST) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "a head has more than %d features", DEEPEST);
  }
  plan_buffers(&plan);

  int64_t queries = min64(plan.blocks.loops[0].step, plan.blocks.loops[0].extent);
  int64_t key_cost = product_cost(queries, plan.depth.extent + plan.width.extent);
  int64_t task_cost = max64(plan.keys.extent, 1) * (key_cost + queries * WEIGHT_COST);
  plan.work = split_work(nest_iterations(&plan.blocks), task_cost);
  plan.base = (dsdk_executable){.run = run_attention, .cost = plan.work.count * task_cost};
  return kernel_publish(device, call, &plan.base, sizeof plan,
                        plan.slot_bytes * pool_slots(device->pool, plan.work), prepared, sink);
}

const dsdk_kernel attention_kernels[] = {
    KERNEL("attention", prepare_attention, NULL),
    {0},
};
