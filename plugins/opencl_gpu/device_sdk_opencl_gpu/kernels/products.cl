/* What the matrix products share, and the product for few rows or few columns. Integers arrive as
 * unsigned ones, which give the same bits. In each plan the operands are a, b, bias, out; the
 * residual has strides of its own. */

#define RESULT_OPERANDS OPERAND(bias), OPERAND(residual), OPERAND(out)
#define PASS_RESULT PASS(bias), PASS(residual), PASS(out)

/* With NBITS, b is the transpose of a matrix that nbits.cl reads. */
#ifdef NBITS
#define B_OPERANDS MATRIX_OPERANDS
#else
#define B_OPERANDS OPERAND(b)
#endif

/* `added` has the residual in its first slot. */
INLINE void store_result(RESULT_OPERANDS, Run run, Run added, int activation, value_v y) {
#if IS_FLOAT
  y = activate(activation, y + LOAD(bias, run, s2)) + LOAD(residual, added, s0);
#endif
  STORE(out, run, s3, y);
}

#ifndef NBITS
typedef struct {
  TeamPlan teams;
  Space residual; /* as teams.outputs */
  index_t activation;
} MatvecPlan;

/* Each output is a reduction of its own. With a vector nothing is reused, so tiles gain nothing. */
KERNEL matvec(OPERAND(a), OPERAND(b), RESULT_OPERANDS, OPERAND(partials),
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
    Run added = find_run(&plan->residual, team.output_number);
    store_result(PASS_RESULT, team.output, added, plan->activation, sum);
  }
}
#endif

/* For the kernels that give each work-group a tile of the output. */
typedef struct {
  Space batch;
  index_t m, n, k;
  Strides m_strides, n_strides, k_strides;
  index_t tile_rows, tile_columns;
  index_t panel_stride; /* in b, from one tile's columns to the next's; see packing.py */
  index_t residual_m_stride, residual_n_stride;
  index_t activation;
  index_t share, shares; /* of the terms; see matmul_gpu.cl */
#ifdef NBITS
  Matrix matrix;
#endif
} MatmulPlan;

typedef struct {
  index4 at; /* of the tile's first row and column */
  index_t residual_at;
  index_t row, left;     /* the same as positions; rows are counted over all matrices */
  index_t rows, columns; /* that lie within the matrix */
} Tile;

INLINE Tile find_tile(constant MatmulPlan *plan, index_t number) {
  index_t across = (plan->n + plan->tile_columns - 1) / plan->tile_columns;
  index_t down = (plan->m + plan->tile_rows - 1) / plan->tile_rows;
  index_t left = number % across * plan->tile_columns;
  index_t top = number / across % down * plan->tile_rows;
  Tile tile;
  tile.at = find_run(&plan->batch, number / across / down).at;
  index4 rightwards = left * EACH(plan->n_strides);
  rightwards.s1 = number % across * plan->panel_stride;
  tile.at += top * EACH(plan->m_strides) + rightwards;
  tile.residual_at = top * plan->residual_m_stride + left * plan->residual_n_stride;
  tile.row = number / across / down * plan->m + top;
  tile.left = left;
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

INLINE void store_in_tile(RESULT_OPERANDS, constant MatmulPlan *plan, Tile tile, int row,
                          int column, value_v y) {
  Run run = run_in_tile(plan, tile, row, column), added = run;
  if (run.count <= 0) return;
  added.step.s0 = plan->residual_n_stride;
  added.at.s0 = tile.residual_at + row * plan->residual_m_stride + column * added.step.s0;
  store_result(PASS_RESULT, run, added, plan->activation, y);
}
