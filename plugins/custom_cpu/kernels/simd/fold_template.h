/* The folds and scans of one compute type; see each_type.h. */

ALWAYS_INLINE T TYPED(plus)(T a, T b) { return (T)(WRAPPING(a) + WRAPPING(b)); }
ALWAYS_INLINE T TYPED(times)(T a, T b) { return (T)(WRAPPING(a) * WRAPPING(b)); }
ALWAYS_INLINE T TYPED(larger)(T a, T b) { return LARGER(a, b); }
ALWAYS_INLINE T TYPED(smaller)(T a, T b) { return SMALLER(a, b); }

/* `count` is a constant wherever this is inlined, so the loop becomes a few vector operations. */
ALWAYS_INLINE void TYPED(merge)(T *partial, const T *x, int count, T combine(T, T)) {
#pragma GCC unroll 1
  for (int i = 0; i < count; i++) partial[i] = combine(partial[i], x[i]);
}

ALWAYS_INLINE void TYPED(fold)(T *out, const T *x, int64_t rows, int64_t columns, T combine(T, T)) {
  for (int64_t row = 0; row < rows; row++, x += columns) {
    T result = x[0];
    int64_t i = 1;
    if (columns >= PARTIALS) {
      T partial[PARTIALS];
      for (i = 0; i < PARTIALS; i++) partial[i] = x[i];
      for (; i + PARTIALS <= columns; i += PARTIALS)
        TYPED(merge)(partial, x + i, PARTIALS, combine);
      TYPED(merge)(partial, partial + PARTIALS / 2, PARTIALS / 2, combine);
      TYPED(merge)(partial, partial + PARTIALS / 4, PARTIALS / 4, combine);
      TYPED(merge)(partial, partial + PARTIALS / 8, PARTIALS / 8, combine);
      result = partial[0];
      for (int lane = 1; lane < PARTIALS / 8; lane++) result = combine(result, partial[lane]);
    }
    for (; i < columns; i++) result = combine(result, x[i]);
    out[row] = result;
  }
}

static void TYPED(fold_sum)(void *out, const void *in, int64_t rows, int64_t columns) {
  TYPED(fold)(out, in, rows, columns, TYPED(plus));
}

static void TYPED(fold_product)(void *out, const void *in, int64_t rows, int64_t columns) {
  TYPED(fold)(out, in, rows, columns, TYPED(times));
}

static void TYPED(fold_max)(void *out, const void *in, int64_t rows, int64_t columns) {
  TYPED(fold)(out, in, rows, columns, TYPED(larger));
}

static void TYPED(fold_min)(void *out, const void *in, int64_t rows, int64_t columns) {
  TYPED(fold)(out, in, rows, columns, TYPED(smaller));
}

static fold_routine *const TYPED(folds)[FOLD_COUNT] = {
    [FOLD_SUM] = TYPED(fold_sum),
    [FOLD_PRODUCT] = TYPED(fold_product),
    [FOLD_MAX] = TYPED(fold_max),
    [FOLD_MIN] = TYPED(fold_min),
};

/* A running sum cannot be taken pairwise, so it keeps its precision by being wide. */
#if T_IS_FLOAT
typedef double TYPED(running_sum);
#else
typedef uint64_t TYPED(running_sum);
#endif

static void TYPED(scan_sum)(void *out, const void *in, int64_t rows, int64_t columns, int64_t start,
                            void *state) {
  TYPED(running_sum) *sums = state;
  for (int64_t row = 0; row < rows; row++) {
    const T *x = (const T *)in + row * columns;
    T *y = (T *)out + row * columns;
    TYPED(running_sum) sum = start > 0 ? sums[row] : 0;
    for (int64_t i = 0; i < columns; i++) y[i] = (T)(sum += x[i]);
    sums[row] = sum;
  }
}

/* The vectorised fold finds each row's extreme, and only a new record is then searched for. */
ALWAYS_INLINE void TYPED(locate)(int64_t *positions, const T *x, int64_t rows, int64_t columns,
                                 int64_t start, T *records, bool largest) {
  for (int64_t row = 0; row < rows; row++, x += columns) {
    T extreme;
    (largest ? TYPED(fold_max) : TYPED(fold_min))(&extreme, x, 1, columns);
    if (start > 0) {
      T record = records[row];
      if (IS_NAN(record) || (largest ? extreme <= record : extreme >= record)) continue;
    }
    int64_t i = 0;
    while (i < columns - 1 && x[i] != extreme && !IS_NAN(x[i])) i++;
    records[row] = extreme;
    positions[row] = start + i;
  }
}

static void TYPED(scan_argmax)(void *out, const void *in, int64_t rows, int64_t columns,
                               int64_t start, void *state) {
  TYPED(locate)(out, in, rows, columns, start, state, true);
}

static void TYPED(scan_argmin)(void *out, const void *in, int64_t rows, int64_t columns,
                               int64_t start, void *state) {
  TYPED(locate)(out, in, rows, columns, start, state, false);
}

static scan_routine *const TYPED(scans)[SCAN_COUNT] = {
    [SCAN_SUM] = TYPED(scan_sum),
    [SCAN_ARGMAX] = TYPED(scan_argmax),
    [SCAN_ARGMIN] = TYPED(scan_argmin),
};
