/* The costly elementwise ops of floats, for map.cl. They have a program of their own, so that the
 * cheap ones neither wait for their build nor pay for their registers. */

/* With AVX-512, PoCL 3's pow and fmod of a double8 go wrong, or never return, when a zero or a
 * subnormal lies in another lane. So doubles go to these two one at a time. */
INLINE value_v power_or_rest(value_v a, value_v b, bool power) {
#if IS_FLOAT64
  union {
    value_v whole;
    value_t parts[WIDTH];
  } x = {a}, y = {b};
#pragma unroll 1
  for (int i = 0; i < WIDTH; i++) {
    x.parts[i] = power ? pow(x.parts[i], y.parts[i]) : fmod(x.parts[i], y.parts[i]);
  }
  return x.whole;
#else
  return power ? pow(a, b) : fmod(a, b);
#endif
}

/* Python's // and %. */
INLINE value_v floored(value_v a, value_v b, bool remainder) {
  value_v unit = SPLAT(1);
#if !IS_FLOAT64
  /* The rest of a tiny b decides the result, and a device may flush it. So both are scaled up. */
  mask_v is_tiny = fabs(b) < SPLAT(0x1p-100f);
  value_v factor = is_tiny ? SPLAT(0x1p48f) : unit;
  unit = is_tiny ? SPLAT(0x1p-48f) : unit;
  b *= factor;
  mask_v may_overflow = is_tiny & (fabs(a) > SPLAT(1));
  if (remainder && any(may_overflow)) a = may_overflow ? fmod(a, b) : a;
  a *= factor;
#endif
  value_v rest = power_or_rest(a, b, false);
  mask_v rounded_up = (rest != SPLAT(0)) & ((rest < SPLAT(0)) != (b < SPLAT(0)));
  if (remainder) return copysign(rounded_up ? rest + b : rest, b) * unit;
  value_v quotient = rint(divide(a - rest, b)) - (rounded_up ? SPLAT(1) : SPLAT(0));
  mask_v unbounded = (b == SPLAT(0)) | (fmax(fabs(a), fabs(b)) == SPLAT(INFINITY));
  return unbounded ? divide(a, b) : copysign(quotient, divide(a, b));
}

/* PoCL 3 gets a vector's tiny angles wrong if it also has a huge one, so they are kept apart. */
INLINE value_v wave(value_v x, bool sine) {
  mask_v small = fabs(x) < SPLAT(100);
  value_v angles = small ? x : SPLAT(0), y = sine ? sin(angles) : cos(angles);
  if (all(small)) return y;
  value_v large = sine ? sin(x) : cos(x);
  return small ? y : large;
}

INLINE value_v apply(int op, value_v a, value_v b, value_v c) {
  switch (ONLY_OP < 0 ? op : ONLY_OP) {
    case OP_EXP: return exp(a);
    case OP_EXPM1: return expm1(a);
    case OP_LOG: return log(a);
    case OP_LOG1P: return log1p(a);
    case OP_SIN:
    case OP_COS: return wave(a, op == OP_SIN);
    case OP_TANH: return tanh(a);
    case OP_ERF: return erf(a);
    case OP_POW: return power_or_rest(a, b, true);
    case OP_SIGMOID: return divide(SPLAT(1), SPLAT(1) + exp(-a));
    case OP_SILU: return divide(a, SPLAT(1) + exp(-a));
    case OP_GELU: return gelu(a);
    case OP_GELU_TANH: return gelu_tanh(a);
    case OP_FLOOR_DIVIDE:
    case OP_REMAINDER: return floored(a, b, op == OP_REMAINDER);
  }
  return SPLAT(0);
}
