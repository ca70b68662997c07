/* Functions that are both elementwise ops and epilogues of a matrix product. */

#if IS_FLOAT64
#define REAL(literal) literal
#else
#define REAL(literal) literal##f
#endif

#if IS_FLOAT64
INLINE value_v gelu(value_v x) { return x * 0.5 * (1.0 + erf(x * 0.70710678118654752440)); }
#elif IS_FLOAT
/* The normal distribution's tail by Abramowitz and Stegun's 7.1.26, whose error is below a float's
 * epsilon. The built-in erf takes several times as long. */
INLINE value_v gelu(value_v x) {
  value_v t = divide(SPLAT(1), 1.0f + 0.3275911f * M_SQRT1_2_F * fabs(x));
  value_v series = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
  series = t * (0.254829592f + t * (-0.284496736f + t * series));
  value_v tail = 0.5f * series * exp(-0.5f * x * x);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}
#endif

#if IS_FLOAT
/* As x * sigmoid(2 u), which equals x / 2 * (1 + tanh(u)) and does not cancel. */
INLINE value_v gelu_tanh(value_v x) {
  value_v twice_u = x * REAL(1.5957691216057307118) * (REAL(1.0) + REAL(0.044715) * x * x);
  return divide(x, REAL(1.0) + exp(-twice_u));
}
#endif
