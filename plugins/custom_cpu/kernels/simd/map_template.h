/* The maps of one compute type; see each_type.h. */

BINARY(add, T, WRAPPING(a) + WRAPPING(b))
BINARY(subtract, T, WRAPPING(a) - WRAPPING(b))
BINARY(multiply, T, WRAPPING(a) * WRAPPING(b))
BINARY(maximum, T, LARGER(a, b))
BINARY(minimum, T, SMALLER(a, b))
BINARY(equal, uint8_t, a == b)
BINARY(not_equal, uint8_t, a != b)
BINARY(less, uint8_t, a < b)
BINARY(less_equal, uint8_t, a <= b)
UNARY(is_nonzero, uint8_t, x != 0)
UNARY(negative, T, -WRAPPING(x))
UNARY(relu, T, x <= 0 ? 0 : x)
UNARY(sign, T, x > 0 ? 1 : x == 0 || IS_NAN(x) ? x : (T)-1)

static void TYPED(greater)(void *out, const void *const in[], int64_t count) {
  TYPED(less)(out, (const void *[]){in[1], in[0]}, count);
}

static void TYPED(greater_equal)(void *out, const void *const in[], int64_t count) {
  TYPED(less_equal)(out, (const void *[]){in[1], in[0]}, count);
}

static void TYPED(clip)(void *out, const void *const in[], int64_t count) {
  const T *xs = in[0], *lows = in[1], *highs = in[2];
  INDEPENDENT for (int64_t i = 0; i < count; i++) {
    T x = xs[i], low = lows[i], high = highs[i];
    T raised = LARGER(x, low);
    ((T *)out)[i] = SMALLER(raised, high);
  }
}

#if T_IS_FLOAT

#define LIBM(name) _Generic((T)0, float: name##f, double: name)

UNARY(abs, T, LIBM(fabs)(x))
UNARY(ceil, T, LIBM(ceil)(x))
UNARY(cos, T, LIBM(cos)(x))
UNARY(expm1, T, LIBM(expm1)(x))
UNARY(floor, T, LIBM(floor)(x))
UNARY(isnan, uint8_t, IS_NAN(x))
UNARY(log, T, LIBM(log)(x))
UNARY(log1p, T, LIBM(log1p)(x))
UNARY(round, T, LIBM(rint)(x))
UNARY(rsqrt, T, 1 / LIBM(sqrt)(x))
UNARY(sin, T, LIBM(sin)(x))
UNARY(sqrt, T, LIBM(sqrt)(x))
UNARY(trunc, T, LIBM(trunc)(x))
UNARY(square, T, (x) * (x))
UNARY(cube, T, (x) * (x) * (x))
BINARY(divide, T, a / b)
BINARY(floor_divide, T, floored_quotient(a, b))
BINARY(remainder, T, floored_remainder(a, b))
BINARY(general_pow, T, LIBM(pow)(a, b))

/* Exported models write squares and cubes as powers, and multiplying is many times quicker. */
static void TYPED(pow)(void *out, const void *const in[], int64_t count) {
  const T *exponents = in[1];
  T first = exponents[0];
  if ((first == 2 || first == 3) &&
      memcmp(exponents, exponents + 1, (size_t)(count - 1) * sizeof(T)) == 0) {
    (first == 2 ? TYPED(square) : TYPED(cube))(out, in, count);
  } else {
    TYPED(general_pow)(out, in, count);
  }
}

#else

/* `x < 0`, in a form that compilers do not warn about where T is unsigned. */
#define IS_NEGATIVE(x) ((x) <= 0 && (x) != 0)
#define WIDTH (8 * sizeof(T))

/* Dividing the lowest value by -1 traps, so -1 is never a divisor. */
static T TYPED(quotient_of)(T a, T b) {
  if (b == 0) return 0;
  if (IS_NEGATIVE(b) && b == (T)-1) return (T)(0 - WRAPPING(a));
  return (T)(a / b - (a % b != 0 && IS_NEGATIVE(a) != IS_NEGATIVE(b)));
}

static T TYPED(remainder_of)(T a, T b) {
  if (b == 0) return 0;
  return (T)(WRAPPING(a) - WRAPPING(TYPED(quotient_of)(a, b)) * WRAPPING(b));
}

static T TYPED(power_of)(T a, T b) {
  if (IS_NEGATIVE(b)) return a == 1 || a == (T)-1 ? (b & 1 ? a : 1) : 0;
  T_WRAPPING result = 1, factor = WRAPPING(a);
  for (; b != 0; b >>= 1, factor *= factor) {
    if (b & 1) result *= factor;
  }
  return (T)result;
}

UNARY(abs, T, IS_NEGATIVE(x) ? (T)(0 - WRAPPING(x)) : x)
UNARY(bitwise_invert, T, ~x)
UNARY(is_zero, uint8_t, x == 0)
BINARY(bitwise_and, T, (a) & (b))
BINARY(bitwise_or, T, a | b)
BINARY(bitwise_xor, T, a ^ b)
BINARY(bitwise_left_shift, T, WRAPPING(b) < WIDTH ? WRAPPING(a) << b : 0)
BINARY(bitwise_right_shift, T, WRAPPING(b) < WIDTH ? a >> b : a >> (WIDTH - 1) >> 1)
BINARY(floor_divide, T, TYPED(quotient_of)(a, b))
BINARY(remainder, T, TYPED(remainder_of)(a, b))
BINARY(pow, T, TYPED(power_of)(a, b))

#endif

static map_routine *const TYPED(maps)[MAP_COUNT] = {
#if T_IS_FLOAT
    FLOAT_MAPS(ROUTINE)
#else
    [MAP_IS_ZERO] = TYPED(is_zero),
    INTEGER_MAPS(ROUTINE)
#endif
        COMMON_MAPS(ROUTINE) ROUTINE(MAP_IS_NONZERO, is_nonzero, CHEAP)};
