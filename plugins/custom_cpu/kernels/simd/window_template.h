/* The window routines of one compute type; see each_type.h. */
#if T_IS_FLOAT

typedef T V __attribute__((vector_size(VECTOR_BYTES), aligned(1)));
typedef __typeof__((V){0} < (V){0}) M;

ALWAYS_INLINE V TYPED(largest)(const band *b, reach down, reach across, int half) {
  V largest = (V){0} - (T)__builtin_inf();
  M unordered = (M)(V){0}; /* all ones are a NaN */
  FOR_ROWS FOR_COLUMNS {
    V x = PIXEL(b->x);
    largest = (V)choose((mask)(x > largest), (floats)x, (floats)largest);
    unordered |= IS_NAN(x);
  }
  return (V)((M)largest | unordered);
}

ALWAYS_INLINE void TYPED(max_of)(const band *b, reach down, reach across, V *y) {
  FOR_HALVES y[half] = TYPED(largest)(b, down, across, half);
}

ALWAYS_INLINE void TYPED(max_grad_of)(const band *b, reach down, reach across, V *y) {
  V largest[2];
  M unclaimed[2];
  FOR_HALVES {
    largest[half] = TYPED(largest)(b, down, across, half);
    unclaimed[half] = (M)y[half];
  }
  FOR_ROWS FOR_COLUMNS FOR_HALVES {
    V x = PIXEL(b->x);
    M wins = (x == largest[half]) | IS_NAN(x);
    PIXEL(b->x_grad) += (V)(unclaimed[half] & wins);
    unclaimed[half] &= ~wins;
  }
}

ALWAYS_INLINE T TYPED(divisor)(const band *b, reach down, reach across) {
  return (T)(b->counts_padding ? b->shape.down.taps * b->shape.across.taps
                               : (down.end - down.first) * (across.end - across.first));
}

/* Each row has a sum of its own, since a window may be a whole image. */
ALWAYS_INLINE void TYPED(mean_of)(const band *b, reach down, reach across, V *y) {
  V total[2] = {{0}, {0}};
  FOR_ROWS {
    V sum[2] = {{0}, {0}};
    FOR_COLUMNS FOR_HALVES sum[half] += PIXEL(b->x);
    FOR_HALVES total[half] += sum[half];
  }
  FOR_HALVES y[half] = total[half] / TYPED(divisor)(b, down, across);
}

ALWAYS_INLINE void TYPED(mean_grad_of)(const band *b, reach down, reach across, V *y) {
  V share[2];
  FOR_HALVES share[half] = y[half] / TYPED(divisor)(b, down, across);
  FOR_ROWS FOR_COLUMNS FOR_HALVES PIXEL(b->x_grad) += share[half];
}

ALWAYS_INLINE void TYPED(filter_of)(const band *b, reach down, reach across, V *y) {
  V sum[2];
  FOR_HALVES sum[half] = ((const V *)b->bias)[half];
  FOR_ROWS FOR_COLUMNS FOR_HALVES sum[half] += PIXEL(b->x) * WEIGHT;
  FOR_HALVES y[half] = sum[half];
}

ALWAYS_INLINE void TYPED(input_grad_of)(const band *b, reach down, reach across, V *y) {
  const V grad[2] = {y[0], y[1]};
  FOR_ROWS FOR_COLUMNS FOR_HALVES PIXEL(b->x_grad) += grad[half] * WEIGHT;
}

ALWAYS_INLINE void TYPED(weight_grad_of)(const band *b, reach down, reach across, V *y) {
  const V grad[2] = {y[0], y[1]};
  FOR_ROWS FOR_COLUMNS FOR_HALVES WEIGHT += grad[half] * PIXEL(b->x);
}

BAND_ROUTINE(TYPED(max), TYPED(max_of))
BAND_ROUTINE(TYPED(max_grad), TYPED(max_grad_of))
BAND_ROUTINE(TYPED(mean), TYPED(mean_of))
BAND_ROUTINE(TYPED(mean_grad), TYPED(mean_grad_of))
BAND_ROUTINE(TYPED(filter), TYPED(filter_of))
BAND_ROUTINE(TYPED(input_grad), TYPED(input_grad_of))
BAND_ROUTINE(TYPED(weight_grad), TYPED(weight_grad_of))

static void TYPED(fold)(void *planes, const void *matrix, int64_t count, const window *shape) {
  const window_axis down = shape->down, across = shape->across;
  int64_t pixels = down.pixels * across.pixels, windows = down.windows * across.windows;
  int64_t taps = down.taps * across.taps;
  memset(planes, 0, (size_t)(count * pixels) * sizeof(T));
  for (int64_t tap = 0; tap < taps; tap++) {
    int64_t ky = tap / across.taps, kx = tap % across.taps;
    int64_t top = first_window_at(&down, ky, 0), bottom = first_window_at(&down, ky, down.pixels);
    int64_t left = first_window_at(&across, kx, 0);
    int64_t length = first_window_at(&across, kx, across.pixels) - left;
    int64_t x = left * across.stride + kx * across.dilation - across.before;
    for (int64_t plane = 0; plane < count && length > 0; plane++) {
      for (int64_t row = top; row < bottom; row++) {
        int64_t y = row * down.stride + ky * down.dilation - down.before;
        T *to = (T *)planes + plane * pixels + y * across.pixels + x;
        const T *from = (const T *)matrix + (plane * taps + tap) * windows + row * across.windows;
        for (int64_t i = 0; i < length; i++) to[i * across.stride] += from[left + i];
      }
    }
  }
}

static const window_routines TYPED(windows) = {
    .bands = {[BAND_MAX] = TYPED(max),
              [BAND_MAX_GRAD] = TYPED(max_grad),
              [BAND_MEAN] = TYPED(mean),
              [BAND_MEAN_GRAD] = TYPED(mean_grad),
              [BAND_FILTER] = TYPED(filter),
              [BAND_FILTER_INPUT_GRAD] = TYPED(input_grad),
              [BAND_FILTER_WEIGHT_GRAD] = TYPED(weight_grad)},
    .fold = TYPED(fold)};

#endif
