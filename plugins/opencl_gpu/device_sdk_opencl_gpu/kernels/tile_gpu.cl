/* The kernel of matmul_gpu.cl, for tiles of ROWS rows an item. */

KERNEL matmul(OPERAND(a), B_OPERANDS, RESULT_OPERANDS, OPERAND(partials),
              constant MatmulPlan *plan) {
  local value_v a_slices[2 * SLICE(A_LENGTH)], b_slices[2 * SLICE(B_LENGTH)];
  index_t number = get_group_id(0), tiles = get_num_groups(0) / plan->shares;
  index_t share = number / tiles;
  Tile tile = find_tile(plan, number - share * tiles);
  Panel rows =
      find_panel(a_offset, tile.at.s0, plan->m_strides.s0, plan->k_strides.s0, tile.rows, A_LENGTH);
#ifndef NBITS
  Panel columns = find_panel(b_offset, tile.at.s1, plan->n_strides.s1, plan->k_strides.s1,
                             tile.columns, B_LENGTH);
#endif
  int top = get_local_id(0) / ITEMS_ACROSS * ROWS, left = get_local_id(0) % ITEMS_ACROSS;
  index_t start = share * plan->share, end = SMALLER(start + plan->share, plan->k);

  value_v sums[ROWS * VECTORS];
  stored_v a_pieces[PIECES(A_LENGTH)];
  b_piece_t b_pieces[B_PIECES];
#pragma unroll
  for (int i = 0; i < ROWS * VECTORS; i++) sums[i] = 0;
#pragma unroll
  for (int i = 0; i < PIECES(A_LENGTH); i++) a_pieces[i] = fetch(PASS(a), rows, i, start, end);
#pragma unroll
  for (int i = 0; i < B_PIECES; i++) b_pieces[i] = FETCH_B(i);

  int side = 0;
  do {
    local value_v *a_slice = a_slices + side * SLICE(A_LENGTH);
    local value_v *b_slice = b_slices + side * SLICE(B_LENGTH);
#pragma unroll
    for (int i = 0; i < PIECES(A_LENGTH); i++) stage(a_slice, rows, i, a_pieces[i]);
#pragma unroll
    for (int i = 0; i < B_PIECES; i++) STAGE_B(i);
    barrier(CLK_LOCAL_MEM_FENCE);
    start += DEPTH;
    side ^= 1;
#pragma unroll
    for (int i = 0; i < PIECES(A_LENGTH); i++) a_pieces[i] = fetch(PASS(a), rows, i, start, end);
#pragma unroll
    for (int i = 0; i < B_PIECES; i++) b_pieces[i] = FETCH_B(i);
#pragma unroll
    for (int k = 0; k < DEPTH; k++) {
      local const value_t *factors = (local const value_t *)(a_slice + k * (A_LENGTH + 1)) + top;
      local const value_v *vectors = b_slice + k * (B_LENGTH + 1) + left;
#pragma unroll
      for (int i = 0; i < ROWS * VECTORS; i++) {
        sums[i] += factors[i / VECTORS] * vectors[i % VECTORS * ITEMS_ACROSS];
      }
    }
  } while (start < end);

  index_t across = vectors_in_row(plan);
  index_t partial = (share * plan->batch.runs * plan->m + tile.row) * across + tile.left / WIDTH;
  /* The sums are shifted down, since indexing them by `i` would move them out of registers, and
   * unrolling would copy the whole epilogue for each. */
#pragma unroll 1
  for (int i = 0; i < ROWS * VECTORS; i++) {
    int row = top + i / VECTORS, vector = left + i % VECTORS * ITEMS_ACROSS;
    if (plan->shares == 1) {
      store_in_tile(PASS_RESULT, plan, tile, row, vector * WIDTH, sums[0]);
    } else if (row < tile.rows && vector * WIDTH < tile.columns) {
      ELEMENTS(value_v, partials)[partial + row * across + vector] = sums[0];
    }
#pragma unroll
    for (int j = 1; j < ROWS * VECTORS; j++) sums[j - 1] = sums[j];
  }
}
