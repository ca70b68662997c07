/* Attention without a matrix of scores in memory. A work-group has a few queries and up to CHUNK
 * columns of their results. It takes the keys CHUNK at a time, and whenever a query's highest score
 * rises, it fades what it has summed so far.
 *
 * With few queries or many keys, a GPU splits the keys into shares, which `join_shares` joins.
 *
 * grouped_attention has `lengths`, `sinks`, a window and a softcap. Its keys are counted, and cut
 * into shares, as the kernel runs, so the work follows a cache's length and not its capacity. */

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
  Space results; /* and of residual, out, lengths and sinks */
  Steps query, key, value, mask, residual, out, lengths, sinks;
  index_t queries, keys, depth, columns;
  index_t causal, window;
  index_t is_grouped; /* the queries are the last tokens, and one that sees nothing gives 0 */
  index_t scale[2], softcap[2];
  index_t shares;
} AttentionPlan;

typedef struct {
  index_t query, key, value, mask, residual, out, sinks; /* where each operand's part starts */
  index_t position;                                      /* of the first query, among the keys */
  index_t begin, end; /* of the share's keys that any of its queries sees */
  index_t partial;    /* the first query's first result among the partial ones */
  index_t left;       /* its first column */
  int queries, columns;
  bool has_sinks; /* only the first share has */
} Task;

/* The partial results are value_t[share][query], where a query has its columns' sums, and then the
 * peak and the total of its weights. */
#define PARTIAL_PITCH (plan->columns + 2)

INLINE index_t held(index_t x, index_t most) { return x < 0 ? 0 : SMALLER(x, most); }

INLINE Task find_task(constant AttentionPlan *plan, OPERAND(lengths), OPERAND(sinks),
                      int most_queries) {
  index_t across = (plan->columns + CHUNK - 1) / CHUNK;
  index_t down = (plan->queries + most_queries - 1) / most_queries;
  index_t tasks = across * down * plan->inputs.runs;
  index_t share = get_group_id(0) / tasks, number = get_group_id(0) - share * tasks;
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
  task.sinks = results.s3 + top * plan->sinks.row;
  task.has_sinks = sinks_buffer && share == 0;
  task.queries = SMALLER(plan->queries - top, most_queries);
  task.columns = SMALLER(plan->columns - left, CHUNK);

  index_t keys = plan->keys;
  if (lengths_buffer) keys = held(ELEMENTS(int, lengths)[results.s2], keys);
  task.position = !plan->causal ? keys - 1 : plan->is_grouped ? keys - plan->queries + top : top;
  index_t end = plan->causal ? held(task.position + task.queries, keys) : keys;
  index_t begin = plan->window ? held(task.position + 1 - plan->window, end) : 0;
  index_t each = (end - begin + plan->shares - 1) / plan->shares;
  each = (each + CHUNK - 1) / CHUNK * CHUNK;
  task.begin = SMALLER(begin + share * each, end);
  task.end = SMALLER(task.begin + each, end);

  index_t row = (share * plan->inputs.runs + number / across / down) * plan->queries + top;
  task.partial = plan->shares > 1 ? row * PARTIAL_PITCH : 0;
  task.left = left;
  return task;
}

#define ATTENTION_OPERANDS                                                                       \
  OPERAND(query), OPERAND(key), OPERAND(value), OPERAND(mask), OPERAND(lengths), OPERAND(sinks), \
      OPERAND(residual), OPERAND(out), OPERAND(partials)
#define READ(name, at, step, count) widen(JOIN(load_, STORED)(PASS(name), at, step, count))
#define WRITE(name, at, step, count, x) JOIN(store_, STORED)(PASS(name), at, step, count, narrow(x))

INLINE value_v scaled(constant AttentionPlan *plan, value_v products) {
  value_v scores = products * PLANNED(plan->scale);
  value_t softcap = PLANNED(plan->softcap);
  if (softcap > 0) scores = tanh(divide(scores, SPLAT(softcap))) * softcap;
  return scores;
}

/* A sink is a score without a value, so the softmax starts as if it had seen just that. */
INLINE value_v first_peak(constant AttentionPlan *plan, OPERAND(sinks), Task task) {
  if (!task.has_sinks) return SPLAT(-INFINITY);
  return READ(sinks, task.sinks, plan->sinks.row, task.queries);
}

INLINE value_v average(constant AttentionPlan *plan, value_v sums, value_v total) {
  if (plan->is_grouped || plan->keys == 0) total = total == SPLAT(0) ? SPLAT(1) : total;
  return divide(sums, total);
}

/* What to subtract from scores. While all so far are minus infinity, their weights must be 0. */
INLINE value_v shift_for(value_v peak) { return peak == SPLAT(-INFINITY) ? SPLAT(0) : peak; }

/* Keeps `count` partial results of the task, from a query's `column` on and `step` apart. */
INLINE void keep(OPERAND(partials), Task task, index_t column, index_t step, int count, value_v x) {
  JOIN(store_, BITS)(PASS(partials), task.partial + column, step, count, AS(BITS, x));
}

/* One of the tasks that share a query keeps its peak and its total. */
INLINE void keep_weights(constant AttentionPlan *plan, OPERAND(partials), Task task, value_v peak,
                         value_v total) {
  if (task.left > 0 || get_local_id(0) > 0) return;
  keep(PASS(partials), task, plan->columns, PARTIAL_PITCH, task.queries, peak);
  keep(PASS(partials), task, plan->columns + 1, PARTIAL_PITCH, task.queries, total);
}

KERNEL join_shares(OPERAND(residual), OPERAND(out), OPERAND(partials),
                   constant AttentionPlan *plan) {
  index_t rows = plan->inputs.runs * plan->queries, pitch = rows * PARTIAL_PITCH;
  FOR_RUNS(number, rows * plan->columns) {
    index_t row = number / plan->columns, column = number - row * plan->columns;
    global const value_t *sums = ELEMENTS(value_t, partials) + row * PARTIAL_PITCH;
    global const value_t *peaks = sums + plan->columns, *totals = peaks + 1;
    value_t peak = -INFINITY, sum = 0, total = 0;
    for (index_t share = 0; share < plan->shares; share++) peak = fmax(peak, peaks[share * pitch]);
    for (index_t share = 0; share < plan->shares; share++) {
      value_t fade = exp(peaks[share * pitch] - shift_for(SPLAT(peak)).s0);
      sum += sums[share * pitch + column] * fade;
      total += totals[share * pitch] * fade;
    }
    index4 at = find_run(&plan->results, row / plan->queries).at;
    row %= plan->queries;
    at.s0 += row * plan->residual.row + column * plan->residual.column;
    at.s1 += row * plan->out.row + column * plan->out.column;
    WRITE(out, at.s1, 1, 1, average(plan, SPLAT(sum), SPLAT(total)) + READ(residual, at.s0, 1, 1));
  }
}
