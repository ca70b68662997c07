/* A layer's activation, from activations.cl. */

#if IS_FLOAT
INLINE value_v activate(int activation, value_v y) {
  switch (activation) {
    case ACTIVATION_RELU: return maximum(y, SPLAT(0));
    case ACTIVATION_GELU: return gelu(y);
    case ACTIVATION_GELU_TANH: return gelu_tanh(y);
  }
  return y;
}
#endif
