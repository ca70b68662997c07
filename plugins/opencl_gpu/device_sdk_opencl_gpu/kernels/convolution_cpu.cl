/* The implicit product for CPUs, where a work-group is one item and local memory is the cache. The
 * item packs VECTORS panels of the images, each DEPTH deep, and sweeps them with up to SPAN blocks
 * of ROWS rows of the factor. */

#define ROW_VECTORS (DEPTH / WIDTH)

INLINE void pack(constant ConvolutionPlan *plan, OPERAND(images), const Places *columns,
                 const Places *terms, int depth, local value_v *panel) {
  for (int k = 0; k < depth; k++) {
    const Places *term = terms + k / WIDTH;
    index_v offsets = columns->image.whole + term->image.parts[k % WIDTH];
    index_v y = columns->y.whole + term->y.parts[k % WIDTH];
    index_v x = columns->x.whole + term->x.parts[k % WIDTH];
    bool is_dense = columns->image_is_dense && offsets.s0 >= plan->lowest &&
                    offsets.s0 + WIDTH - 1 <= plan->highest;
    panel[k] = load_inside(PASS(images), offsets, IS_PIXEL(plan, y, x), is_dense);
  }
}

/* Each slice has sums of its own, which keeps the chains of roundings short. */
INLINE void multiply_block(local value_v *block, local const value_t *rows,
                           local const value_v *panel, int depth) {
  value_v sums[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; i++) sums[i] = 0;
#pragma unroll 2
  for (int k = 0; k < depth; k++) {
#pragma unroll
    for (int i = 0; i < ROWS; i++) sums[i] += rows[i * DEPTH + k] * panel[k];
  }
#pragma unroll
  for (int i = 0; i < ROWS; i++) block[i] += sums[i];
}

KERNEL convolve(OPERAND(factor), OPERAND(images), OPERAND(bias), OPERAND(out), OPERAND(partials),
                constant ConvolutionPlan *plan) {
  local value_v panels[VECTORS][DEPTH], sums[VECTORS][SPAN * ROWS], rows[ROWS * ROW_VECTORS];
  Places columns[VECTORS], terms[ROW_VECTORS];
  Tile tile = find_tile(plan);
  int vectors = (tile.columns + WIDTH - 1) / WIDTH;
  for (int v = 0; v < vectors; v++) {
    find_places(&columns[v], &plan->columns, tile.first_column + v * WIDTH,
                tile.columns - v * WIDTH, (index4)(0, tile.at.s1, plan->top, plan->left));
    for (int row = 0; row < plan->tile_rows; row++) sums[v][row] = 0;
  }

  for (index_t start = tile.begin; start < tile.end; start += DEPTH) {
    int depth = SMALLER(tile.end - start, DEPTH);
    for (int k = 0; k < depth; k += WIDTH) {
      find_places(&terms[k / WIDTH], &plan->terms, start + k, depth - k, (index4)0);
    }
    for (int v = 0; v < vectors; v++)
      pack(plan, PASS(images), &columns[v], terms, depth, panels[v]);
    for (int top = 0; top < tile.rows; top += ROWS) {
      for (int i = 0; i < ROWS; i++) { /* rows past the last repeat it */
        index_t at = tile.at.s0 + SMALLER(top + i, tile.rows - 1) * plan->row_strides.s0;
        for (int j = 0; j * WIDTH < depth; j++) {
          rows[i * ROW_VECTORS + j] =
              load_each(PASS(factor), at + terms[j].own.whole, terms[j].own_is_dense);
        }
      }
      for (int v = 0; v < vectors; v++) {
        multiply_block(&sums[v][top], (local const value_t *)rows, panels[v], depth);
      }
    }
  }

  for (int row = 0; row < tile.rows; row++) {
    for (int v = 0; v < vectors; v++) {
      store_sums(plan, tile, row, v * WIDTH, columns[v].own.parts, sums[v][row], PASS(bias),
                 PASS(out), PASS(partials));
    }
  }
}
