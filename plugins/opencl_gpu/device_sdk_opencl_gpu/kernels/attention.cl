/* Attention without a matrix of scores in memory. A work-group has a few queries and up to CHUNK
 * columns of their results. It takes the keys CHUNK at a time, and whenever a query's highest score
 * rises, it fades what it has summed so far. */

#if GROUP > 1
#define MEET barrier(CLK_LOCAL_MEM_FENCE)
#else
#define MEET
#endif

/* The work-item's share of `count` things. */
#define FOR_OWN(i, count) for (int i = get_local_id(0); i < (count); i += GROUP)

/* Strides along a matrix's two axes. */
typedef struct {
  index_t row, column;
} Steps;

typedef struct {
  Space inputs;  /* the leading axes of query, key, value and mask */
  Space results; /* and of residual and out */
  Steps query, key, value, mask, residual, out;
  index_t queries, keys, depth, columns;
  index_t causal;
  index_t scale_words[2]; /* the bits of a VALUE, low word first */
} AttentionPlan;

typedef struct {
  index_t query, key, value, mask, residual, out; /* where each operand's part starts */
  index_t first_query;
  index_t keys; /* that any of its queries sees */
  int queries, columns;
  value_t scale;
} Task;

INLINE Task find_task(constant AttentionPlan *plan, int most_queries) {
  index_t across = (plan->columns + CHUNK - 1) / CHUNK;
  index_t down = (plan->queries + most_queries - 1) / most_queries;
  index_t number = get_group_id(0);
  index_t left = number % across * CHUNK, top = number / across % down * most_queries;
  index4 inputs = find_run(&plan->inputs, number / across / down).at;
  index4 results = find_run(&plan->results, number / across / down).at;
  Task task;
  task.query = inputs.s0 + top * plan->query.row;
  task.key = inputs.s1;
  task.value = inputs.s2 + left * plan->value.column;
  task.mask = inputs.s3 + top * plan->mask.row;
  task.residual = results.s0 + top * plan->residual.row + left * plan->residual.column;
  task.out = results.s1 + top * plan->out.row + left * plan->out.column;
  task.first_query = top;
  task.queries = SMALLER(plan->queries - top, most_queries);
  task.columns = SMALLER(plan->columns - left, CHUNK);
  task.keys = plan->causal ? SMALLER(plan->keys, top + task.queries) : plan->keys;
  BITS scale = upsample((uint)plan->scale_words[1], (uint)plan->scale_words[0]);
  task.scale = JOIN(as_, VALUE)(scale);
  return task;
}

#define READ(name, at, step, count) widen(JOIN(load_, STORED)(PASS(name), at, step, count))
#define WRITE(name, at, step, count, x) JOIN(store_, STORED)(PASS(name), at, step, count, narrow(x))

/* What to subtract from scores. While all so far are minus infinity, their weights must be 0. */
INLINE value_v shift_for(value_v peak) { return peak == SPLAT(-INFINITY) ? SPLAT(0) : peak; }

/* results[row] = results[row] * fade + the sum of matrix[row, i] * vectors[i]. With `fresh`, what
 * `results` held is not read. An item keeps ROWS sums in registers; those past the last repeat it.
 */
INLINE void multiply(local value_v *results, bool fresh, value_v fade, global const STORED *matrix,
                     index_t row_stride, index_t stride, int rows, local const value_v *vectors,
                     int count) {
  for (int top = get_local_id(0) * ROWS; top < rows; top += GROUP * ROWS) {
    value_v sums[ROWS];
    global const STORED *starts[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      sums[row] = 0;
      starts[row] = matrix + SMALLER(top + row, rows - 1) * row_stride;
    }
    long at = 0;
    for (int i = 0; i < count; i++, at += stride) {
#pragma unroll
      for (int row = 0; row < ROWS; row++) sums[row] += load_one(starts[row] + at) * vectors[i];
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      if (top + row < rows) {
        results[top + row] = fresh ? sums[row] : results[top + row] * fade + sums[row];
      }
    }
  }
}

/* A vector holds WIDTH queries, so the softmax never crosses it, and keys and values are read one
 * element at a time, whatever their strides. */
KERNEL attend_many(OPERAND(query), OPERAND(key), OPERAND(value), OPERAND(mask), OPERAND(residual),
                   OPERAND(out), constant AttentionPlan *plan) {
  local value_v queries[CHUNK], weights[CHUNK], sums[CHUNK];
  Task task = find_task(plan, WIDTH);
  value_v peak = SPLAT(-INFINITY), total = 0;

  index_t first = 0;
  do {
    int keys = SMALLER(task.keys - first, CHUNK);
    index_t start = 0;
    do {
      int depth = SMALLER(plan->depth - start, CHUNK);
      FOR_OWN(i, first == 0 || plan->depth > CHUNK ? depth : 0) {
        index_t at = task.query + (start + i) * plan->query.column;
        queries[i] = READ(query, at, plan->query.row, task.queries);
      }
      MEET;
      index_t at = task.key + first * plan->key.row + start * plan->key.column;
      multiply(weights, start == 0, SPLAT(1), ELEMENTS(STORED, key) + at, plan->key.row,
               plan->key.column, keys, queries, depth);
      MEET;
      start += CHUNK;
    } while (start < plan->depth);

    FOR_OWN(i, keys) {
      index_t at = task.mask + (first + i) * plan->mask.column;
      value_v score = weights[i] * task.scale + READ(mask, at, plan->mask.row, task.queries);
      MASK too_early = plan->causal ? first + i - task.first_query : 0;
      weights[i] = POSITIONS < (mask_v)(too_early) ? SPLAT(-INFINITY) : score;
    }
    MEET;
    value_v earlier = peak;
    for (int i = 0; i < keys; i++) peak = weights[i] > peak ? weights[i] : peak;
    value_v shift = shift_for(peak), fade = exp(earlier - shift);
    MEET;
    FOR_OWN(i, keys) weights[i] = exp(weights[i] - shift);
    MEET;
    total *= fade;
    for (int i = 0; i < keys; i++) total += weights[i];
    multiply(sums, first == 0, fade, ELEMENTS(STORED, value) + task.value + first * plan->value.row,
             plan->value.column, plan->value.row, task.columns, weights, keys);
    MEET;
    first += CHUNK;
  } while (first < task.keys);

  if (plan->keys == 0) total = 1;
  FOR_OWN(i, task.columns) {
    index_t at = task.residual + i * plan->residual.column;
    value_v result = sums[i] / total + READ(residual, at, plan->residual.row, task.queries);
    WRITE(out, task.out + i * plan->out.column, plan->out.row, task.queries, result);
  }
}

#define IN_VECTORS(count) (((count) + WIDTH - 1) / WIDTH)
#define LEFT(count, i) SMALLER((count) - (i) * WIDTH, WIDTH)

/* The sum or the largest of a vector's elements, in each. */
INLINE value_v fold_lanes(value_v x, bool largest) {
#pragma unroll
  for (int left = WIDTH; left > 1; left /= 2) {
    value_v even = (value_v)(x.even, x.even), odd = (value_v)(x.odd, x.odd);
    x = largest ? maximum(even, odd) : even + odd;
  }
  return x;
}

/* For one query, as in decoding a token. A vector lies along a key or a value. */
KERNEL attend_one(OPERAND(query), OPERAND(key), OPERAND(value), OPERAND(mask), OPERAND(residual),
                  OPERAND(out), constant AttentionPlan *plan) {
  local value_v weights[IN_VECTORS(CHUNK)], sums[IN_VECTORS(CHUNK)];
  local value_t *each = (local value_t *)weights;
  Task task = find_task(plan, 1);
  value_v peak = SPLAT(-INFINITY), total = 0;
  FOR_OWN(i, IN_VECTORS(task.columns)) sums[i] = 0;

  index_t first = 0;
  do {
    int keys = SMALLER(task.keys - first, CHUNK);
    FOR_OWN(i, keys) {
      index_t row = task.key + (first + i) * plan->key.row;
      value_v terms = 0;
      for (index_t d = 0; d < plan->depth; d += WIDTH) {
        int count = SMALLER(plan->depth - d, WIDTH);
        value_v q = READ(query, task.query + d * plan->query.column, plan->query.column, count);
        value_v k = READ(key, row + d * plan->key.column, plan->key.column, count);
        terms += padded(q * k, count, SPLAT(0));
      }
      value_t bias = mask_buffer ? LOAD_ONE(mask, task.mask + (first + i) * plan->mask.column) : 0;
      each[i] = fold_lanes(terms, false).s0 * task.scale + bias;
    }
    MEET;
    value_v earlier = peak;
    for (int i = 0; i < IN_VECTORS(keys); i++) {
      peak = maximum(peak, padded(weights[i], LEFT(keys, i), peak));
    }
    peak = fold_lanes(peak, true);
    value_v shift = shift_for(peak), fade = exp(earlier - shift);
    MEET;
    FOR_OWN(i, IN_VECTORS(keys)) {
      weights[i] = exp(padded(weights[i], LEFT(keys, i), SPLAT(-INFINITY)) - shift);
    }
    MEET;
    total *= fade;
    for (int i = 0; i < IN_VECTORS(keys); i++) total += weights[i];
    FOR_OWN(i, IN_VECTORS(task.columns)) {
      index_t at = task.value + first * plan->value.row + i * WIDTH * plan->value.column;
      value_v sum = 0;
      for (int j = 0; j < keys; j++) {
        sum += each[j] *
               READ(value, at + j * plan->value.row, plan->value.column, LEFT(task.columns, i));
      }
      sums[i] = sums[i] * fade + sum;
    }
    MEET;
    first += CHUNK;
  } while (first < task.keys);

  total = plan->keys == 0 ? SPLAT(1) : fold_lanes(total, false);
  FOR_OWN(i, IN_VECTORS(task.columns)) {
    int count = LEFT(task.columns, i);
    index_t at = task.residual + i * WIDTH * plan->residual.column;
    value_v result = sums[i] / total + READ(residual, at, plan->residual.column, count);
    WRITE(out, task.out + i * WIDTH * plan->out.column, plan->out.column, count, result);
  }
}
