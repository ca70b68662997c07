/* Attention without a matrix of scores in memory. A work-group has a few queries and up to CHUNK
 * columns of their results. It takes the keys CHUNK at a time, and whenever a query's highest score
 * rises, it fades what it has summed so far.
 *
 * With few queries or many keys, a GPU splits the keys into shares, which `join_shares` joins. */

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
  index_t share, shares;
} AttentionPlan;

typedef struct {
  index_t query, key, value, mask, residual, out; /* where each operand's part starts */
  index_t first_query;
  index_t begin, end; /* of the share's keys that any of its queries sees */
  index_t partial;    /* the first query's first result among the partial ones */
  index_t left;       /* its first column */
  int queries, columns;
  value_t scale;
} Task;

/* The partial results are value_t[share][query], where a query has its columns' sums, and then the
 * peak and the total of its weights. */
#define PARTIAL_PITCH (plan->columns + 2)

INLINE Task find_task(constant AttentionPlan *plan, int most_queries) {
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
  task.first_query = top;
  task.queries = SMALLER(plan->queries - top, most_queries);
  task.columns = SMALLER(plan->columns - left, CHUNK);
  index_t seen = plan->causal ? SMALLER(plan->keys, top + task.queries) : plan->keys;
  task.begin = SMALLER(share * plan->share, seen);
  task.end = SMALLER(task.begin + plan->share, seen);
  index_t row = (share * plan->inputs.runs + number / across / down) * plan->queries + top;
  task.partial = plan->shares > 1 ? row * PARTIAL_PITCH : 0;
  task.left = left;
  BITS scale = upsample((uint)plan->scale_words[1], (uint)plan->scale_words[0]);
  task.scale = JOIN(as_, VALUE)(scale);
  return task;
}

#define READ(name, at, step, count) widen(JOIN(load_, STORED)(PASS(name), at, step, count))
#define WRITE(name, at, step, count, x) JOIN(store_, STORED)(PASS(name), at, step, count, narrow(x))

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
    WRITE(out, at.s1, 1, 1, divide(SPLAT(sum), SPLAT(total)) + READ(residual, at.s0, 1, 1));
  }
}
