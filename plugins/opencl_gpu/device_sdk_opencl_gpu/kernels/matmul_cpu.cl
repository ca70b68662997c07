/* The matrix product for CPUs, where a work-group is one item and local memory is the cache. The
 * item packs a DEPTH-deep panel of b, and sweeps it with up to SPAN blocks of ROWS rows of a. A
 * block keeps ROWS by VECTORS vectors of sums in registers. */

#define BLOCK (ROWS * VECTORS)
#define ROW_VECTORS ((DEPTH + WIDTH - 1) / WIDTH)

/* Converting one float16 at a time would take longer than multiplying by it, so a block's rows are
 * converted beforehand. Other dtypes are read where they lie. */
#if IS_FLOAT16
typedef local const value_t *rows_t;
#define FACTOR(x) (x)
#else
typedef global const STORED *rows_t;
#define FACTOR(x) load_one(&(x))
#endif

/* Rows past the last repeat it, which costs less than a test in the inner loop. */
INLINE void multiply_block(local value_v *block, bool first, rows_t a, index_t stride,
                           index_t k_stride, int rows, local const value_v *panel, int depth) {
  value_v sums[BLOCK];
  rows_t starts[ROWS];
#pragma unroll
  for (int i = 0; i < BLOCK; i++) sums[i] = first ? SPLAT(0) : block[i];
#pragma unroll
  for (int row = 0; row < ROWS; row++) starts[row] = a + SMALLER(row, rows - 1) * stride;

  long at = 0;
#pragma unroll 2
  for (int k = 0; k < depth; k++, at += k_stride, panel += VECTORS) {
#pragma unroll
    for (int i = 0; i < BLOCK; i++) {
      sums[i] += FACTOR(starts[i / VECTORS][at]) * panel[i % VECTORS];
    }
  }
#pragma unroll
  for (int i = 0; i < BLOCK; i++) block[i] = sums[i];
}

/* A single row uses each element of b once, so it reads a whole, packed panel where that lies. */
INLINE void multiply_row(local value_v *block, global const STORED *a, index_t k_stride,
                         global const STORED *panel, index_t depth) {
  global const JOIN(unaligned_, STORED) *b = (global const JOIN(unaligned_, STORED) *)panel;
  value_v sums[4 * VECTORS]; /* four terms at a time, so that no sum waits for the one before */
#pragma unroll
  for (int i = 0; i < 4 * VECTORS; i++) sums[i] = 0;
  index_t k = 0;
  for (; k + 4 <= depth; k += 4, b += 4 * VECTORS) {
#pragma unroll
    for (int i = 0; i < 4 * VECTORS; i++) {
      sums[i] += load_one(a + (k + i / VECTORS) * k_stride) * widen(b[i].whole);
    }
  }
  for (; k < depth; k++, b += VECTORS) {
#pragma unroll
    for (int i = 0; i < VECTORS; i++) sums[i] += load_one(a + k * k_stride) * widen(b[i].whole);
  }
#pragma unroll
  for (int i = 0; i < VECTORS; i++) {
    block[i] = sums[i] + sums[VECTORS + i] + (sums[2 * VECTORS + i] + sums[3 * VECTORS + i]);
  }
}

#ifdef NBITS
/* Columns past the last repeat it. */
INLINE void unpack_panel(local value_v *panel, MATRIX_OPERANDS, constant MatmulPlan *plan,
                         Tile tile, index_t start, int depth) {
  for (int column = 0; column < VECTORS * WIDTH; column++) {
    index_t row = tile.left + SMALLER(column, tile.columns - 1);
    for (int k = 0; k < depth; k += PIECE) {
      Piece piece = read_piece(PASS_MATRIX, &plan->matrix, row, (start + k) / PIECE);
      stage_piece((local value_t *)(panel + k * VECTORS) + column, VECTORS * WIDTH, piece, start);
    }
  }
}
#endif

KERNEL matmul(OPERAND(a), B_OPERANDS, RESULT_OPERANDS, OPERAND(unused), constant MatmulPlan *plan) {
  local value_v panel[DEPTH * VECTORS];
  local value_v sums[SPAN * BLOCK];
#if IS_FLOAT16
  local value_v converted[ROWS * ROW_VECTORS];
#endif
  Tile tile = find_tile(plan, get_group_id(0));
  index4 k_strides = EACH(plan->k_strides);
  index_t a_stride = plan->m_strides.s0;

#ifdef NBITS
  bool is_row = false;
#else
  bool is_packed = plan->n_strides.s1 == 1 && k_strides.s1 == VECTORS * WIDTH;
  bool is_row = tile.rows == 1 && is_packed && tile.columns == VECTORS * WIDTH;
  if (is_row) {
    multiply_row(sums, ELEMENTS(STORED, a) + tile.at.s0, k_strides.s0,
                 ELEMENTS(STORED, b) + tile.at.s1, plan->k);
  }
#endif
  for (index_t start = 0; !is_row && start < plan->k; start += DEPTH) {
    int depth = SMALLER(plan->k - start, DEPTH);
#ifdef NBITS
    unpack_panel(panel, PASS_MATRIX, plan, tile, start, depth);
#else
    for (int vector = 0; vector < VECTORS; vector++) {
      Run run = run_in_tile(plan, tile, 0, vector * WIDTH);
      run.at.s1 += start * k_strides.s1;
      for (int k = 0; k < depth; k++, run.at.s1 += k_strides.s1) {
        panel[k * VECTORS + vector] = run.count > 0 ? LOAD(b, run, s1) : SPLAT(0);
      }
    }
#endif
    for (int row = 0; row < tile.rows; row += ROWS) {
      index_t at = tile.at.s0 + start * k_strides.s0 + row * a_stride;
      int rows = SMALLER(tile.rows - row, ROWS);
      local value_v *block = sums + row * VECTORS;
#if IS_FLOAT16
      for (int i = 0; i < rows; i++) {
        for (int k = 0; k < depth; k += WIDTH) {
          stored_v bits = load_ushort(PASS(a), at + i * a_stride + k * k_strides.s0, k_strides.s0,
                                      SMALLER(depth - k, WIDTH));
          converted[i * ROW_VECTORS + k / WIDTH] = widen(bits);
        }
      }
      multiply_block(block, start == 0, (rows_t)converted, ROW_VECTORS * WIDTH, 1, rows, panel,
                     depth);
#else
      multiply_block(block, start == 0, ELEMENTS(STORED, a) + at, a_stride, k_strides.s0, rows,
                     panel, depth);
#endif
    }
  }

  for (int i = 0; i < tile.rows * VECTORS; i++) {
    store_in_tile(PASS_RESULT, plan, tile, i / VECTORS, i % VECTORS * WIDTH, sums[i]);
  }
}

#ifndef NBITS
/* A single row times a matrix with dense rows that is not packed. A tile is up to SPAN * BLOCK
 * vectors wide, since the processor prefetches only long stretches of a row. */
KERNEL matvec_wide(OPERAND(a), OPERAND(b), RESULT_OPERANDS, OPERAND(unused),
                   constant MatmulPlan *plan) {
  local value_v sums[SPAN * BLOCK];
  Tile tile = find_tile(plan, get_group_id(0));
  int whole = tile.columns / WIDTH, rest = tile.columns % WIDTH, vectors = whole + (rest > 0);
  for (int i = 0; i < vectors; i++) sums[i] = 0;
  for (index_t k = 0; k < plan->k; k++) {
    value_t factor = LOAD_ONE(a, tile.at.s0 + k * plan->k_strides.s0);
    index_t at = tile.at.s1 + k * plan->k_strides.s1;
    global const JOIN(unaligned_, STORED) *row =
        (global const JOIN(unaligned_, STORED) *)(ELEMENTS(STORED, b) + at);
    for (int i = 0; i < whole; i++) sums[i] += factor * widen(row[i].whole);
    if (rest)
      sums[whole] += factor * widen(JOIN(load_, STORED)(PASS(b), at + whole * WIDTH, 1, rest));
  }
  for (int i = 0; i < vectors; i++) store_in_tile(PASS_RESULT, plan, tile, 0, i * WIDTH, sums[i]);
}
#endif
