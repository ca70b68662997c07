/* The implicit product for GPUs, tiled as in matmul_gpu.cl. The places of the tile's columns and of
 * a slice's terms are kept in local memory, so that staging an element takes no division. */

#define ITEMS_ACROSS (SPAN < GROUP ? SPAN : GROUP)
#define TILE_ROWS (GROUP / ITEMS_ACROSS * ROWS)
#define TILE_COLUMNS (ITEMS_ACROSS * WIDTH)
#define A_PITCH (TILE_ROWS + WIDTH)
#define B_PITCH (TILE_COLUMNS + WIDTH)

INLINE void list_terms(constant ConvolutionPlan *plan, Tile tile, index_t start,
                       local index4 *terms) {
  for (int k = get_local_id(0); k < DEPTH; k += GROUP) {
    terms[k] = start + k < tile.end ? find_run(&plan->terms, start + k).at : (index4)0;
  }
}

KERNEL convolve(OPERAND(factor), OPERAND(images), OPERAND(bias), OPERAND(out), OPERAND(partials),
                constant ConvolutionPlan *plan) {
  local index4 columns[TILE_COLUMNS], terms[DEPTH];
  local value_t a_slice[DEPTH * A_PITCH] __attribute__((aligned(sizeof(value_v))));
  local value_v b_slice[DEPTH * B_PITCH / WIDTH];
  Tile tile = find_tile(plan);
  int id = get_local_id(0), top = id / ITEMS_ACROSS * ROWS, left = id % ITEMS_ACROSS;
  value_v sums[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; i++) sums[i] = 0;
  for (int i = id; i < TILE_COLUMNS; i += GROUP) {
    columns[i] = i < tile.columns ? find_column(plan, tile.first_column + i) : (index4)0;
  }
  list_terms(plan, tile, tile.begin, terms);

  index_t start = tile.begin;
  do {
    barrier(CLK_LOCAL_MEM_FENCE);
    index_t depth = tile.end - start;
    for (uint i = id; i < DEPTH * TILE_ROWS; i += GROUP) {
      int k = i % DEPTH, row = i / DEPTH;
      bool inside = k < depth && row < tile.rows;
      a_slice[k * A_PITCH + row] =
          inside ? LOAD_ONE(factor, tile.at.s0 + row * plan->row_strides.s0 + terms[k].s0) : 0;
    }
    for (uint i = id; i < DEPTH * TILE_COLUMNS; i += GROUP) {
      int k = plan->along_terms ? i % DEPTH : i / TILE_COLUMNS;
      int column = plan->along_terms ? i / DEPTH : i % TILE_COLUMNS;
      index4 place = terms[k] + columns[column];
      bool inside = k < depth && column < tile.columns && IS_PIXEL(plan, place.s2, place.s3);
      ((local value_t *)b_slice)[k * B_PITCH + column] =
          inside ? LOAD_ONE(images, tile.at.s1 + place.s1) : 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    start += DEPTH;
    list_terms(plan, tile, start, terms);
    for (int k = 0; k < DEPTH; k++) {
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        sums[i] += a_slice[k * A_PITCH + top + i] * b_slice[k * (B_PITCH / WIDTH) + left];
      }
    }
  } while (start < tile.end);

  index_t offsets[WIDTH];
#pragma unroll
  for (int i = 0; i < WIDTH; i++) offsets[i] = columns[left * WIDTH + i].s0;
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    if (top + i >= tile.rows) continue;
    store_sums(plan, tile, top + i, left * WIDTH, offsets, sums[i], PASS(bias), PASS(out),
               PASS(partials));
  }
}
