/* The matrix product for GPUs. A work-group stages DEPTH-deep slices of both operands in local
 * memory. Its items stand in rows of SPAN, and each keeps ROWS by VECTORS vectors of sums in
 * registers. */

#define ITEMS_ACROSS (SPAN < GROUP ? SPAN : GROUP)
#define TILE_ROWS (GROUP / ITEMS_ACROSS * ROWS)
#define TILE_COLUMNS (ITEMS_ACROSS * VECTORS * WIDTH)
#define A_PITCH (TILE_ROWS + WIDTH)
#define B_PITCH (TILE_COLUMNS / WIDTH + 1)

/* Fills slice[DEPTH][length + WIDTH], with zeros outside the matrix. The padding spreads the writes
 * over the banks. Neighbouring items read along whichever axis is dense. */
INLINE void stage(local value_t *slice, uint length, global const STORED *from, index_t stride,
                  index_t k_stride, index_t present, index_t depth) {
  bool along_k = k_stride == 1;
  for (uint i = get_local_id(0); i < DEPTH * length; i += GROUP) {
    int k = along_k ? i % DEPTH : i / length, place = along_k ? i / DEPTH : i % length;
    bool inside = k < depth && place < present;
    slice[k * (length + WIDTH) + place] =
        inside ? load_one(from + place * stride + k * k_stride) : 0;
  }
}

KERNEL matmul(OPERAND(a), OPERAND(b), RESULT_OPERANDS, constant MatmulPlan *plan) {
  local value_t a_slice[DEPTH * A_PITCH] __attribute__((aligned(sizeof(value_v))));
  local value_v b_slice[DEPTH * B_PITCH];
  Tile tile = find_tile(plan);
  int top = get_local_id(0) / ITEMS_ACROSS * ROWS, left = get_local_id(0) % ITEMS_ACROSS;
  value_v sums[ROWS * VECTORS];
#pragma unroll
  for (int i = 0; i < ROWS * VECTORS; i++) sums[i] = 0;

  index_t start = 0;
  do {
    index4 at = tile.at + start * EACH(plan->k_strides);
    stage(a_slice, TILE_ROWS, ELEMENTS(STORED, a) + at.s0, plan->m_strides.s0, plan->k_strides.s0,
          tile.rows, plan->k - start);
    stage((local value_t *)b_slice, TILE_COLUMNS, ELEMENTS(STORED, b) + at.s1, plan->n_strides.s1,
          plan->k_strides.s1, tile.columns, plan->k - start);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int k = 0; k < DEPTH; k++) {
#pragma unroll
      for (int i = 0; i < ROWS * VECTORS; i++) {
        sums[i] += a_slice[k * A_PITCH + top + i / VECTORS] *
                   b_slice[k * B_PITCH + left + i % VECTORS * ITEMS_ACROSS];
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    start += DEPTH;
  } while (start < plan->k);

  /* The sums are shifted down, since indexing them by `i` would move them out of registers, and
   * unrolling would copy the whole epilogue for each. */
#pragma unroll 1
  for (int i = 0; i < ROWS * VECTORS; i++) {
    int column = (left + i % VECTORS * ITEMS_ACROSS) * WIDTH;
    store_in_tile(PASS_RESULT, plan, tile, top + i / VECTORS, column, sums[0]);
#pragma unroll
    for (int j = 1; j < ROWS * VECTORS; j++) sums[j - 1] = sums[j];
  }
}
