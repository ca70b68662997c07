/* Rotary position embedding. An item reads both elements of its pairs before it writes either, so
 * `out` may be `x`. */

typedef struct {
  Space pairs;    /* their first elements, in x, out, cosines and sines */
  Space rest;     /* the elements that are only copied */
  Strides second; /* from a pair's first element */
  Strides rest_start;
} RotaryPlan;

KERNEL rotate_pairs(OPERAND(x), OPERAND(out), OPERAND(cosines), OPERAND(sines),
                    constant RotaryPlan *plan) {
  FOR_RUNS(number, plan->pairs.runs + plan->rest.runs) {
    if (number >= plan->pairs.runs) {
      Run run = find_run(&plan->rest, number - plan->pairs.runs);
      run.at += EACH(plan->rest_start);
      STORE_BITS(STORED, out, run, s1, LOAD_BITS(STORED, x, run, s0));
      continue;
    }
    Run first = find_run(&plan->pairs, number), second = first;
    second.at += EACH(plan->second);
    value_v a = LOAD(x, first, s0), b = LOAD(x, second, s0);
    STORE(out, first, s1, a * LOAD(cosines, first, s2) - b * LOAD(sines, first, s3));
    STORE(out, second, s1, b * LOAD(cosines, second, s2) + a * LOAD(sines, second, s3));
  }
}
