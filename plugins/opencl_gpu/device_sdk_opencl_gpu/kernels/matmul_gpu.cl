/* The matrix product for GPUs. A work-group stages DEPTH-deep slices of both operands in local
 * memory. Its items stand in rows of SPAN, and each keeps ROWS by VECTORS vectors of sums in
 * registers. While they multiply one slice, the next is on its way into registers, and from there
 * into the other half of local memory. So a slice takes one barrier, and no wait for memory.
 *
 * With few tiles, the terms are split into shares, and a second launch adds those. */

#define ITEMS_ACROSS (SPAN < GROUP ? SPAN : GROUP)

/* The sides of a tile, in vectors. */
#define A_LENGTH ((GROUP / ITEMS_ACROSS * ROWS + WIDTH - 1) / WIDTH)
#define B_LENGTH (ITEMS_ACROSS * VECTORS)

/* A slice is value_v[DEPTH][length + 1]. The padding spreads the writes over the banks. */
#define SLICE(length) (DEPTH * ((length) + 1))
#define PIECES(length) ((DEPTH * (length) + GROUP - 1) / GROUP)

/* A tile's rows of a, or its columns of b. */
typedef struct {
  index_t at, stride, k_stride;
  index_t present; /* rows or columns that lie within the matrix */
  int length;
  bool along_k;    /* the axis of the vectors that are read, so that neighbours' reads coalesce */
  bool is_aligned; /* whether each of those is dense, and aligned as a vector */
} Panel;

INLINE Panel find_panel(ulong offset, index_t at, index_t stride, index_t k_stride, index_t present,
                        int length) {
  Panel panel = {at, stride, k_stride, present, length, k_stride == 1, false};
  index_t step = panel.along_k ? k_stride : stride, pitch = panel.along_k ? stride : k_stride;
  index_t first = (index_t)(offset / sizeof(STORED) % WIDTH) + at;
  panel.is_aligned = step == 1 && ((first | pitch) & (WIDTH - 1)) == 0;
  return panel;
}

/* Where in a slice the item's piece starts: its term, and its row or column. */
INLINE int2 find_piece(Panel panel, int piece) {
  uint i = get_local_id(0) + piece * GROUP, length = panel.length;
  if (panel.along_k) return (int2)(i % (DEPTH / WIDTH) * WIDTH, i / (DEPTH / WIDTH));
  return (int2)(i / length, i % length * WIDTH);
}

INLINE bool has_piece(Panel panel, int piece) {
  return (piece + 1) * GROUP <= DEPTH * panel.length ||
         (int)get_local_id(0) + piece * GROUP < DEPTH * panel.length;
}

/* A piece of the slice that starts at the term `start`, with zeros outside the matrix. */
INLINE stored_v fetch(OPERAND(x), Panel panel, int piece, index_t start, index_t end) {
  int2 place = find_piece(panel, piece);
  index_t terms = end - start - place.x, lines = panel.present - place.y;
  if (!has_piece(panel, piece) || terms <= 0 || lines <= 0) return (stored_v)((STORED)0);
  global const STORED *first =
      ELEMENTS(STORED, x) + panel.at + place.y * panel.stride + (start + place.x) * panel.k_stride;
  index_t count = panel.along_k ? terms : lines, step = panel.along_k ? 1 : panel.stride;
  if (panel.is_aligned && count >= WIDTH) return *(global const stored_v *)first;
  stored_v bits = (stored_v)((STORED)0);
  bits.s0 = first[0];
  if (count > 1) bits.s1 = first[step];
  if (count > 2) bits.s2 = first[2 * step];
  if (count > 3) bits.s3 = first[3 * step];
  return bits;
}

INLINE void stage(local value_v *slice, Panel panel, int piece, stored_v bits) {
  if (!has_piece(panel, piece)) return;
  int2 place = find_piece(panel, piece);
  int pitch = (panel.length + 1) * WIDTH;
  local value_t *first = (local value_t *)slice + place.x * pitch + place.y;
  value_v values = widen(bits);
  if (panel.along_k) {
    first[0] = values.s0;
    first[pitch] = values.s1;
    first[2 * pitch] = values.s2;
    first[3 * pitch] = values.s3;
  } else {
    *(local value_v *)first = values;
  }
}

/* The partial sums are value_v[share][matrix][row][vector]. */
INLINE index_t vectors_in_row(constant MatmulPlan *plan) { return (plan->n + WIDTH - 1) / WIDTH; }

KERNEL matmul(OPERAND(a), OPERAND(b), RESULT_OPERANDS, OPERAND(partials),
              constant MatmulPlan *plan) {
  local value_v a_slices[2 * SLICE(A_LENGTH)], b_slices[2 * SLICE(B_LENGTH)];
  index_t number = get_group_id(0), tiles = get_num_groups(0) / plan->shares;
  index_t share = number / tiles;
  Tile tile = find_tile(plan, number - share * tiles);
  Panel rows =
      find_panel(a_offset, tile.at.s0, plan->m_strides.s0, plan->k_strides.s0, tile.rows, A_LENGTH);
  Panel columns = find_panel(b_offset, tile.at.s1, plan->n_strides.s1, plan->k_strides.s1,
                             tile.columns, B_LENGTH);
  int top = get_local_id(0) / ITEMS_ACROSS * ROWS, left = get_local_id(0) % ITEMS_ACROSS;
  index_t start = share * plan->share, end = SMALLER(start + plan->share, plan->k);

  value_v sums[ROWS * VECTORS];
  stored_v a_pieces[PIECES(A_LENGTH)], b_pieces[PIECES(B_LENGTH)];
#pragma unroll
  for (int i = 0; i < ROWS * VECTORS; i++) sums[i] = 0;
#pragma unroll
  for (int i = 0; i < PIECES(A_LENGTH); i++) a_pieces[i] = fetch(PASS(a), rows, i, start, end);
#pragma unroll
  for (int i = 0; i < PIECES(B_LENGTH); i++) b_pieces[i] = fetch(PASS(b), columns, i, start, end);

  int side = 0;
  do {
    local value_v *a_slice = a_slices + side * SLICE(A_LENGTH);
    local value_v *b_slice = b_slices + side * SLICE(B_LENGTH);
#pragma unroll
    for (int i = 0; i < PIECES(A_LENGTH); i++) stage(a_slice, rows, i, a_pieces[i]);
#pragma unroll
    for (int i = 0; i < PIECES(B_LENGTH); i++) stage(b_slice, columns, i, b_pieces[i]);
    barrier(CLK_LOCAL_MEM_FENCE);
    start += DEPTH;
    side ^= 1;
#pragma unroll
    for (int i = 0; i < PIECES(A_LENGTH); i++) a_pieces[i] = fetch(PASS(a), rows, i, start, end);
#pragma unroll
    for (int i = 0; i < PIECES(B_LENGTH); i++) b_pieces[i] = fetch(PASS(b), columns, i, start, end);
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

/* In this plan a tile is one vector. */
KERNEL add_products(RESULT_OPERANDS, OPERAND(partials), constant MatmulPlan *plan) {
  index_t count = plan->batch.runs * plan->m * vectors_in_row(plan);
  FOR_RUNS(number, count) {
    value_v sum = 0;
    for (index_t share = 0; share < plan->shares; share++) {
      sum += ELEMENTS(value_v, partials)[share * count + number];
    }
    store_in_tile(PASS_RESULT, plan, find_tile(plan, number), 0, 0, sum);
  }
}
