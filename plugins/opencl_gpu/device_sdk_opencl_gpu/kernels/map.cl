/* Applies `apply`, from the file before this one, to each element. The op is data: all
 * work-items branch alike, and a dtype needs only one build. */

typedef struct {
  Space space; /* out, a, b, c */
  index_t op;
  index_t gives_bool;
} MapPlan;

KERNEL map(OPERAND(out), OPERAND(a), OPERAND(b), OPERAND(c), constant MapPlan *plan) {
  FOR_RUNS(number, plan->space.runs) {
    Run run = find_run(&plan->space, number);
    value_v result = apply(plan->op, LOAD(a, run, s1), LOAD(b, run, s2), LOAD(c, run, s3));
    if (plan->gives_bool) {
      STORE_BITS(uchar, out, run, s0, CONVERT(uchar, result));
    } else {
      STORE(out, run, s0, result);
    }
  }
}
