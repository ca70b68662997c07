/* What the matrix products share, and the product for few rows or few columns. Integers arrive as
 * unsigned ones, which give the same bits. In each plan the operands are a, b, bias, out. */

INLINE void store_result(OPERAND(bias), OPERAND(out), Run run, int activation, value_v y) {
#if IS_FLOAT
  y += LOAD(bias, run, s2);
  switch (activation) {
    case ACTIVATION_RELU: y = maximum(y, SPLAT(0)); break;
    case ACTIVATION_GELU: y = gelu(y); break;
    case ACTIVATION_GELU_TANH: y = gelu_tanh(y); break;
  }
#endif
  STORE(out, run, s3, y);
}

typedef struct {
  TeamPlan teams;
  index_t activation;
} MatvecPlan;

/* Each output is a reduction of its own. With a vector nothing is reused, so tiles gain nothing. */
KERNEL matvec(OPERAND(a), OPERAND(b), OPERAND(bias), OPERAND(out), OPERAND(partials),
              constant MatvecPlan *plan) {
  local value_v scratch[GROUP];
  constant TeamPlan *teams = &plan->teams;
  Team team = join_team(teams);
  value_v sum = 0;
  if (teams->reads_partials) {
    sum = read_partials(teams, team, FOLD_SUM, PASS(partials));
  } else {
    FOR_TURNS(turn, team, teams) {
      Run run = find_terms(teams, team, turn);
      sum = accumulate(FOLD_SUM, sum, LOAD(a, run, s0) * LOAD(b, run, s1), run.count);
    }
  }
  if (conclude(teams, team, FOLD_SUM, &sum, PASS(partials), scratch)) {
    store_result(PASS(bias), PASS(out), team.output, plan->activation, sum);
  }
}

/* For the kernels that give each work-group a tile of the output. */
typedef struct {
  Space batch;
  index_t m, n, k;
  Strides m_strides, n_strides, k_strides;
  index_t tile_rows, tile_columns;
  index_t activation;
} MatmulPlan;

typedef struct {
  index4 at;             /* of the tile's first row and column */
  index_t rows, columns; /* that lie within the matrix */
} Tile;

INLINE Tile find_tile(constant MatmulPlan *plan) {
  index_t across = (plan->n + plan->tile_columns - 1) / plan->tile_columns;
  index_t down = (plan->m + plan->tile_rows - 1) / plan->tile_rows;
  index_t number = get_group_id(0);
  index_t left = number % across * plan->tile_columns;
  index_t top = number / across % down * plan->tile_rows;
  Tile tile;
  tile.at = find_run(&plan->batch, number / across / down).at;
  tile.at += top * EACH(plan->m_strides) + left * EACH(plan->n_strides);
  tile.rows = SMALLER(plan->m - top, plan->tile_rows);
  tile.columns = SMALLER(plan->n - left, plan->tile_columns);
  return tile;
}

/* The run of a tile's row that starts at `column`. Its count is 0 or less outside the matrix. */
INLINE Run run_in_tile(constant MatmulPlan *plan, Tile tile, int row, int column) {
  Run run;
  run.step = EACH(plan->n_strides);
  run.count = row < tile.rows ? SMALLER(tile.columns - column, WIDTH) : 0;
  run.at = tile.at;
  if (run.count > 0) run.at += row * EACH(plan->m_strides) + column * run.step;
  return run;
}
