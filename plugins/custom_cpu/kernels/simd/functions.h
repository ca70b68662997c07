/* Transcendental functions of float vectors. The polynomials are minimax fits of the relative
 * error, and tests/plugins/custom_cpu/test_accuracy.py holds each function to its bound. */
#ifndef KERNELS_SIMD_FUNCTIONS_H
#define KERNELS_SIMD_FUNCTIONS_H

#include "kernels/simd/vector.h"

#define SIGN_BIT 0x80000000u

ALWAYS_INLINE floats magnitude(floats x) { return (floats)((words)x & ~SIGN_BIT); }

/* `y` is not negative. */
ALWAYS_INLINE floats with_sign_of(floats x, floats y) {
  return (floats)((words)y | ((words)x & SIGN_BIT));
}

/* For n from -126 to 127. */
ALWAYS_INLINE floats two_to_the(words n) { return (floats)((n + 127) << 23); }

/* exp(x) = 2^exponent * (1 + fraction) */
typedef struct {
  words exponent;
  floats fraction;
} exp_parts;

ALWAYS_INLINE exp_parts split_exp(floats x) {
  /* Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits. */
  const floats shift = splat(0x1.8p23f);
  floats shifted = x * 1.44269504f + shift;
  floats n = shifted - shift;
  /* The first part of ln 2 is so short that its product with n is exact. */
  floats r = (x - n * 0x1.62e4p-1f) - n * 1.42860682e-6f;
  floats p = 0.00836653821f + r * 0.0013882519f;
  p = 0.0416672006f + r * p;
  p = 0.166665435f + r * p;
  p = 0.49999997f + r * p;
  return (exp_parts){.exponent = (words)shifted - (words)shift, .fraction = r + r * r * p};
}

ALWAYS_INLINE floats vector_exp(floats x) {
  exp_parts e = split_exp(at_most(at_least(x, splat(-105.0f)), splat(89.0f)));
  /* Scaling in two steps reaches the subnormals and infinity. */
  words half = (words)((mask)e.exponent >> 1);
  return (1.0f + e.fraction) * two_to_the(half) * two_to_the(e.exponent - half);
}

/* A quicker exp for x <= 0, which gives 0 in place of a subnormal. */
ALWAYS_INLINE floats vector_exp_of_negative(floats x) {
  exp_parts e = split_exp(x);
  floats scale = two_to_the(e.exponent);
  return (floats)((mask)(scale + scale * e.fraction) & ~(x < -87.34f));
}

ALWAYS_INLINE floats vector_tanh(floats x) {
  exp_parts e = split_exp(2.0f * at_most(magnitude(x), splat(10.0f)));
  floats scale = two_to_the(e.exponent);
  floats expm1 = scale * e.fraction + (scale - 1.0f);
  return with_sign_of(x, expm1 / (expm1 + 2.0f));
}

ALWAYS_INLINE floats vector_erf(floats x) {
  floats a = magnitude(x), s = a * a;
  floats p = 0.000284882059f + s * 2.05008723e-06f;
  p = 0.00376559678f + s * p;
  p = 0.0527486578f + s * p;
  p = 0.190406024f + s * p;
  p = 1.12837911f + s * p;
  floats q = 0.00116253027f + s * 3.8091679e-05f;
  q = 0.0149691748f + s * q;
  q = 0.11410892f + s * q;
  q = 0.502075672f + s * q;
  q = 1.0f + s * q;
  /* The fit ends where erf rounds to 1. */
  const floats one = splat(1.0f);
  return with_sign_of(x, choose(a > 3.92f, one, at_most(a * p / q, one)));
}

ALWAYS_INLINE floats vector_sigmoid(floats x) {
  floats e = vector_exp_of_negative(-magnitude(x));
  return choose(x < 0.0f, e, splat(1.0f)) / (1.0f + e);
}

ALWAYS_INLINE floats vector_gelu(floats x) {
  return 0.5f * x * (1.0f + vector_erf(x * 0.707106781f));
}

/* (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel where u is negative. */
#define GELU_LINEAR 1.5957691216057308 /* 2 sqrt(2 / pi) */
#define GELU_CUBIC (0.044715 * GELU_LINEAR)

ALWAYS_INLINE floats vector_gelu_tanh(floats x) {
  return x * vector_sigmoid(x * ((float)GELU_LINEAR + (float)GELU_CUBIC * (x * x)));
}

#endif
