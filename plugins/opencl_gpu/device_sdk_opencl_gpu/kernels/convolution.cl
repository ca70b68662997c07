/* Convolution and its gradients as one implicit matrix product for each group of channels:
 *
 *   out[row, column] = bias[row] + the sum over the terms of factor[row, term] * image[term,
 * column]
 *
 * The last matrix is stored nowhere. A term and a column each have a place, whose slots are
 *
 *   s0      an offset: in the factor for a term, in the output for a column
 *   s1      an offset in the images
 *   s2, s3  a row and a column of pixels
 *
 * and the sum of the two places gives the pixel, or lies on padding. See convolution.py.
 *
 * Few tiles would leave the device idle, so their terms are split into shares. */

typedef struct {
  Space columns, terms;
  index_t groups, rows;
  Strides origin, group_strides, row_strides; /* of the factor, images, bias and out */
  index_t top, left;                          /* added to each pixel's row and column */
  index_t height, width;
  index_t lowest, highest; /* offsets between which all the images lie */
  index_t along_terms;     /* whether neighbouring pixels are terms, or else columns */
  index_t tile_rows, tile_columns;
  index_t share, shares;
} ConvolutionPlan;

typedef struct {
  index4 at; /* of the first row, in the slots of `origin` */
  index_t first_column;
  int rows, columns;  /* that lie within the matrix */
  index_t begin, end; /* of the terms */
  index_t partial;    /* the number of the first partial result */
} Tile;

INLINE index4 find_row(constant ConvolutionPlan *plan, index_t group, index_t row) {
  return EACH(plan->origin) + group * EACH(plan->group_strides) + row * EACH(plan->row_strides);
}

INLINE index4 find_column(constant ConvolutionPlan *plan, index_t column) {
  return find_run(&plan->columns, column).at + (index4)(0, 0, plan->top, plan->left);
}

INLINE Tile find_tile(constant ConvolutionPlan *plan) {
  index_t across = (plan->columns.runs + plan->tile_columns - 1) / plan->tile_columns;
  index_t down = (plan->rows + plan->tile_rows - 1) / plan->tile_rows;
  index_t number = get_group_id(0), matrix = number / across / down;
  index_t top = number / across % down * plan->tile_rows;
  Tile tile;
  tile.at = find_row(plan, matrix % plan->groups, top);
  tile.first_column = number % across * plan->tile_columns;
  tile.rows = SMALLER(plan->rows - top, plan->tile_rows);
  tile.columns = SMALLER(plan->columns.runs - tile.first_column, plan->tile_columns);
  tile.begin = matrix / plan->groups * plan->share;
  tile.end = SMALLER(tile.begin + plan->share, plan->terms.runs);
  tile.partial = (matrix * plan->rows + top) * plan->columns.runs + tile.first_column;
  return tile;
}

typedef union {
  value_v whole;
  value_t parts[WIDTH];
} Values;

/* The sums of a tile's row from `column` on, up to the tile's edge. `offsets` are the columns'. */
INLINE void store_sums(constant ConvolutionPlan *plan, Tile tile, int row, int column,
                       const index_t offsets[WIDTH], value_v sums, OPERAND(bias), OPERAND(out),
                       OPERAND(partials)) {
  int count = SMALLER(tile.columns - column, WIDTH);
  index4 at = tile.at + row * EACH(plan->row_strides);
  if (plan->shares > 1) {
    Values values = {sums};
    index_t first = tile.partial + row * plan->columns.runs + column;
    FOR_EACH(i, count) ELEMENTS(value_t, partials)[first + i] = values.parts[i];
  } else {
    if (bias_buffer) sums += LOAD_ONE(bias, at.s2);
    JOIN(divisible_, STORED) bits = {narrow(sums)};
    FOR_EACH(i, count) ELEMENTS(STORED, out)[at.s3 + offsets[i]] = bits.parts[i];
  }
}

KERNEL sum_shares(OPERAND(bias), OPERAND(out), OPERAND(partials), constant ConvolutionPlan *plan) {
  index_t count = plan->groups * plan->rows * plan->columns.runs;
  FOR_RUNS(number, count) {
    index_t line = number / plan->columns.runs;
    index4 at = find_row(plan, line / plan->rows, line % plan->rows);
    value_t sum = bias_buffer ? LOAD_ONE(bias, at.s2) : 0;
    for (int share = 0; share < plan->shares; share++) {
      sum += ELEMENTS(value_t, partials)[share * count + number];
    }
    at.s3 += find_column(plan, number - line * plan->columns.runs).s0;
    store_one(ELEMENTS(STORED, out) + at.s3, sum);
  }
}
