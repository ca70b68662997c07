/* Attention for one query, as in decoding a token. A vector lies along a key or a value. */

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

KERNEL attend_one(ATTENTION_OPERANDS, constant AttentionPlan *plan) {
  local value_v weights[IN_VECTORS(CHUNK)], sums[IN_VECTORS(CHUNK)];
  local value_t *each = (local value_t *)weights;
  Task task = find_task(plan, PASS(lengths), PASS(sinks), 1);
  value_v peak = first_peak(plan, PASS(sinks), task);
  value_v total = padded(SPLAT(task.has_sinks), 1, SPLAT(0));
  FOR_OWN(i, IN_VECTORS(task.columns)) sums[i] = 0;

  index_t first = task.begin;
  do {
    int keys = SMALLER(task.end - first, CHUNK);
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
      each[i] = scaled(plan, fold_lanes(terms, false)).s0 + bias;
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
  } while (first < task.end);

  total = fold_lanes(total, false);
  if (plan->shares > 1) {
    FOR_OWN(i, IN_VECTORS(task.columns)) {
      keep(PASS(partials), task, task.left + i * WIDTH, 1, LEFT(task.columns, i), sums[i]);
    }
    keep_weights(plan, PASS(partials), task, peak, total);
    return;
  }
  FOR_OWN(i, IN_VECTORS(task.columns)) {
    int count = LEFT(task.columns, i);
    index_t at = task.residual + i * WIDTH * plan->residual.column;
    value_v result =
        average(plan, sums[i], total) + READ(residual, at, plan->residual.column, count);
    WRITE(out, task.out + i * WIDTH * plan->out.column, plan->out.column, count, result);
  }
}
