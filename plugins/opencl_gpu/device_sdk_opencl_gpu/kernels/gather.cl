/* Gather and scatter. The elements of a run share one index. One program serves every dtype of a
 * size. */

typedef struct {
  Space space; /* the plain operand, the indexed one without its axis, indices */
  IndexedAxis axis;
} GatherPlan;

KERNEL gather(OPERAND(out), OPERAND(x), OPERAND(indices), OPERAND(fault),
              constant GatherPlan *plan) {
  FOR_RUNS(number, plan->space.runs) {
    Run run = find_run(&plan->space, number);
    index_t source = position(&plan->axis, PASS(indices), run.at.s2, PASS(fault));
    if (source < 0) continue;
    run.at.s1 += source * plan->axis.stride;
    STORE(out, run, s0, LOAD(x, run, s1));
  }
}

/* `out` already holds x. */
KERNEL scatter(OPERAND(updates), OPERAND(out), OPERAND(indices), OPERAND(fault),
               constant GatherPlan *plan) {
  FOR_RUNS(number, plan->space.runs) {
    Run run = find_run(&plan->space, number);
    index_t target = position(&plan->axis, PASS(indices), run.at.s2, PASS(fault));
    if (target < 0) continue;
    run.at.s1 += target * plan->axis.stride;
    STORE(out, run, s1, LOAD(updates, run, s0));
  }
}
