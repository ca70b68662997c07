/* Softmax, layer norm and RMS norm. A team has whole rows, and passes over them up to three times.
 * A member writes only elements that it alone has read, so `out` may be `x`. */

INLINE value_v fold_row(constant TeamPlan *plan, Team team, int fold, value_v mine,
                        local value_v *scratch) {
  return fold_vector(plan, fold, fold_members(plan, team, fold, mine, scratch));
}

typedef struct {
  TeamPlan teams; /* x, out */
  index_t logarithmic;
} SoftmaxPlan;

KERNEL softmax(OPERAND(x), OPERAND(out), constant SoftmaxPlan *plan) {
  local value_v scratch[GROUP];
  constant TeamPlan *teams = &plan->teams;
  Team team = join_team(teams);

  value_v peak = identity(FOLD_MAX);
  FOR_TURNS(turn, team, teams) {
    Run run = find_terms(teams, team, turn);
    peak = accumulate(FOLD_MAX, peak, LOAD(x, run, s0), run.count);
  }
  peak = fold_row(teams, team, FOLD_MAX, peak, scratch);

  value_v sum = 0;
  FOR_TURNS(turn, team, teams) {
    Run run = find_terms(teams, team, turn);
    sum = accumulate(FOLD_SUM, sum, exp(LOAD(x, run, s0) - peak), run.count);
  }
  sum = fold_row(teams, team, FOLD_SUM, sum, scratch);

  value_v normalizer = plan->logarithmic ? log(sum) : divide(SPLAT(1), sum);
  FOR_TURNS(turn, team, teams) {
    Run run = find_terms(teams, team, turn);
    value_v shifted = LOAD(x, run, s0) - peak;
    STORE(out, run, s1, plan->logarithmic ? shifted - normalizer : exp(shifted) * normalizer);
  }
}

typedef struct {
  TeamPlan teams; /* x, out, weight, bias */
  index_t epsilon[2];
} LayerNormPlan;

INLINE void normalize_rows(OPERAND(x), OPERAND(out), OPERAND(weight), OPERAND(bias),
                           constant LayerNormPlan *plan, bool centers, local value_v *scratch) {
  constant TeamPlan *teams = &plan->teams;
  Team team = join_team(teams);
  value_v length = SPLAT(teams->terms.row_length);

  value_v mean = 0;
  if (centers) {
    FOR_TURNS(turn, team, teams) {
      Run run = find_terms(teams, team, turn);
      mean = accumulate(FOLD_SUM, mean, LOAD(x, run, s0), run.count);
    }
    mean = divide(fold_row(teams, team, FOLD_SUM, mean, scratch), length);
  }

  value_v sum = 0;
  FOR_TURNS(turn, team, teams) {
    Run run = find_terms(teams, team, turn);
    value_v centred = LOAD(x, run, s0) - mean;
    sum = accumulate(FOLD_SUM, sum, centred * centred, run.count);
  }
  value_v variance = divide(fold_row(teams, team, FOLD_SUM, sum, scratch), length);

  value_v scale = divide(SPLAT(1), square_root(variance + PLANNED(plan->epsilon)));
  FOR_TURNS(turn, team, teams) {
    Run run = find_terms(teams, team, turn);
    value_v y = (LOAD(x, run, s0) - mean) * scale;
    if (weight_buffer) y *= LOAD(weight, run, s2);
    STORE(out, run, s1, centers ? y + LOAD(bias, run, s3) : y);
  }
}

KERNEL layer_norm(OPERAND(x), OPERAND(out), OPERAND(weight), OPERAND(bias),
                  constant LayerNormPlan *plan) {
  local value_v scratch[GROUP];
  normalize_rows(PASS(x), PASS(out), PASS(weight), PASS(bias), plan, true, scratch);
}

KERNEL rms_norm(OPERAND(x), OPERAND(out), OPERAND(weight), constant LayerNormPlan *plan) {
  local value_v scratch[GROUP];
  normalize_rows(PASS(x), PASS(out), PASS(weight), 0, 0, plan, false, scratch);
}
