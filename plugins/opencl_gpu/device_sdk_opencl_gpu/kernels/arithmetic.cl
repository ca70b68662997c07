/* The cheap elementwise ops, for map.cl and chain.cl. A comparison gives 0 or 1. */

/* In a chain, a product must be rounded before the next op adds to it. */
#pragma OPENCL FP_CONTRACT OFF

#define ZERO SPLAT(0)
#define ONE SPLAT(1)

#if !IS_FLOAT
/* Python's // and %. Dividing by 0, or the lowest value by -1, traps on some devices. */
INLINE value_v floored(value_v a, value_v b, bool remainder) {
  mask_v negates = IS_SIGNED ? b == ~ZERO : (mask_v)((MASK)0);
  value_v divisor = ((b == ZERO) | negates) ? ONE : b;
  value_v quotient = a / divisor;
  value_v rest = WRAPPING(a, -, WRAPPING(quotient, *, divisor));
  mask_v rounded_up = (rest != ZERO) & ((rest ^ b) < ZERO);
  if (remainder) return rounded_up ? WRAPPING(rest, +, b) : rest;
  quotient = rounded_up ? WRAPPING(quotient, -, ONE) : quotient;
  return b == ZERO ? ZERO : negates ? WRAPPING(ZERO, -, a) : quotient;
}

INLINE value_v power(value_v a, value_v b) {
  value_v result = ((b < ZERO) & (a != ONE) & (a != ~ZERO)) ? ZERO : ONE;
  for (b = b < ZERO ? b & ONE : b; any(b != ZERO); b >>= ONE) {
    result = (b & ONE) != ZERO ? WRAPPING(result, *, a) : result;
    a = WRAPPING(a, *, a);
  }
  return result;
}

/* OpenCL takes a shift's count modulo the width. */
INLINE mask_v shifts_out(value_v count) {
  return AS(BITS, count) >= (bits_v)((BITS)(8 * sizeof(value_t)));
}
#endif

INLINE value_v apply(int op, value_v a, value_v b, value_v c) {
  switch (ONLY_OP < 0 ? op : ONLY_OP) {
    case OP_ADD: return WRAPPING(a, +, b);
    case OP_SUBTRACT: return WRAPPING(a, -, b);
    case OP_MULTIPLY: return WRAPPING(a, *, b);
    case OP_MAXIMUM: return maximum(a, b);
    case OP_MINIMUM: return minimum(a, b);
    case OP_CLIP: return minimum(maximum(a, b), c);
    case OP_RELU: return maximum(a, ZERO);
    case OP_SIGN: return a > ZERO ? ONE : a < ZERO ? -ONE : a;
    case OP_EQUAL: return a == b ? ONE : ZERO;
    case OP_NOT_EQUAL: return a != b ? ONE : ZERO;
    case OP_LESS: return a < b ? ONE : ZERO;
    case OP_LESS_EQUAL: return a <= b ? ONE : ZERO;
    case OP_GREATER: return a > b ? ONE : ZERO;
    case OP_GREATER_EQUAL: return a >= b ? ONE : ZERO;
#if IS_FLOAT
    case OP_ISNAN: return IS_NAN(a) ? ONE : ZERO;
    case OP_NEGATIVE: return -a;
    case OP_ABS: return fabs(a);
    case OP_DIVIDE: return divide(a, b);
    case OP_SQRT: return square_root(a);
    case OP_RSQRT: return divide(ONE, square_root(a));
    case OP_FLOOR: return floor(a);
    case OP_CEIL: return ceil(a);
    case OP_TRUNC: return trunc(a);
    case OP_ROUND: return rint(a);
#else
    case OP_NEGATIVE: return WRAPPING(ZERO, -, a);
    case OP_ABS: return a < ZERO ? WRAPPING(ZERO, -, a) : a;
    case OP_FLOOR_DIVIDE:
    case OP_REMAINDER: return floored(a, b, op == OP_REMAINDER);
    case OP_POW: return power(a, b);
    case OP_BITWISE_AND: return a & b;
    case OP_BITWISE_OR: return a | b;
    case OP_BITWISE_XOR: return a ^ b;
    case OP_BITWISE_INVERT: return a ^ SPLAT(IS_SIGNED ? -1 : HIGHEST);
    case OP_BITWISE_LEFT_SHIFT: return shifts_out(b) ? ZERO : WRAPPING(a, <<, b);
    case OP_BITWISE_RIGHT_SHIFT: return shifts_out(b) ? (a < ZERO ? ~ZERO : ZERO) : a >> b;
#endif
  }
  return ZERO;
}

#pragma OPENCL FP_CONTRACT DEFAULT
