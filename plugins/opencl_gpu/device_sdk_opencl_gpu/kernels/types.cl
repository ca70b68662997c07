/* The types of a program, which is built for one dtype. The plugin defines:
 *
 *   STORED       the unsigned type as wide as the dtype
 *   VALUE        the type that it is computed in: float for the half types, uchar for bool
 *   BITS, MASK   the unsigned and the signed type as wide as VALUE
 *   LOWEST, HIGHEST, IS_FLOAT, IS_SIGNED, IS_FLOAT16, IS_BFLOAT16, IS_FLOAT64, IS_INT64
 *   HAS_FLOAT64  whether the device has double precision
 *   INDEX        int, or long where an operand is too large for that
 *   WIDTH        the elements that a work-item handles at once, as one vector: 4, 8 or 16
 *   STINT        the vectors that it handles in turn, where work-items are independent
 *   GROUP        the work-group size, a power of two
 */

#if HAS_FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define VECTOR(name) JOIN(name, WIDTH)
#define AS(type, vector) JOIN(as_, VECTOR(type))(vector)
#define CONVERT(type, vector) JOIN(convert_, VECTOR(type))(vector)

#define INLINE static inline __attribute__((always_inline))
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void

typedef INDEX index_t;
typedef JOIN(INDEX, 4) index4;
typedef VALUE value_t;
typedef VECTOR(VALUE) value_v;
typedef VECTOR(STORED) stored_v;
typedef VECTOR(BITS) bits_v;
typedef VECTOR(MASK) mask_v;

#define SPLAT(scalar) ((value_v)((value_t)(scalar)))

#if WIDTH == 4
#define POSITIONS (mask_v)(0, 1, 2, 3)
#elif WIDTH == 8
#define POSITIONS (mask_v)(0, 1, 2, 3, 4, 5, 6, 7)
#else
#define POSITIONS (mask_v)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#endif

/* Signed overflow is undefined, so integers add, subtract and multiply as unsigned ones. */
#if IS_FLOAT
#define WRAPPING(a, operation, b) ((a)operation(b))
#else
#define WRAPPING(a, operation, b) AS(VALUE, AS(BITS, a) operation AS(BITS, b))
#endif

/* Unlike isnan, this takes integers too. */
#define IS_NAN(x) ((x) != (x))

/* Unlike the built-in functions, these propagate NaN. */
INLINE value_v maximum(value_v a, value_v b) { return ((a > b) | IS_NAN(a)) ? a : b; }
INLINE value_v minimum(value_v a, value_v b) { return ((a < b) | IS_NAN(a)) ? a : b; }

INLINE VECTOR(ushort) float16_bits(VECTOR(float) x) {
  VECTOR(ushort) bits;
  JOIN(VECTOR(vstore_half), _rte)(x, 0, (private half *)&bits);
  return bits;
}

/* Rounds to nearest even. Rounding could carry a NaN into infinity, so those are set apart. */
INLINE VECTOR(ushort) bfloat16_bits(VECTOR(float) x) {
  VECTOR(uint) bits = AS(uint, x);
  VECTOR(uint) rounded = bits + 0x7FFFu + ((bits >> 16) & 1u);
  return CONVERT(ushort, (x != x ? bits | 0x400000u : rounded) >> 16);
}

/* Between what memory holds and what is computed with. None of this needs cl_khr_fp16. */
#if IS_FLOAT16
INLINE value_v widen(stored_v x) { return VECTOR(vload_half)(0, (private const half *)&x); }
INLINE stored_v narrow(value_v x) { return float16_bits(x); }
#elif IS_BFLOAT16
INLINE value_v widen(stored_v x) { return AS(float, CONVERT(uint, x) << 16); }
INLINE stored_v narrow(value_v x) { return bfloat16_bits(x); }
#else
INLINE value_v widen(stored_v x) { return AS(VALUE, x); }
INLINE stored_v narrow(value_v x) { return AS(STORED, x); }
#endif

/* The same for one element, in memory. */
#if IS_FLOAT16
INLINE value_t load_one(global const STORED *x) { return vload_half(0, (global const half *)x); }
INLINE void store_one(global STORED *x, value_t value) {
  vstore_half_rte(value, 0, (global half *)x);
}
#else
INLINE value_t load_one(global const STORED *x) { return widen((stored_v)(*x)).s0; }
INLINE void store_one(global STORED *x, value_t value) { *x = narrow(SPLAT(value)).s0; }
#endif
