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
