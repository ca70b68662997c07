/* Applies `apply`, from the file before this one, to each element. Neighbouring work-items take
 * neighbouring runs. The op is data: all items branch alike, and a dtype needs only one build. */

typedef struct {
  Space space; /* out, a, b, c */
  index_t op;
  index_t gives_bool;
} MapPlan;

KERNEL map(OPERAND(out), OPERAND(a), OPERAND(b), OPERAND(c), constant MapPlan *plan) {
  index_t number = get_global_id(0);
  if (number >= plan->space.runs) return;
  Run run = find_run(&plan->space, number);
  value_v result = apply(plan->op, LOAD(a, run, s1), LOAD(b, run, s2), LOAD(c, run, s3));
  if (plan->gives_bool) {
    STORE_BITS(uchar, out, run, s0, CONVERT(uchar, result));
  } else {
    STORE(out, run, s0, result);
  }
}
