/* The matrix product for GPUs. A work-group stages DEPTH-deep slices of both operands in local
 * memory. Its items stand in rows of SPAN, and each keeps ROWS by VECTORS vectors of sums in
 * registers. While they multiply one slice, the next is on its way into registers, and from there
 * into the other half of local memory. So a slice takes one barrier, and no wait for memory.
 *
 * With few tiles, the terms are split into shares, and a second launch adds those. The kernel
 * itself is in tile_gpu.cl. */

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

/* How the kernel moves its `i`th piece of b. With NBITS, an item has whole columns of a slice. */
#ifdef NBITS
#define B_PIECES ((B_LENGTH * WIDTH + GROUP - 1) / GROUP)
#define FETCH_B(i) fetch_column(PASS_MATRIX, plan, tile, get_local_id(0) + (i) * GROUP, start, end)
#define STAGE_B(i) stage_column(b_slice, get_local_id(0) + (i) * GROUP, b_pieces[i], start)
typedef Piece b_piece_t;

INLINE Piece fetch_column(MATRIX_OPERANDS, constant MatmulPlan *plan, Tile tile, int column,
                          index_t start, index_t end) {
  Piece zeros = {(uint4)(0), 0, 0};
  if (column >= tile.columns || start >= end) return zeros;
  return read_piece(PASS_MATRIX, &plan->matrix, tile.left + column, start / PIECE);
}

INLINE void stage_column(local value_v *slice, int column, Piece piece, index_t start) {
  if (column >= B_LENGTH * WIDTH) return;
  stage_piece((local value_t *)slice + column, (B_LENGTH + 1) * WIDTH, piece, start);
}
#else
#define B_PIECES PIECES(B_LENGTH)
#define FETCH_B(i) fetch(PASS(b), columns, i, start, end)
#define STAGE_B(i) stage(b_slice, columns, i, b_pieces[i])
typedef stored_v b_piece_t;
#endif

/* The partial sums are value_v[share][matrix][row][vector]. */
INLINE index_t vectors_in_row(constant MatmulPlan *plan) { return (plan->n + WIDTH - 1) / WIDTH; }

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
