/* The 8-bit product for GPUs, tiled as in convolution_gpu.cl. It multiplies floats, which every GPU
 * does at its full rate. That is exact: EXACT_TERMS products of at most 255 * 255 stay below 2^24,
 * and after that many the sums move to integers. */

#define EXACT_TERMS 256
#define ITEMS_ACROSS (SPAN < GROUP ? SPAN : GROUP)
#define TILE_ROWS (GROUP / ITEMS_ACROSS * ROWS)
#define TILE_COLUMNS (ITEMS_ACROSS * WIDTH)
#define A_PITCH (TILE_ROWS + WIDTH)
#define B_PITCH (TILE_COLUMNS + WIDTH)

INLINE void list_terms(constant Layer *layer, Tile tile, index_t start, local index4 *terms) {
  for (int k = get_local_id(0); k < DEPTH; k += GROUP) {
    terms[k] = start + k < tile.end ? find_run(&layer->terms, start + k).at : (index4)0;
  }
}

/* A column's place, with its zero point in the first slot. */
INLINE index4 find_column(constant ProductPlan *plan, OPERAND(zero), index_t column) {
  constant Layer *layer = &plan->layer;
  index4 place = find_run(&plan->columns, column).at + (index4)(0, 0, layer->top, layer->left);
  place.s0 = load_flipped(PASS(zero), column * layer->image_zero_stride, layer->image_flip);
  return place;
}

KERNEL integer_product(PRODUCT_OPERANDS, OPERAND(partials), constant ProductPlan *plan) {
  local index4 columns[TILE_COLUMNS], terms[DEPTH];
  local value_t a_slice[DEPTH * A_PITCH] __attribute__((aligned(sizeof(value_v))));
  local value_v b_slice[DEPTH * B_PITCH / WIDTH];
  constant Layer *layer = &plan->layer;
  Tile tile = find_tile(plan);
  int id = get_local_id(0), top = id / ITEMS_ACROSS * ROWS, left = id % ITEMS_ACROSS;
  sums_v sums[ROWS];
  value_v recent[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    sums[i] = 0;
    recent[i] = 0;
  }
  for (int i = id; i < TILE_COLUMNS; i += GROUP) {
    columns[i] =
        i < tile.columns ? find_column(plan, PASS(image_zero), tile.first_column + i) : (index4)0;
  }
  list_terms(layer, tile, tile.begin, terms);

  index_t start = tile.begin;
  do {
    barrier(CLK_LOCAL_MEM_FENCE);
    index_t depth = tile.end - start;
    for (uint i = id; i < DEPTH * TILE_ROWS; i += GROUP) {
      int k = i % DEPTH, row = i / DEPTH, element = 0;
      if (k < depth && row < tile.rows) {
        index_t at = tile.at.s2 + row * plan->row_strides.s2 + terms[k].s0;
        element = load_flipped(PASS(factor), at, layer->factor_flip) -
                  find_factor_zero(layer, PASS(factor_zero), tile, row);
      }
      a_slice[k * A_PITCH + row] = element;
    }
    for (uint i = id; i < DEPTH * TILE_COLUMNS; i += GROUP) {
      int k = plan->along_terms ? i % DEPTH : i / TILE_COLUMNS;
      int column = plan->along_terms ? i / DEPTH : i % TILE_COLUMNS, element = 0;
      index4 place = terms[k] + columns[column];
      if (k < depth && column < tile.columns && IS_PIXEL(layer, place.s2, place.s3)) {
        element = load_flipped(PASS(images), tile.at.s3 + place.s1, layer->image_flip) -
                  columns[column].s0;
      }
      ((local value_t *)b_slice)[k * B_PITCH + column] = element;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    start += DEPTH;
    list_terms(layer, tile, start, terms);
    for (int k = 0; k < DEPTH && top < tile.rows; k++) {
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        recent[i] += a_slice[k * A_PITCH + top + i] * b_slice[k * (B_PITCH / WIDTH) + left];
      }
    }
    if ((start - tile.begin) % EXACT_TERMS == 0 || start >= tile.end) {
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        sums[i] += AS(uint, CONVERT(int, recent[i]));
        recent[i] = 0;
      }
    }
  } while (start < tile.end);

  for (int column = left * WIDTH; column < SMALLER((left + 1) * WIDTH, tile.columns);) {
    Run run = find_results(plan, tile, column);
    /* The sums rotate, for the reason given in matmul_gpu.cl. */
#pragma unroll 1
    for (int row = top; row < top + ROWS; row++) {
      sums_v first = sums[0];
      if (row < tile.rows) {
        store_sums(plan, tile, run, row, column, first, PASS_RESULT, PASS(partials));
      }
#pragma unroll
      for (int i = 1; i < ROWS; i++) sums[i - 1] = sums[i];
      sums[ROWS - 1] = first;
    }
    column += run.count;
  }
}
