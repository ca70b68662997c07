/* Transcendental functions of float vectors. The polynomials are minimax fits of the relative
 * error, and tests/plugins/custom_cpu/test_accuracy.py holds each function to its bound. */
#pragma once

#include "kernels/simd/vector.h"

#define SIGN_BIT 0x80000000u
/* Adding this rounds to a whole number, and leaves it in the low bits. */
#define ROUNDING_SHIFT 0x1.8p23f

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
  const floats shift = splat(ROUNDING_SHIFT);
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

/* Accurate near 1 too, where models go on to compute 1 + erf(x) for negative x. */
ALWAYS_INLINE floats vector_erf(floats x) {
  floats a = at_most(magnitude(x), splat(4.0f)), s = a * a;
  floats p = 4.917512732e-03f + s * -5.631245745e-04f; /* erf(a) / a - 1, below 1 */
  p = -2.671128219e-02f + s * p;
  p = 1.128017924e-01f + s * p;
  p = -3.761232610e-01f + s * p;
  p = 1.283791225e-01f + s * p;
  floats q = -3.183165175e-03f + a * 2.101877620e-04f; /* log(erfc(a)) / a, from 1 on */
  q = 2.278624418e-02f + a * q;
  q = -1.050969240e-01f + a * q;
  q = -6.358461980e-01f + a * q;
  q = -1.128475639e+00f + a * q;
  return with_sign_of(x, choose(a > 1.0f, 1.0f - vector_exp_of_negative(a * q), a + a * p));
}

ALWAYS_INLINE floats vector_sigmoid(floats x) {
  floats e = vector_exp_of_negative(-magnitude(x));
  return choose(x < 0.0f, e, splat(1.0f)) / (1.0f + e);
}

/* x times the normal distribution's mass below x. The mass need only be accurate beside 1, so one
 * polynomial serves, weighted for the absolute error of the tail. */
ALWAYS_INLINE floats vector_gelu(floats x) {
  floats a = magnitude(x);
  floats q = -1.828161477e-05f + a * 4.128349128e-06f; /* log2 of the mass beyond a */
  q = -5.300294725e-04f + a * q;
  q = 7.543552296e-03f + a * q;
  q = -5.279379436e-02f + a * q;
  q = -4.591253189e-01f + a * q;
  q = -1.151112585e+00f + a * q;
  q = -1.0f + a * q;
  floats shifted = q + ROUNDING_SHIFT, r = q - (shifted - ROUNDING_SHIFT);
  floats p = 9.671516677e-03f + r * 1.326473878e-03f; /* 2^r */
  p = 5.550733753e-02f + r * p;
  p = 2.402224202e-01f + r * p;
  p = 6.931469776e-01f + r * p;
  p = 1.0f + r * p;
  floats tail = (floats)(((words)p + ((words)shifted << 23)) & (words)(a < 6.0f));
  return x * choose(x < 0.0f, tail, 1.0f - tail);
}

/* (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel where u is negative. */
#define GELU_LINEAR 1.5957691216057308 /* 2 sqrt(2 / pi) */
#define GELU_CUBIC (0.044715 * GELU_LINEAR)

ALWAYS_INLINE floats vector_gelu_tanh(floats x) {
  return x * vector_sigmoid(x * ((float)GELU_LINEAR + (float)GELU_CUBIC * (x * x)));
}

ALWAYS_INLINE floats vector_silu(floats x) { return x * vector_sigmoid(x); }

#define HALF_PI 1.57079637f

/* The angle of the point (x, y), for coordinates that are not negative. `ratio` is the smaller one
 * over the larger. */
ALWAYS_INLINE floats first_quadrant(floats ratio, mask is_steep) {
  floats s = ratio * ratio;
  floats p = -1.636790699e-02f + s * 2.920686670e-03f;
  p = 4.321182867e-02f + s * p;
  p = -7.552211738e-02f + s * p;
  p = 1.066600353e-01f + s * p;
  p = -1.421105504e-01f + s * p;
  p = 1.999377280e-01f + s * p;
  p = -3.333315273e-01f + s * p;
  floats angle = ratio + ratio * s * p;
  return choose(is_steep, HALF_PI - angle, angle);
}

ALWAYS_INLINE floats vector_atan(floats x) {
  floats a = magnitude(x);
  return with_sign_of(x, first_quadrant(choose(a > 1.0f, 1.0f / a, a), a > 1.0f));
}

ALWAYS_INLINE floats vector_atan2(floats y, floats x) {
  floats rise = magnitude(y), run = magnitude(x);
  mask is_steep = rise > run;
  floats ratio = choose(is_steep, run, rise) / choose(is_steep, rise, run);
  ratio = choose(rise == run, choose(run == 0.0f, run, splat(1.0f)), ratio); /* 0 / 0, inf / inf */
  floats angle = first_quadrant(ratio, is_steep);
  return with_sign_of(y, choose((mask)x < 0, 2 * HALF_PI - angle, angle));
}

/* asin(a) up to 1/2, and acos(a) / 2 from there on. */
ALWAYS_INLINE floats reduced_asin(floats a) {
  floats s = choose(a > 0.5f, 0.5f - 0.5f * a, a * a);
  a = choose(a > 0.5f, square_root(s), a);
  floats p = 2.417949937e-02f + s * 4.216633627e-02f;
  p = 4.547037883e-02f + s * p;
  p = 7.495297622e-02f + s * p;
  p = 1.666675248e-01f + s * p;
  return a + a * s * p;
}

ALWAYS_INLINE floats vector_asin(floats x) {
  floats a = magnitude(x), angle = reduced_asin(a);
  return with_sign_of(x, choose(a > 0.5f, HALF_PI - 2.0f * angle, angle));
}

ALWAYS_INLINE floats vector_acos(floats x) {
  floats a = magnitude(x), angle = reduced_asin(a);
  floats far = choose(x < 0.0f, 2 * HALF_PI - 2.0f * angle, 2.0f * angle);
  return choose(a > 0.5f, far, HALF_PI - with_sign_of(x, angle));
}
