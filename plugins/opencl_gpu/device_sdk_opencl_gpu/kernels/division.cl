/* Division and square root of floats, rounded as IEEE 754 rounds them. Kernels use only these.
 *
 * OpenCL promises that for double. For float it allows 2.5 and 3 ulps, so that 41 / 41 may be less
 * than 1, unless the device offers correct rounding as a build option: ROUNDS_CORRECTLY. Without it
 * the device's result is an estimate, which is corrected in integers. It may be 32 ulps off. */

#if IS_FLOAT
INLINE value_v device_quotient(value_v a, value_v b) { return a / b; }
INLINE value_v device_root(value_v x) { return sqrt(x); }
#endif

#if IS_FLOAT64 || (IS_FLOAT && ROUNDS_CORRECTLY)
INLINE value_v divide(value_v a, value_v b) { return device_quotient(a, b); }
INLINE value_v square_root(value_v x) { return device_root(x); }
#elif IS_FLOAT
#define SIGN_BIT (-0x7FFFFFFF - 1)
#define INFINITE_BITS 0x7F800000
#define LEADING_ONE 0x800000

/* Of a float's bits: whether it is above zero, and finite. */
INLINE mask_v is_ordinary(mask_v bits) { return (bits > 0) & (bits < INFINITE_BITS); }

/* The significand, with its leading one at bit 23 even for a subnormal, and the biased exponent. */
INLINE mask_v take_apart(mask_v bits, mask_v *exponent) {
  mask_v is_subnormal = bits < LEADING_ONE, shift = (clz(bits) - 8) & is_subnormal;
  *exponent = is_subnormal ? 1 - shift : bits >> 23;
  return ((bits << shift) & (LEADING_ONE - 1)) | LEADING_ONE;
}

/* Oclgrind applies the scalar bounds of an integer clamp to the first lane alone. */
INLINE mask_v within(mask_v x, int low, int high) { return clamp(x, (mask_v)low, (mask_v)high); }

/* (whole << shift) - a * b, where that is small although both terms overflow. */
INLINE mask_v shortfall(mask_v whole, uint shift, mask_v a, mask_v b) {
  return AS(int, (AS(uint, whole) << shift) - AS(uint, a) * AS(uint, b));
}

INLINE value_v divide(value_v a, value_v b) {
  mask_v a_bits = AS(int, a) & ~SIGN_BIT, b_bits = AS(int, b) & ~SIGN_BIT, above, below;
  mask_v top = take_apart(a_bits, &above), bottom = take_apart(b_bits, &below);
  mask_v is_less = top < bottom, exponent = above - below + 127 + is_less;
  top += top & is_less;

  /* The first 25 bits of top / bottom, which is now from 1 to 2, and one for all that follow. */
  value_v estimate = device_quotient(CONVERT(float, top), CONVERT(float, bottom));
  mask_v digits = CONVERT(int, estimate * 0x1p24f);
  digits += shortfall(top, 24, digits, bottom) / bottom;
  mask_v rest = shortfall(top, 24, digits, bottom);
  digits = 2 * (digits + (rest < 0)) - (rest != 0);

  /* To nearest even. A subnormal keeps fewer bits, and a carry goes on into the exponent. */
  mask_v dropped = within(3 - exponent, 2, 27);
  digits += ((mask_v)1 << (dropped - 1)) - 1 + ((digits >> dropped) & 1);
  mask_v bits = (within(exponent - 1, 0, 253) << 23) + (digits >> dropped);
  bits = (exponent > 254 ? (mask_v)INFINITE_BITS : bits) | ((AS(int, a) ^ AS(int, b)) & SIGN_BIT);
  return (is_ordinary(a_bits) & is_ordinary(b_bits)) ? AS(float, bits) : device_quotient(a, b);
}

INLINE value_v square_root(value_v x) {
  mask_v exponent, square = take_apart(AS(int, x) & ~SIGN_BIT, &exponent);
  square <<= ~exponent & 1; /* the bias is odd */

  /* The root of square << 23 is nearest to `root` if -root < rest <= root. */
  mask_v root = CONVERT(int, device_root(CONVERT(float, square) * 0x1p23f));
  root += shortfall(square, 23, root, root) / (2 * root);
  mask_v rest = shortfall(square, 23, root, root);
  root += (rest <= -root) - (rest > root);
  mask_v bits = (((exponent + 125) >> 1) << 23) + root;
  return is_ordinary(AS(int, x)) ? AS(float, bits) : device_root(x);
}
#endif
