/* The matrix product for CPUs, where a work-group is one item and local memory is the cache. The
 * item packs a DEPTH-deep panel of b, and sweeps it with up to SPAN blocks of ROWS rows of a. A
 * block keeps ROWS by VECTORS vectors of sums in registers. */

#define BLOCK (ROWS * VECTORS)

/* Rows past the last repeat it, which costs less than a test in the inner loop. */
INLINE void multiply_block(local value_v *block, bool first, global const STORED *a, index_t stride,
                           index_t k_stride, int rows, local const value_v *panel, int depth) {
  value_v sums[BLOCK];
  global const STORED *starts[ROWS];
#pragma unroll
  for (int i = 0; i < BLOCK; i++) sums[i] = first ? SPLAT(0) : block[i];
#pragma unroll
  for (int row = 0; row < ROWS; row++) starts[row] = a + min(row, rows - 1) * stride;

  long at = 0;
#pragma unroll 2
  for (int k = 0; k < depth; k++, at += k_stride, panel += VECTORS) {
#pragma unroll
    for (int i = 0; i < BLOCK; i++) {
      sums[i] += widen_one(starts[i / VECTORS][at]) * panel[i % VECTORS];
    }
  }
#pragma unroll
  for (int i = 0; i < BLOCK; i++) block[i] = sums[i];
}

KERNEL matmul(OPERAND(a), OPERAND(b), OPERAND(bias), OPERAND(out), constant MatmulPlan *plan) {
  local value_v panel[DEPTH * VECTORS];
  local value_v sums[SPAN * BLOCK];
  Tile tile = find_tile(plan);
  index4 k_strides = vload4(0, plan->k_strides);
  index_t a_stride = plan->m_strides[0];

  for (index_t start = 0; start < plan->k; start += DEPTH) {
    int depth = min(plan->k - start, (index_t)DEPTH);
    for (int vector = 0; vector < VECTORS; vector++) {
      Run run = run_in_tile(plan, tile, 0, vector * WIDTH);
      run.at.s1 += start * k_strides.s1;
      for (int k = 0; k < depth; k++, run.at.s1 += k_strides.s1) {
        panel[k * VECTORS + vector] = run.count > 0 ? LOAD(b, run, s1) : SPLAT(0);
      }
    }
    global const STORED *from = ELEMENTS(STORED, a) + tile.at.s0 + start * k_strides.s0;
    for (int row = 0; row < tile.rows; row += ROWS) {
      multiply_block(sums + row * VECTORS, start == 0, from + row * a_stride, a_stride,
                     k_strides.s0, tile.rows - row, panel, depth);
    }
  }

  for (int i = 0; i < tile.rows * VECTORS; i++) {
    Run run = run_in_tile(plan, tile, i / VECTORS, i % VECTORS * WIDTH);
    if (run.count > 0) store_result(PASS(bias), PASS(out), run, plan->activation, sums[i]);
  }
}
