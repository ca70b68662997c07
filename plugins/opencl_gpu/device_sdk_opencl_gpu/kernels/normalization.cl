/* Softmax and layer norm. A team has whole rows, and passes over them three times. A member writes
 * only elements that it alone has read, so `out` may be `x`. */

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
  TeamPlan teams;           /* x, out, weight, bias */
  index_t epsilon_words[2]; /* the bits of a VALUE, low word first */
} LayerNormPlan;

KERNEL layer_norm(OPERAND(x), OPERAND(out), OPERAND(weight), OPERAND(bias),
                  constant LayerNormPlan *plan) {
  local value_v scratch[GROUP];
  constant TeamPlan *teams = &plan->teams;
  Team team = join_team(teams);
  value_v length = SPLAT(teams->terms.row_length);

  value_v sum = 0;
  FOR_TURNS(turn, team, teams) {
    Run run = find_terms(teams, team, turn);
    sum = accumulate(FOLD_SUM, sum, LOAD(x, run, s0), run.count);
  }
  value_v mean = divide(fold_row(teams, team, FOLD_SUM, sum, scratch), length);

  sum = 0;
  FOR_TURNS(turn, team, teams) {
    Run run = find_terms(teams, team, turn);
    value_v centred = LOAD(x, run, s0) - mean;
    sum = accumulate(FOLD_SUM, sum, centred * centred, run.count);
  }
  value_v variance = divide(fold_row(teams, team, FOLD_SUM, sum, scratch), length);

  BITS epsilon = upsample((uint)plan->epsilon_words[1], (uint)plan->epsilon_words[0]);
  value_v scale = divide(SPLAT(1), square_root(variance + JOIN(as_, VALUE)(epsilon)));
  FOR_TURNS(turn, team, teams) {
    Run run = find_terms(teams, team, turn);
    value_v y = (LOAD(x, run, s0) - mean) * scale;
    if (weight_buffer) y *= LOAD(weight, run, s2);
    STORE(out, run, s1, y + LOAD(bias, run, s3));
  }
}
