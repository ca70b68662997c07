/* The 8-bit matrix product and convolution, as the implicit product of convolution.cl. A matrix is
 * an image that has no padding. The operands lose their zero points as they are staged, which
 * leaves 9 bits and nothing to correct afterwards.
 *
 * With few tiles, the terms are split into shares. A second launch then has no terms of its own,
 * and starts from the partial sums. */

typedef struct {
  Layer layer;
  Space matrices; /* out, the residual, the factor, the images */
  Space columns;  /* with the slots of convolution.cl */
  Space results;  /* the same columns in out, the residual and the channel's number */
  index_t rows;
  Strides row_strides;    /* out, the residual, the factor */
  index_t is_convolution; /* whether rows are channels, and columns are pixels */
  index_t along_terms;
  index_t tile_rows, tile_columns;
  index_t share, shares, earlier_shares;
} ProductPlan;

typedef struct {
  index4 at;       /* of the first row, in the slots of `matrices` */
  index_t channel; /* of the first row */
  index_t first_column;
  int rows, columns;  /* that lie within the matrix */
  index_t begin, end; /* of the terms */
  index_t partial;    /* the number of the first partial result */
} Tile;

INLINE Tile find_tile(constant ProductPlan *plan) {
  index_t across = (plan->results.runs + plan->tile_columns - 1) / plan->tile_columns;
  index_t down = (plan->rows + plan->tile_rows - 1) / plan->tile_rows;
  index_t number = get_group_id(0), stacked = number / across / down;
  index_t top = number / across % down * plan->tile_rows, matrix = stacked % plan->matrices.runs;
  Tile tile;
  tile.at = find_run(&plan->matrices, matrix).at + top * EACH(plan->row_strides);
  tile.at.s3 += plan->layer.origin;
  tile.channel = plan->is_convolution ? matrix * plan->rows + top : 0;
  tile.first_column = number % across * plan->tile_columns;
  tile.rows = SMALLER(plan->rows - top, plan->tile_rows);
  tile.columns = SMALLER(plan->results.runs - tile.first_column, plan->tile_columns);
  tile.begin = stacked / plan->matrices.runs * plan->share;
  tile.end = SMALLER(tile.begin + plan->share, plan->layer.terms.runs);
  tile.partial = (stacked * plan->rows + top) * plan->results.runs + tile.first_column;
  return tile;
}

INLINE short find_factor_zero(constant Layer *layer, OPERAND(zero), Tile tile, int row) {
  index_t at = (tile.channel + row) * layer->factor_zero_stride;
  return load_flipped(PASS(zero), at, layer->factor_flip);
}

/* The first row's results from `column` on, for as long as they are evenly spaced and lie within
 * that column's vector. */
INLINE Run find_results(constant ProductPlan *plan, Tile tile, int column) {
  index_t number = tile.first_column + column, length = plan->results.row_length;
  Run run = find_run(&plan->results, number);
  run.at += (index4)(tile.at.s0, tile.at.s1, tile.channel, 0);
  run.count = SMALLER(length - number % length, WIDTH - column % WIDTH);
  return run;
}

/* `sums` is the whole vector that holds `column`, for which `find_results` gave `run`. */
INLINE void store_sums(constant ProductPlan *plan, Tile tile, Run run, int row, int column,
                       sums_v sums, RESULT_OPERANDS, OPERAND(partials)) {
  for (int i = column % WIDTH; i > 0; i--) {
#if WIDTH == 4
    sums = sums.s1230;
#else
    sums = sums.s123456789abcdef0;
#endif
  }
  index_t partial = tile.partial + row * plan->results.runs + column;
  if (plan->shares > 1) {
    store_uint(PASS(partials), partial, 1, run.count, sums);
    return;
  }
  for (int share = 0; share < plan->earlier_shares; share++) {
    index_t first = share * plan->matrices.runs * plan->rows * plan->results.runs;
    sums += load_uint(PASS(partials), first + partial, 1, run.count);
  }
  run.at += row * (index4)(plan->row_strides.s0, plan->row_strides.s1, plan->is_convolution, 0);
  store_result(&plan->layer, PASS_RESULT, run, sums);
}
