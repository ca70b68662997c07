/* Conversions from the program's dtype to the bits of any other. */

/* Converting to an unsigned type wraps an integer, but is undefined for a negative float. */
#if IS_FLOAT
#define WRAPPED(type, through, x) CONVERT(type, CONVERT(through, x))
#else
#define WRAPPED(type, through, x) CONVERT(type, x)
#endif

INLINE VECTOR(uchar) to_bool(value_v x) { return CONVERT(uchar, -(x != SPLAT(0))); }
INLINE VECTOR(uchar) to_int8(value_v x) { return WRAPPED(uchar, int, x); }
INLINE VECTOR(uchar) to_uint8(value_v x) { return to_int8(x); }
INLINE VECTOR(ushort) to_int16(value_v x) { return WRAPPED(ushort, int, x); }
INLINE VECTOR(ushort) to_uint16(value_v x) { return to_int16(x); }
INLINE VECTOR(uint) to_int32(value_v x) { return WRAPPED(uint, int, x); }
INLINE VECTOR(uint) to_uint32(value_v x) { return CONVERT(uint, x); }
#if IS_SIGNED && !IS_INT64
/* Mesa 22.3 compares an int that has become a long wrongly with a constant, as the next op of a
 * chain may. So the sign is extended by arithmetic. */
INLINE VECTOR(ulong) to_int64(value_v x) {
  return CONVERT(ulong, to_uint32(x) ^ 0x80000000u) - 0x80000000ul;
}
INLINE VECTOR(ulong) to_uint64(value_v x) { return to_int64(x); }
#else
INLINE VECTOR(ulong) to_int64(value_v x) { return WRAPPED(ulong, long, x); }
INLINE VECTOR(ulong) to_uint64(value_v x) { return CONVERT(ulong, x); }
#endif
INLINE VECTOR(ushort) to_float16(value_v x) { return float16_bits(CONVERT(float, x)); }
INLINE VECTOR(ushort) to_bfloat16(value_v x) { return bfloat16_bits(CONVERT(float, x)); }
INLINE VECTOR(uint) to_float32(value_v x) { return AS(uint, CONVERT(float, x)); }
#if HAS_FLOAT64
INLINE VECTOR(ulong) to_float64(value_v x) { return AS(ulong, CONVERT(double, x)); }
#endif
