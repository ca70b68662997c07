/* quantize, dequantize, and the range that dynamic_quantize takes its scale from. */

typedef struct {
  Space space; /* out, x, scale, zero */
  index_t flip;
  index_t is_int32; /* the input of dequantize */
} QuantizationPlan;

KERNEL quantize(OPERAND(out), OPERAND(x), OPERAND(scale), OPERAND(zero),
                constant QuantizationPlan *plan) {
  FOR_RUNS(number, plan->space.runs) {
    Run run = find_run(&plan->space, number);
    short_v zeros = flipped(LOAD_BITS(uchar, zero, run, s3), plan->flip);
    value_v scales = LOAD(scale, run, s2);
    STORE_BITS(uchar, out, run, s0, quantized(LOAD(x, run, s1), scales, zeros, plan->flip));
  }
}

KERNEL dequantize(OPERAND(out), OPERAND(x), OPERAND(scale), OPERAND(zero),
                  constant QuantizationPlan *plan) {
  FOR_RUNS(number, plan->space.runs) {
    Run run = find_run(&plan->space, number);
    int_v steps = plan->is_int32
                      ? AS(int, LOAD_BITS(uint, x, run, s1))
                      : CONVERT(int, flipped(LOAD_BITS(uchar, x, run, s1), plan->flip) -
                                         flipped(LOAD_BITS(uchar, zero, run, s3), plan->flip));
    STORE(out, run, s0, CONVERT(float, steps) * LOAD(scale, run, s2));
  }
}

/* Two reductions in one pass: how far x reaches above zero, and how far below. Each partial result
 * has room for two vectors, so those of the second lie `second` bytes after those of the first. */
typedef struct {
  TeamPlan teams;
  index_t second;
} RangePlan;

KERNEL choose_scale(OPERAND(x), OPERAND(scale), OPERAND(zero), OPERAND(partials),
                    constant RangePlan *plan) {
  local value_v scratch[GROUP];
  constant TeamPlan *teams = &plan->teams;
  Team team = join_team(teams);
  ulong second = partials_offset + plan->second;
  value_v above = 0, below = 0;
  if (teams->reads_partials) {
    above = read_partials(teams, team, FOLD_MAX, PASS(partials));
    below = read_partials(teams, team, FOLD_MAX, partials_buffer, second);
  } else {
    FOR_TURNS(turn, team, teams) {
      Run run = find_terms(teams, team, turn);
      value_v terms = padded(LOAD(x, run, s0), run.count, SPLAT(0));
      above = maximum(above, terms);
      below = maximum(below, -terms);
    }
  }
  conclude(teams, team, FOLD_MAX, &above, PASS(partials), scratch);
  if (!conclude(teams, team, FOLD_MAX, &below, partials_buffer, second, scratch)) return;
  float range = above.s0 + below.s0;
  float step = range < 255 * FLT_MIN ? 1 : divide(SPLAT(range), SPLAT(255)).s0;
  *ELEMENTS(float, scale) = step;
  float origin = divide(below, SPLAT(step)).s0; /* from 0 to 255, or NaN */
  *ELEMENTS(uchar, zero) = IS_NAN(origin) ? 0 : (uchar)as_uint(origin + ROUNDER);
}
