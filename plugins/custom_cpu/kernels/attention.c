/* Runs the tasks of attention. */
#include "kernels/attention.h"

#include <math.h>

typedef struct {
  const attention_plan *plan;
  const operands *at;
  int64_t blocks, pieces; /* the keys of each block are cut into so many pieces */
} attention_job;

/* Some keys. */
typedef struct {
  int64_t first, end;
} span;

/* Row r is head r % heads of query r / heads. */
typedef struct {
  const attention_plan *plan;
  char *data[MAX_OPERANDS]; /* from the first row on */
  int64_t queries, heads, rows;
  int64_t length;   /* the keys that exist */
  int64_t position; /* of the first query among them */
  char *scratch;
  softmax_state *states;
  char *sums;
} task;

static int64_t sums_pitch(const attention_plan *plan) {
  return plan->width.extent * plan->type.compute_size;
}

/* `lengths` is the address of a batch entry's. */
static int64_t length_at(const attention_plan *plan, const char *lengths) {
  if (!plan->has_lengths) return plan->keys.extent;
  return min64(max64(*(const int32_t *)lengths, 0), plan->keys.extent);
}

static void use_totals(task *self, char *totals) {
  self->states = (softmax_state *)totals;
  self->sums = totals + self->plan->sums_at;
}

static task find_task(const attention_job *job, int64_t block, int slot) {
  const attention_plan *plan = job->plan;
  cursor at;
  cursor_seek(&at, &plan->blocks, block);
  task self = {.plan = plan,
               .queries = cursor_span(&at, &plan->blocks, 0),
               .heads = cursor_span(&at, &plan->blocks, 1),
               .position = at.indices[0],
               .scratch = job->at->workspace + slot * plan->slot_bytes};
  for (int i = 0; i < MAX_OPERANDS; i++) self.data[i] = job->at->data[i] + at.offsets[i];
  self.rows = self.queries * self.heads;
  self.length = length_at(plan, self.data[LENGTHS]);
  if (plan->is_grouped) self.position += self.length - plan->blocks.loops[0].extent;
  return self;
}

/* Where an operand's line for one row starts. */
static char *line_of(const task *self, int operand, int64_t row) {
  const loop *queries = &self->plan->blocks.loops[0], *heads = queries + 1;
  return self->data[operand] + row / self->heads * queries->strides[operand] +
         row % self->heads * heads->strides[operand];
}

/* One head's queries, with `along` for the columns. */
static tile head_of(const task *self, int operand, int64_t head, const loop *along) {
  return tile_of(line_of(self, operand, head), &self->plan->blocks.loops[0], along, operand);
}

/* The keys `among` these that any of `count` rows may see. They may be none. */
static span visible(const task *self, int64_t row, int64_t count, span among) {
  const attention_plan *plan = self->plan;
  if (!plan->causal) return among;
  int64_t first = plan->window ? self->position + row / self->heads + 1 - plan->window : 0;
  int64_t end = self->position + (row + count - 1) / self->heads + 1;
  first = min64(max64(first, among.first), among.end);
  return (span){first, max64(min64(end, among.end), first)};
}

/* ---- A block of keys ----------------------------------------------------------------------- */

/* Turns a strip's scores into weights, which are zero for keys that a row must not see. */
static void weigh_strip(const task *self, int64_t first_row, span keys, const product *scores,
                        bool has_sums) {
  const attention_plan *plan = self->plan;
  int64_t size = plan->type.compute_size;
  const char *mask = NULL, *stored_mask = NULL;
  for (int64_t i = 0; i < scores->rows; i++) {
    int64_t row = first_row + i;
    span seen = visible(self, row, 1, keys);
    int64_t count = seen.end - seen.first, skipped = (seen.first - keys.first) * size;
    char *line = scores->c + i * scores->c_pitch + skipped;
    if (skipped > 0) memset(line - skipped, 0, (size_t)skipped);
    if (seen.end < keys.end) memset(line + count * size, 0, (size_t)((keys.end - seen.end) * size));
    if (count == 0) continue;
    if (plan->has_mask && line_of(self, MASK, row) != stored_mask) {
      tile whole = {line_of(self, MASK, row), 0, plan->keys.strides[MASK]};
      stored_mask = whole.data;
      mask = tile_read(&plan->type, tile_from(whole, 0, keys.first), 1, scores->columns,
                       self->scratch + plan->mask_at);
    }
    double scale = plan->scale;
    if (plan->softcap > 0) {
      plan->routines->scale(line, count, scale / plan->softcap);
      convert(plan->simd->maps[plan->type.compute][MAP_TANH], line, line, count);
      scale = plan->softcap;
    }
    double shrink =
        plan->routines->weigh(line, mask ? mask + skipped : NULL, count, scale, &self->states[row]);
    if (has_sums && shrink != 1) {
      plan->routines->scale(self->sums + row * sums_pitch(plan), plan->width.extent, shrink);
    }
  }
}

static void attend_to_block(const task *self, span keys, bool has_sums) {
  const attention_plan *plan = self->plan;
  const simd_path *simd = plan->simd;
  int64_t size = plan->type.compute_size, depth = plan->depth.extent, width = plan->width.extent;
  tile key = tile_from(tile_of(self->data[KEY], &plan->depth, &plan->keys, KEY), 0, keys.first);
  tile value =
      tile_from(tile_of(self->data[VALUE], &plan->keys, &plan->width, VALUE), keys.first, 0);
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
                  .c_pitch = sums_pitch(plan),
                  .addend_pitch = sums_pitch(plan)};
  int64_t count = keys.end - keys.first;
  if (!plan->dots) {
    panels_pack(simd, &plan->type, key, depth, count, self->scratch + plan->keys_at);
    read_from_panels(&scores, simd, self->scratch + plan->keys_at, depth);
  }
  if (!plan->sweep) {
    panels_pack(simd, &plan->type, value, count, width, self->scratch + plan->values_at);
    read_from_panels(&sums, simd, self->scratch + plan->values_at, count);
  }
  product_routine *strip = simd->products[plan->type.compute]->strip;
  scores.ahead.address = sums.ahead.address = (uintptr_t)scores.c; /* nothing to fetch */
  for (int64_t row = 0; row < self->rows; row += plan->strip_rows) {
    scores.rows = sums.rows = min64(plan->strip_rows, self->rows - row);
    sums.c = self->sums + row * sums.c_pitch;
    span seen = visible(self, row, scores.rows, keys);
    if (seen.first == seen.end) {
      if (!has_sums) memset(sums.c, 0, (size_t)(sums.rows * sums.c_pitch));
      continue;
    }
    scores.columns = sums.depth = seen.end - keys.first;
    scores.a = self->scratch + plan->queries_at + row * scores.a_pitch;
    (plan->dots ? plan->dots : strip)(&scores);
    weigh_strip(self, row, (span){keys.first, seen.end}, &scores, has_sums);
    sums.addend = has_sums ? sums.c : NULL;
    (plan->sweep ? plan->sweep : strip)(&sums);
  }
}

static void attend(const task *self, span keys) {
  const attention_plan *plan = self->plan;
  for (int64_t row = 0; row < self->rows; row++) self->states[row] = (softmax_state){-INFINITY, 0};
  if (keys.first >= keys.end) {
    memset(self->sums, 0, (size_t)(self->rows * sums_pitch(plan)));
    return;
  }
  int64_t pitch = plan->depth.extent * plan->type.compute_size;
  for (int64_t head = 0; head < self->heads; head++) {
    tile query = head_of(self, QUERY, head, &plan->depth);
    tile_load(&plan->type, &query, self->queries, plan->depth.extent,
              self->scratch + plan->queries_at + head * pitch, self->heads * pitch);
  }
  for (int64_t key = keys.first; key < keys.end; key += plan->keys.step) {
    attend_to_block(self, (span){key, min64(key + plan->keys.step, keys.end)}, key > keys.first);
  }
}

/* ---- The end of a task --------------------------------------------------------------------- */

static double sink_of(const task *self, int64_t row) {
  const format *type = &self->plan->type;
  double buffer;
  const char *sink =
      tile_read(type, (tile){.data = line_of(self, SINKS, row)}, 1, 1, (char *)&buffer);
  return type->compute == TYPE_FLOAT32 ? *(const float *)sink : *(const double *)sink;
}

/* Divides each row's sum of values by its sum of weights, and adds the residual. */
static void finish(const task *self) {
  const attention_plan *plan = self->plan;
  int64_t width = plan->width.extent, pitch = sums_pitch(plan);
  for (int64_t row = 0; row < self->rows; row++) {
    softmax_state state = self->states[row];
    if (state.total == 0 && (plan->is_grouped || self->length == 0)) continue; /* stays zero */
    if (plan->has_sinks) state.total += exp(sink_of(self, row) - state.largest);
    plan->routines->scale(self->sums + row * pitch, width, 1 / state.total);
  }
  if (plan->has_residual) {
    tile residual = head_of(self, RESIDUAL, 0, &plan->width);
    char *staged = self->scratch + plan->residual_at;
    const void *terms[] = {self->sums, tile_read(&plan->type, residual, self->rows, width, staged)};
    plan->simd->maps[plan->type.compute][MAP_ADD](self->sums, terms, self->rows * width);
  }
  for (int64_t head = 0; head < self->heads; head++) {
    tile out = head_of(self, OUT, head, &plan->width);
    tile_store(&plan->type, &out, self->queries, width, self->sums + head * pitch,
               self->heads * pitch);
  }
}

static void attend_to_all(void *context, int64_t begin, int64_t end, int slot) {
  for (int64_t block = begin; block < end; block++) {
    task self = find_task(context, block, slot);
    use_totals(&self, self.scratch + self.plan->totals_at);
    attend(&self, visible(&self, 0, self.rows, (span){0, self.length}));
    finish(&self);
  }
}

/* ---- Pieces -------------------------------------------------------------------------------- */

/* It depends on nothing but the block's own keys, so neither do the results. */
static int64_t pieces_for(const attention_plan *plan, int64_t keys) {
  return min64(max64(keys / SHORTEST_PIECE, 1), plan->most_pieces);
}

static char *totals_of(const attention_job *job, int64_t block, int64_t piece) {
  const attention_plan *plan = job->plan;
  return job->at->workspace + plan->pieces_at + (piece * job->blocks + block) * plan->totals_bytes;
}

/* A thread takes the same piece of one group after another, since a cache may interleave them. */
static void attend_to_pieces(void *context, int64_t begin, int64_t end, int slot) {
  const attention_job *job = context;
  for (int64_t i = begin; i < end; i++) {
    int64_t block = i % job->blocks, piece = i / job->blocks;
    task self = find_task(job, block, slot);
    use_totals(&self, totals_of(job, block, piece));
    span all = visible(&self, 0, self.rows, (span){0, self.length});
    int64_t step = divide_up(all.end - all.first, pieces_for(job->plan, all.end - all.first));
    int64_t first = all.first + piece * step;
    attend(&self, (span){first, min64(first + step, all.end)});
  }
}

/* Adds the totals of one row of `other`. */
static void merge_row(const task *self, const task *other, int64_t row) {
  const attention_plan *plan = self->plan;
  softmax_state *state = &self->states[row], added = other->states[row];
  if (added.total == 0) return;
  int64_t width = plan->width.extent, at = row * sums_pitch(plan);
  double factor = 1;
  if (added.largest > state->largest) {
    double shrink = exp(state->largest - added.largest);
    plan->routines->scale(self->sums + at, width, shrink);
    *state = (softmax_state){added.largest, state->total * shrink};
  } else {
    factor = exp(added.largest - state->largest);
  }
  state->total += added.total * factor;
  plan->routines->add_scaled(self->sums + at, other->sums + at, width, factor);
}

static void merge_pieces(void *context, int64_t begin, int64_t end, int slot) {
  const attention_job *job = context;
  for (int64_t block = begin; block < end; block++) {
    task self = find_task(job, block, slot), other = self;
    use_totals(&self, totals_of(job, block, 0));
    for (int64_t piece = 1; piece < job->pieces; piece++) {
      use_totals(&other, totals_of(job, block, piece));
      for (int64_t row = 0; row < self.rows; row++) merge_row(&self, &other, row);
    }
    finish(&self);
  }
}

/* ---- A launch ------------------------------------------------------------------------------ */

/* The work follows the lengths, and not the size of the cache. */
static int64_t most_keys(const attention_job *job) {
  const attention_plan *plan = job->plan;
  int64_t most = plan->has_lengths ? 0 : plan->keys.extent;
  for (int64_t block = 0; plan->has_lengths && block < job->blocks; block++) {
    most = max64(most, find_task(job, block, 0).length);
  }
  return plan->window ? min64(most, plan->window + plan->blocks.loops[0].step) : most;
}

dsdk_status run_attention(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  const attention_plan *plan = (const attention_plan *)base;
  attention_job job = {.plan = plan, .at = at, .blocks = nest_iterations(&plan->blocks)};
  int64_t keys = most_keys(&job);
  job.pieces = pieces_for(plan, keys);
  work_split work =
      split_work(job.blocks * job.pieces, max64(keys, 1) * plan->key_cost / job.pieces);
  if (job.pieces == 1) {
    pool_run(base->pool, work, attend_to_all, &job);
  } else {
    pool_run(base->pool, work, attend_to_pieces, &job);
    pool_run(base->pool, split_work(job.blocks, job.pieces * plan->rows * plan->width.extent),
             merge_pieces, &job);
  }
  return DSDK_OK;
}
