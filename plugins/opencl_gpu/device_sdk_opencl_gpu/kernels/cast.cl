/* Conversions from the program's dtype to any other. */

typedef struct {
  Space space; /* out, x */
  index_t target;
} CastPlan;

/* Converting to an unsigned type wraps an integer, but is undefined for a negative float. */
#if IS_FLOAT
#define WRAPPED(type, through, x) CONVERT(type, CONVERT(through, x))
#else
#define WRAPPED(type, through, x) CONVERT(type, x)
#endif

INLINE void store_as(int target, OPERAND(out), Run run, value_v x) {
#define PUT(type, vector) STORE_BITS(type, out, run, s0, vector)
  switch (target) {
    case TO_BOOL: PUT(uchar, CONVERT(uchar, -(x != SPLAT(0)))); break;
    case TO_INT8:
    case TO_UINT8: PUT(uchar, WRAPPED(uchar, int, x)); break;
    case TO_INT16:
    case TO_UINT16: PUT(ushort, WRAPPED(ushort, int, x)); break;
    case TO_INT32: PUT(uint, WRAPPED(uint, int, x)); break;
    case TO_UINT32: PUT(uint, CONVERT(uint, x)); break;
    case TO_INT64: PUT(ulong, WRAPPED(ulong, long, x)); break;
    case TO_UINT64: PUT(ulong, CONVERT(ulong, x)); break;
    case TO_FLOAT16: PUT(ushort, float16_bits(CONVERT(float, x))); break;
    case TO_BFLOAT16: PUT(ushort, bfloat16_bits(CONVERT(float, x))); break;
    case TO_FLOAT32: PUT(uint, AS(uint, CONVERT(float, x))); break;
#if HAS_FLOAT64
    case TO_FLOAT64: PUT(ulong, AS(ulong, CONVERT(double, x))); break;
#endif
  }
#undef PUT
}

KERNEL cast(OPERAND(out), OPERAND(x), constant CastPlan *plan) {
  FOR_RUNS(number, plan->space.runs) {
    Run run = find_run(&plan->space, number);
    store_as(plan->target, PASS(out), run, LOAD(x, run, s1));
  }
}

#if IS_INT64
KERNEL iota(OPERAND(out), constant CastPlan *plan) {
  FOR_RUNS(number, plan->space.runs) {
    store_as(plan->target, PASS(out), find_run(&plan->space, number), number * WIDTH + POSITIONS);
  }
}
#endif
