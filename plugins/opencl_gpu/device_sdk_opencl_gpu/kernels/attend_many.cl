/* Attention with WIDTH queries in a vector, so the softmax never crosses it, and keys and values
 * are read one element at a time, whatever their strides. */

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

KERNEL attend_many(ATTENTION_OPERANDS, constant AttentionPlan *plan) {
  local value_v queries[CHUNK], weights[CHUNK], sums[CHUNK];
  Task task = find_task(plan, PASS(lengths), PASS(sinks), WIDTH);
  value_v peak = first_peak(plan, PASS(sinks), task), total = SPLAT(task.has_sinks);

  index_t first = task.begin;
  do {
    int keys = SMALLER(task.end - first, CHUNK);
    index_t start = 0;
    do {
      int depth = SMALLER(plan->depth - start, CHUNK);
      FOR_OWN(i, first == task.begin || plan->depth > CHUNK ? depth : 0) {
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
      value_v score = scaled(plan, weights[i]) + READ(mask, at, plan->mask.row, task.queries);
      index_t ahead = first + i - task.position; /* the queries from `low` to `high` see this key */
      MASK low = plan->causal ? held(ahead, WIDTH) : 0;
      MASK high = plan->causal && plan->window ? held(ahead + plan->window, WIDTH) : WIDTH;
      weights[i] =
          (POSITIONS < (mask_v)(low)) | (POSITIONS >= (mask_v)(high)) ? SPLAT(-INFINITY) : score;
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
    multiply(sums, first == task.begin, fade,
             ELEMENTS(STORED, value) + task.value + first * plan->value.row, plan->value.column,
             plan->value.row, task.columns, weights, keys);
    MEET;
    first += CHUNK;
  } while (first < task.end);

  if (plan->shares > 1) {
    FOR_OWN(i, task.columns) {
      keep(PASS(partials), task, task.left + i, PARTIAL_PITCH, task.queries, sums[i]);
    }
    keep_weights(plan, PASS(partials), task, peak, total);
    return;
  }
  FOR_OWN(i, task.columns) {
    index_t at = task.residual + i * plan->residual.column;
    value_v result =
        average(plan, sums[i], total) + READ(residual, at, plan->residual.row, task.queries);
    WRITE(out, task.out + i * plan->out.column, plan->out.row, task.queries, result);
  }
}
