/* Products with very few rows, as in a step of decoding. b passes once, straight from memory. */
#include "kernels/simd/halves.h"
#include "kernels/simd/internal.h"

/* How b is stored. It is a constant wherever these functions are inlined. */
typedef struct {
  int size;
  floats (*load)(const void *from);
} storage;

/* `count` elements, or a whole vector if there are more. Zeros follow them. */
ALWAYS_INLINE floats load_some(const storage type, const char *from, int64_t count) {
  if (count >= LANES) return type.load(from);
  if (type.size == sizeof(float)) return load_first(from, count, splat(0));
  uint16_t padded[LANES] = {0};
  memcpy(padded, from, (size_t)count * sizeof *padded);
  return type.load(padded);
}

/* Writes `count` sums, with their addends, to c from [row, column] on. */
ALWAYS_INLINE void finish(const product *p, int64_t row, int64_t column, const float *sums,
                          int64_t count) {
  float *c = (float *)(p->c + row * p->c_pitch) + column;
  const float *addend =
      p->addend ? (const float *)(p->addend + row * p->addend_pitch) + column : NULL;
  INDEPENDENT for (int64_t i = 0; i < count; i++) c[i] = addend ? sums[i] + addend[i] : sums[i];
}

/* ---- Dense columns ------------------------------------------------------------------------- */

ALWAYS_INLINE void add_terms(const storage type, const int rows, floats sums[][DOT_COLUMNS],
                             const product *p, const char *const b[], int64_t k, int64_t count) {
  UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
    floats y = load_some(type, b[j] + k * type.size, count);
    UNROLLED for (int i = 0; i < rows; i++) {
      const float *a = (const float *)(p->a + i * p->a_pitch) + k;
      sums[i][j] += y * (count >= LANES ? load(a) : load_first(a, count, splat(0)));
    }
  }
}

ALWAYS_INLINE void dots_of(const storage type, const int rows, const product *p) {
  const int64_t ahead = lines_ahead(p->depth * type.size, DOT_COLUMNS) * p->b_pitch;
  for (int64_t column = 0; column < p->columns; column += DOT_COLUMNS) {
    int64_t left = p->columns - column, k = 0;
    const char *b[DOT_COLUMNS];
    floats sums[THIN_ROWS][DOT_COLUMNS];
    /* At the edge a column is repeated, and its results are dropped. */
    UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
      b[j] = p->b + (column + (j < left ? j : 0)) * p->b_pitch;
      UNROLLED for (int i = 0; i < rows; i++) sums[i][j] = splat(0);
    }
    for (; k + LANES <= p->depth; k += LANES) {
      if (k * type.size % LINE_BYTES == 0) {
        UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) prefetch_stream(b[j] + k * type.size, ahead);
      }
      add_terms(type, rows, sums, p, b, k, LANES);
    }
    if (k < p->depth) add_terms(type, rows, sums, p, b, k, p->depth - k);
    UNROLLED for (int i = 0; i < rows; i++) {
      float totals[DOT_COLUMNS];
      *(four_floats *)totals = sums_of_lanes(sums[i]);
      if (left >= DOT_COLUMNS) {
        finish(p, i, column, totals, DOT_COLUMNS);
      } else {
        finish(p, i, column, totals, left);
      }
    }
  }
}

/* ---- Dense rows ---------------------------------------------------------------------------- */

#define SWEEP_TERMS 8 /* the rows of b that are read side by side */
#define SWEEP_COLUMNS (SWEEP_BYTES / (int)sizeof(float))
#define SWEEP_VECTORS (VECTOR_BYTES == 64 ? 4 : 2)

/* Adds `terms` rows of b to `vectors` vectors of sums in each row. The last has `count` columns. */
ALWAYS_INLINE void add_rows(const storage type, const int rows, const int vectors, int64_t count,
                            float *sums, const product *p, int64_t k, int64_t terms, int64_t column,
                            int64_t ahead) {
  floats parts[THIN_ROWS][SWEEP_VECTORS];
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < vectors; j++) parts[i][j] = splat(0);
  }
  const char *b = p->b + k * p->b_pitch + column * type.size;
#pragma GCC unroll 1
  for (int64_t end = k + terms; k < end; k++, b += p->b_pitch) {
    UNROLLED for (int j = 0; j < vectors; j++) {
      if (j * LANES * type.size % LINE_BYTES == 0)
        prefetch_stream(b + j * LANES * type.size, ahead);
      floats y = load_some(type, b + j * LANES * type.size, j + 1 < vectors ? LANES : count);
      UNROLLED for (int i = 0; i < rows; i++) {
        parts[i][j] += y * ((const float *)(p->a + i * p->a_pitch))[k];
      }
    }
  }
  UNROLLED for (int i = 0; i < rows; i++) {
    float *to = sums + i * SWEEP_COLUMNS;
    UNROLLED for (int j = 0; j < vectors; j++) {
      store(to + j * LANES, load(to + j * LANES) + parts[i][j]);
    }
  }
}

ALWAYS_INLINE void sweep_of(const storage type, const int rows, const product *p) {
  _Alignas(LINE_BYTES) float sums[THIN_ROWS * SWEEP_COLUMNS];
  for (int64_t first = 0; first < p->columns; first += SWEEP_COLUMNS) {
    int64_t width = p->columns - first < SWEEP_COLUMNS ? p->columns - first : SWEEP_COLUMNS;
    int64_t ahead = lines_ahead(width * type.size, SWEEP_TERMS) * p->b_pitch;
    for (int i = 0; i < rows; i++) {
      for (int64_t j = 0; j < width; j += LANES) store(sums + i * SWEEP_COLUMNS + j, splat(0));
    }
    for (int64_t k = 0; k < p->depth; k += SWEEP_TERMS) {
      int64_t terms = p->depth - k < SWEEP_TERMS ? p->depth - k : SWEEP_TERMS, j = 0;
      for (; j + SWEEP_VECTORS * LANES <= width; j += SWEEP_VECTORS * LANES) {
        add_rows(type, rows, SWEEP_VECTORS, LANES, sums + j, p, k, terms, first + j, ahead);
      }
      for (; j < width; j += LANES) {
        add_rows(type, rows, 1, width - j, sums + j, p, k, terms, first + j, ahead);
      }
    }
    for (int i = 0; i < rows; i++) finish(p, i, first, sums + i * SWEEP_COLUMNS, width);
  }
}

/* ---- The table ----------------------------------------------------------------------------- */

#define THIN_PRODUCT(name, rows_of, Stored, load_function)          \
  static void name(const product *operands) {                       \
    const storage type = {sizeof(Stored), load_function};           \
    for (int64_t row = 0; row < operands->rows; row += THIN_ROWS) { \
      product p = *operands; /* which stores to c cannot change */  \
      p.a += row * p.a_pitch;                                       \
      p.c += row * p.c_pitch;                                       \
      if (p.addend) p.addend += row * p.addend_pitch;               \
      switch (p.rows - row) {                                       \
        case 1: rows_of(type, 1, &p); break;                        \
        case 2: rows_of(type, 2, &p); break;                        \
        case 3: rows_of(type, 3, &p); break;                        \
        default: rows_of(type, THIN_ROWS, &p); break;               \
      }                                                             \
    }                                                               \
  }

THIN_PRODUCT(dots_float32, dots_of, float, load)
THIN_PRODUCT(sweep_float32, sweep_of, float, load)
THIN_PRODUCT(dots_bfloat16, dots_of, uint16_t, load_bfloat16)
THIN_PRODUCT(sweep_bfloat16, sweep_of, uint16_t, load_bfloat16)
#if VECTOR_BYTES > 16
THIN_PRODUCT(dots_float16, dots_of, uint16_t, load_float16)
THIN_PRODUCT(sweep_float16, sweep_of, uint16_t, load_float16)
#endif

const thin_routines SIMD(thin)[TYPE_COUNT] = {
    [TYPE_FLOAT32] = {dots_float32, sweep_float32},
    [TYPE_BFLOAT16] = {dots_bfloat16, sweep_bfloat16},
#if VECTOR_BYTES > 16
    [TYPE_FLOAT16] = {dots_float16, sweep_float16},
#endif
};
