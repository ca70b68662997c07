/* Between floats and 8-bit integers. Signedness is data, so one program serves int8 and uint8: a
 * `flip` is 128 for int8 and 0 for uint8, and `byte ^ flip` is the value plus `flip`. */

typedef VECTOR(uchar) bytes_v;
typedef VECTOR(short) short_v;
typedef VECTOR(int) int_v;

/* The value plus its flip. The flip cancels between an element and its zero point. */
INLINE short_v flipped(bytes_v bytes, int flip) { return CONVERT(short, bytes ^ (uchar)flip); }

/* The same for one element. An absent zero point is 0. */
INLINE short load_flipped(OPERAND(x), index_t at, int flip) {
  return (x_buffer ? ELEMENTS(uchar, x)[at] : 0) ^ flip;
}

/* IEEE's a / b, unless that is subnormal. OpenCL's own may be 2.5 ulps off, so this divides the
 * significands as integers, and keeps a last bit that tells whether anything remained. */
static float divide_exactly(float a, float b) {
  if (!isfinite(a) || !isfinite(b) || a == 0 || b == 0) return a / b;
  int above, below;
  ulong dividend = (ulong)(uint)(frexp(fabs(a), &above) * 0x1p24f) << 30;
  ulong divisor = (uint)(frexp(fabs(b), &below) * 0x1p24f);
  uint quotient = dividend / divisor;
  quotient |= quotient * divisor != dividend;
  float magnitude = ldexp(convert_float_rte(quotient), above - below - 30);
  return (a < 0) != (b < 0) ? -magnitude : magnitude;
}

/* Adding this to a small float rounds it to a whole number, ties to even, in the low bits. */
#define ROUNDER 0x1.8p23f

/* These two are fabs and all, which some runtimes do not inline. */
INLINE value_v size_of(value_v x) { return AS(float, AS(uint, x) & 0x7FFFFFFFu); }
INLINE bool is_all(mask_v mask) {
#if WIDTH == 4
  return mask.s0 & mask.s1 & mask.s2 & mask.s3;
#else
  long2 halves = as_long2(convert_char16(mask));
  return (halves.s0 & halves.s1) == -1;
#endif
}

/* Far enough out to saturate with any zero point. NaN stays. */
INLINE value_v limited(value_v x) {
  x = x < -512.0f ? SPLAT(-512) : x;
  return x > 512.0f ? SPLAT(512) : x;
}

/* x / scale, rounded as IEEE's quotient would be, plus `zero`, saturated; `zero` for NaN. A product
 * with the reciprocal settles all but the few elements that it leaves within 8 ulps of a tie. */
INLINE bytes_v quantised(value_v x, value_v scale, short_v zero, int flip) {
  value_v reciprocal = 1.0f / scale, steps = limited(x * reciprocal);
  value_v rounded = steps + ROUNDER;
  mask_v settled = (size_of(steps - (rounded - ROUNDER)) < 0.5f - size_of(steps) * 0x1p-20f) &
                   (size_of(reciprocal) >= FLT_MIN) & (size_of(reciprocal) <= FLT_MAX);
  if (!is_all(settled)) {
    divisible_uint a = {AS(uint, x)}, b = {AS(uint, scale)}, done = {AS(uint, settled)};
#pragma unroll 1
    for (int i = 0; i < WIDTH; i++) {
      if (done.parts[i]) continue;
      a.parts[i] = as_uint(divide_exactly(as_float(a.parts[i]), as_float(b.parts[i])));
    }
    steps = settled ? steps : limited(widen(a.whole));
    rounded = (IS_NAN(steps) ? SPLAT(0) : steps) + ROUNDER;
  }
  int_v whole = AS(int, rounded) - as_int(ROUNDER) + CONVERT(int, zero);
  whole = whole < 0 ? (int_v)0 : whole > 255 ? (int_v)255 : whole;
  return CONVERT(uchar, whole) ^ (uchar)flip;
}
