/* The costly elementwise ops of floats, for map.cl. They have a program of their own, so that the
 * cheap ones neither wait for their build nor pay for their registers. */

/* Python's // and %. */
INLINE value_v floored(value_v a, value_v b, bool remainder) {
  value_v rest = fmod(a, b);
  mask_v rounded_up = (rest != SPLAT(0)) & ((rest < SPLAT(0)) != (b < SPLAT(0)));
  if (remainder) return copysign(rounded_up ? rest + b : rest, b);
  value_v quotient = rint((a - rest) / b) - (rounded_up ? SPLAT(1) : SPLAT(0));
  mask_v unbounded = (b == SPLAT(0)) | (fmax(fabs(a), fabs(b)) == SPLAT(INFINITY));
  return unbounded ? a / b : copysign(quotient, a / b);
}

/* PoCL 3.0 gets a vector's tiny angles wrong if it also has a huge one, so they are kept apart. */
INLINE value_v wave(value_v x, bool sine) {
  mask_v small = fabs(x) < SPLAT(100);
  value_v angles = small ? x : SPLAT(0), y = sine ? sin(angles) : cos(angles);
  if (all(small)) return y;
  value_v large = sine ? sin(x) : cos(x);
  return small ? y : large;
}

INLINE value_v apply(int op, value_v a, value_v b, value_v c) {
  switch (op) {
    case OP_EXP: return exp(a);
    case OP_EXPM1: return expm1(a);
    case OP_LOG: return log(a);
    case OP_LOG1P: return log1p(a);
    case OP_SIN:
    case OP_COS: return wave(a, op == OP_SIN);
    case OP_TANH: return tanh(a);
    case OP_ERF: return erf(a);
    case OP_POW: return pow(a, b);
    case OP_SIGMOID: return SPLAT(1) / (SPLAT(1) + exp(-a));
    case OP_GELU: return gelu(a);
    case OP_GELU_TANH: return gelu_tanh(a);
    case OP_FLOOR_DIVIDE:
    case OP_REMAINDER: return floored(a, b, op == OP_REMAINDER);
  }
  return SPLAT(0);
}
