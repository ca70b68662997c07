/* Stores the program's dtype as any other, with conversions.cl. */

typedef struct {
  Space space; /* out, x */
  index_t target;
} CastPlan;

INLINE void store_as(int target, OPERAND(out), Run run, value_v x) {
#define PUT(type, vector) STORE_BITS(type, out, run, s0, vector)
  switch (target) {
    case TO_BOOL: PUT(uchar, to_bool(x)); break;
    case TO_INT8:
    case TO_UINT8: PUT(uchar, to_int8(x)); break;
    case TO_INT16:
    case TO_UINT16: PUT(ushort, to_int16(x)); break;
    case TO_INT32: PUT(uint, to_int32(x)); break;
    case TO_UINT32: PUT(uint, to_uint32(x)); break;
    case TO_INT64: PUT(ulong, to_int64(x)); break;
    case TO_UINT64: PUT(ulong, to_uint64(x)); break;
    case TO_FLOAT16: PUT(ushort, to_float16(x)); break;
    case TO_BFLOAT16: PUT(ushort, to_bfloat16(x)); break;
    case TO_FLOAT32: PUT(uint, to_float32(x)); break;
#if HAS_FLOAT64
    case TO_FLOAT64: PUT(ulong, to_float64(x)); break;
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
