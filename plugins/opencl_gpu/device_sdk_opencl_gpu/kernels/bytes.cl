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

/* Adding this to a small float rounds it to a whole number, ties to even, in the low bits. */
#define ROUNDER 0x1.8p23f

/* Far enough out to saturate with any zero point. NaN stays. */
INLINE value_v limited(value_v x) {
  x = x < -512.0f ? SPLAT(-512) : x;
  return x > 512.0f ? SPLAT(512) : x;
}

/* x / scale, rounded to even, plus `zero`, saturated; `zero` for NaN. */
INLINE bytes_v quantized(value_v x, value_v scale, short_v zero, int flip) {
  value_v steps = limited(divide(x, scale));
  value_v rounded = (IS_NAN(steps) ? SPLAT(0) : steps) + ROUNDER;
  int_v whole = AS(int, rounded) - as_int(ROUNDER) + CONVERT(int, zero);
  whole = whole < 0 ? (int_v)0 : whole > 255 ? (int_v)255 : whole;
  return CONVERT(uchar, whole) ^ (uchar)flip;
}
