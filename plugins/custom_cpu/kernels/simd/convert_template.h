/* The casts from one compute type; see each_type.h. */

/* C leaves a float that does not fit an integer undefined. Here it becomes `lowest`. */
#undef TO_INTEGER
#if T_IS_FLOAT
#define TO_INTEGER(lowest, end) (x >= (T)(lowest) && x < (T)(end) ? x : (T)(lowest))
#else
#define TO_INTEGER(lowest, end) x
#endif

UNARY_MAP(TYPED(uint8_from), T, uint8_t, TO_INTEGER(0, 0x1p8))
UNARY_MAP(TYPED(int32_from), T, int32_t, TO_INTEGER(-0x1p31, 0x1p31))
UNARY_MAP(TYPED(int64_from), T, int64_t, TO_INTEGER(-0x1p63, 0x1p63))
UNARY_MAP(TYPED(uint64_from), T, uint64_t, TO_INTEGER(0, 0x1p64))
UNARY_MAP(TYPED(float32_from), T, float, x)
UNARY_MAP(TYPED(float64_from), T, double, x)
