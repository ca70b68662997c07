/* Adds updates into `sums`, which holds VALUEs. A work-item owns a share of the targets in one run
 * of columns, and walks all of that run's updates in order. So no atomic is needed, for any dtype,
 * and the result is the same every time. */

typedef struct {
  Space columns; /* updates, sums, indices, each without the axis */
  IndexedAxis axis;
  index_t update_count;
  index_t update_stride;
  index_t index_stride;
  index_t share; /* targets for each work-item */
} ScatterAddPlan;

KERNEL scatter_add(OPERAND(updates), OPERAND(sums), OPERAND(indices), OPERAND(fault),
                   constant ScatterAddPlan *plan) {
  index_t number = get_global_id(0), owner = number / plan->columns.runs;
  if (owner > (plan->axis.extent - 1) / plan->share) return;
  index_t low = owner * plan->share, high = low + plan->share;
  Run first = find_run(&plan->columns, number % plan->columns.runs);
  for (index_t i = 0; i < plan->update_count; i++) {
    index_t at = first.at.s2 + i * plan->index_stride;
    index_t target = position(&plan->axis, PASS(indices), at, PASS(fault));
    if (target < low || target >= high) continue;
    Run run = first;
    run.at.s0 += i * plan->update_stride;
    run.at.s1 += target * plan->axis.stride;
    value_v sum = AS(VALUE, LOAD_BITS(BITS, sums, run, s1)) + LOAD(updates, run, s0);
    STORE_BITS(BITS, sums, run, s1, AS(BITS, sum));
  }
}
