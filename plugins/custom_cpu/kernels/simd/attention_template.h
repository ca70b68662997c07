/* Attention's routines for one compute type, but for `weigh`; see each_type.h. */
#if T_IS_FLOAT

static void TYPED(scale)(void *x, int64_t count, double factor) {
  for (int64_t i = 0; i < count; i++) ((T *)x)[i] *= (T)factor;
}

static void TYPED(add_scaled)(void *sums, const void *x, int64_t count, double factor) {
  INDEPENDENT for (int64_t i = 0; i < count; i++)((T *)sums)[i] += ((const T *)x)[i] * (T)factor;
}

/* Pair i starts at element i * step, and its second element lies `gap` further. */
ALWAYS_INLINE void TYPED(rotate_pairs)(T *out, const T *x, const T *cos, const T *sin,
                                       int64_t pairs, const int step, int64_t gap) {
  INDEPENDENT for (int64_t pair = 0; pair < pairs; pair++) {
    int64_t i = pair * step, j = i + gap;
    T first = x[i] * cos[i] - x[j] * sin[i], second = x[j] * cos[j] + x[i] * sin[j];
    out[i] = first;
    out[j] = second;
  }
}

static void TYPED(rotate)(void *out, const void *x, const void *cos, const void *sin, int64_t count,
                          bool interleaved) {
  if (interleaved) {
    TYPED(rotate_pairs)(out, x, cos, sin, count / 2, 2, 1);
  } else {
    TYPED(rotate_pairs)(out, x, cos, sin, count / 2, 1, count / 2);
  }
}

static const attention_routines TYPED(attention) = {.weigh = TYPED(weigh),
                                                    .scale = TYPED(scale),
                                                    .add_scaled = TYPED(add_scaled),
                                                    .rotate = TYPED(rotate)};

#endif
