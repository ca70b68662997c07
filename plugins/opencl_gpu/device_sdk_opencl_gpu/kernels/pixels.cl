/* Loads for the kernels that slide a window over padded images. */

typedef VECTOR(INDEX) index_v;
typedef union {
  index_v whole;
  index_t parts[WIDTH];
} Indices;

/* For scalars and for vectors. */
#define IS_WITHIN(position, extent) (((position) >= 0) & ((position) < (extent)))
#define IS_PIXEL(plan, y, x) (IS_WITHIN(y, plan->height) & IS_WITHIN(x, plan->width))

/* `is_dense` promises that the offsets are consecutive. */
INLINE value_v load_each(OPERAND(x), index_v offsets, bool is_dense) {
  if (is_dense) return widen(JOIN(load_, STORED)(PASS(x), offsets.s0, 1, WIDTH));
  Indices at = {offsets};
  JOIN(divisible_, STORED) bits;
#pragma unroll
  for (int i = 0; i < WIDTH; i++) bits.parts[i] = ELEMENTS(STORED, x)[at.parts[i]];
  return widen(bits.whole);
}

INLINE value_v where_inside(index_v inside, value_v x, value_v otherwise) {
  return CONVERT(MASK, inside) ? x : otherwise;
}

/* Zero where a lane is not inside. Such a lane reads the operand's first element, or if `is_dense`
 * its own offset, which must then lie among the operand's. */
INLINE value_v load_inside(OPERAND(x), index_v offsets, index_v inside, bool is_dense) {
  if (!is_dense) offsets &= inside;
  return where_inside(inside, load_each(PASS(x), offsets, is_dense), SPLAT(0));
}
