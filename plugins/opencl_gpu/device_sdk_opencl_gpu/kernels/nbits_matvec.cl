/* A few rows times a matrix of 4- or 8-bit weights, as in decoding a token. A team has OUTPUTS
 * neighbouring outputs, which share each read of `a`. Its members take the pieces in turn, so
 * neighbours read neighbouring bytes. */

typedef struct {
  TeamPlan teams; /* in which the second operand's position is the matrix's row */
  Space residual; /* as teams.outputs */
  Matrix matrix;
  index_t a_stride;
} NbitsMatvecPlan;

KERNEL matvec_nbits(OPERAND(a), MATRIX_OPERANDS, RESULT_OPERANDS, constant NbitsMatvecPlan *plan) {
  local value_v scratch[GROUP];
  constant TeamPlan *teams = &plan->teams;
  Team team = join_team(teams);
  value_v sums[OUTPUTS];
#pragma unroll
  for (int i = 0; i < OUTPUTS; i++) sums[i] = 0;

  FOR_TURNS(turn, team, teams) {
    value_v factors[PIECE_VECTORS];
#pragma unroll
    for (int j = 0; j < PIECE_VECTORS; j++) {
      index_t at = team.output.at.s0 + (turn * PIECE + j * WIDTH) * plan->a_stride;
      factors[j] = widen(JOIN(load_, STORED)(PASS(a), at, plan->a_stride, WIDTH));
    }
#pragma unroll
    for (int i = 0; i < OUTPUTS; i++) { /* those past the last repeat it */
      index_t row = team.output.at.s1 + SMALLER(i, team.output.count - 1);
      Weights weights = {unpack(read_piece(PASS_MATRIX, &plan->matrix, row, turn))};
#pragma unroll
      for (int j = 0; j < PIECE_VECTORS; j++) sums[i] += factors[j] * weights.vectors[j];
    }
  }

  value_v totals = 0;
#pragma unroll
  for (int i = 0; i < OUTPUTS; i++) {
    totals = POSITIONS == (mask_v)(i) ? fold_vector(teams, FOLD_SUM, sums[i]) : totals;
  }
  totals = fold_members(teams, team, FOLD_SUM, totals, scratch);
  if (team.busy && team.member == 0) {
    Run added = find_run(&plan->residual, team.output_number);
    store_result(PASS_RESULT, team.output, added, ACTIVATION_NONE, totals);
  }
}
