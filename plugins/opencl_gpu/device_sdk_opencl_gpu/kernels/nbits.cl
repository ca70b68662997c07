/* Reads a matrix of NBITS-bit weights where it lies. The unit is a piece: 16 weights of a row,
 * which always share a scale and a zero point. */

#define PIECE 16
#define PIECE_BYTES (PIECE * NBITS / 8)
#define PIECE_VECTORS (PIECE / WIDTH)

#define MATRIX_OPERANDS OPERAND(weight), OPERAND(scales), OPERAND(zero_points)
#define PASS_MATRIX PASS(weight), PASS(scales), PASS(zero_points)

typedef struct {
  Strides rows, columns; /* in weight, scales and zero_points */
  index_t group_shift;   /* from a piece's number to its group's */
  index_t zero_points_are_bytes;
} Matrix;

/* As it was read. Unpacking is a step of its own, so that other work can hide the wait. */
typedef struct {
  uint4 words;
  value_t scale, zero_point;
} Piece;

typedef union {
  JOIN(VALUE, PIECE) whole;
  value_v vectors[PIECE_VECTORS];
  value_t each[PIECE];
} Weights;

/* Rows are dense, but need not be aligned. A GPU reads a piece at once only if it is. */
INLINE uint4 read_words(OPERAND(weight), constant Matrix *matrix, index_t at) {
  global const uchar *first = ELEMENTS(uchar, weight) + at;
  bool is_aligned = ((weight_offset | matrix->rows.s0) & (PIECE_BYTES - 1)) == 0;
#if NBITS == 4
  return (uint4)(is_aligned ? *(global const uint2 *)first : as_uint2(vload8(0, first)), 0, 0);
#else
  return is_aligned ? *(global const uint4 *)first : as_uint4(vload16(0, first));
#endif
}

INLINE Piece read_piece(MATRIX_OPERANDS, constant Matrix *matrix, index_t row, index_t number) {
  index_t group = number >> matrix->group_shift;
  Piece piece;
  piece.words = read_words(PASS(weight), matrix, row * matrix->rows.s0 + number * PIECE_BYTES);
  piece.scale = LOAD_ONE(scales, row * matrix->rows.s1 + group * matrix->columns.s1);
  piece.zero_point = 1 << (NBITS - 1);
  if (zero_points_buffer) {
    index_t at = row * matrix->rows.s2 + group * matrix->columns.s2;
    piece.zero_point = matrix->zero_points_are_bytes ? ELEMENTS(uchar, zero_points)[at]
                                                     : LOAD_ONE(zero_points, at);
  }
  return piece;
}

INLINE JOIN(VALUE, PIECE) unpack(Piece piece) {
#if NBITS == 4
  uint8 shifts = (uint8)(0, 4, 8, 12, 16, 20, 24, 28);
  uint16 words = (uint16)((uint8)(piece.words.x), (uint8)(piece.words.y));
  int16 integers = as_int16((words >> (uint16)(shifts, shifts)) & 15u);
#else
  uchar16 integers = as_uchar16(piece.words);
#endif
  return (JOIN(convert_, JOIN(VALUE, PIECE))(integers) - piece.zero_point) * piece.scale;
}

#ifdef DEPTH
/* Lays a piece down a column of a product's slice. A slice that is shallower than a piece takes the
 * weights from its term `start` on. */
INLINE void stage_piece(local value_t *column, int pitch, Piece piece, index_t start) {
  Weights weights = {unpack(piece)};
#pragma unroll
  for (int i = 0; i < PIECE; i++) {
    if (DEPTH >= PIECE || i / DEPTH == start % PIECE / DEPTH) {
      column[i % DEPTH * pitch] = weights.each[i];
    }
  }
}
#endif
