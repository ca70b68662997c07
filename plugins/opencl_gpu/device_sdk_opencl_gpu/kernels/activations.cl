/* Functions that are both elementwise ops and epilogues of a matrix product. */

#if IS_FLOAT64
#define REAL(literal) literal
#else
#define REAL(literal) literal##f
#endif

#if IS_FLOAT
INLINE value_v gelu(value_v x) {
  return x * REAL(0.5) * (REAL(1.0) + erf(x * REAL(0.70710678118654752440)));
}

/* As x * sigmoid(2 u), which equals x / 2 * (1 + tanh(u)) and does not cancel. */
INLINE value_v gelu_tanh(value_v x) {
  value_v twice_u = x * REAL(1.5957691216057307118) * (REAL(1.0) + REAL(0.044715) * x * x);
  return x / (REAL(1.0) + exp(-twice_u));
}
#endif
