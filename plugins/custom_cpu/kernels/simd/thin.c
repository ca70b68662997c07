/* Products with very few rows, as in a step of decoding. b passes once, straight from memory. */
#include "kernels/simd/halves.h"
#include "kernels/simd/internal.h"

#define MOST_SUMS (VECTOR_BYTES == 64 ? 24 : 12) /* that fit in the registers */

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

ALWAYS_INLINE void add_terms(const storage type, const int rows, const int streams,
                             floats sums[][STREAMS], const product *p, const char *const b[],
                             int64_t k, int64_t count) {
  UNROLLED for (int j = 0; j < streams; j++) {
    floats y = load_some(type, b[j] + k * type.size, count);
    UNROLLED for (int i = 0; i < rows; i++) {
      const float *a = (const float *)(p->a + i * p->a_pitch) + k;
      sums[i][j] += y * (count >= LANES ? load(a) : load_first(a, count, splat(0)));
    }
  }
}

/* Each stream has `span` neighbouring columns. */
ALWAYS_INLINE void dots_of(const storage type, const int rows, const product *p) {
  const int streams = rows * STREAMS <= MOST_SUMS ? STREAMS : STREAMS / 2;
  const int64_t span = (p->columns + streams - 1) / streams;
  const int64_t ahead = stream_ahead(p->depth * type.size, p->b_pitch);
  for (int64_t first = 0; first < span; first++) {
    const char *b[STREAMS];
    floats sums[THIN_ROWS][STREAMS];
    /* At the edge a column is repeated, and its results are dropped. */
    UNROLLED for (int j = 0; j < streams; j++) {
      b[j] = p->b + (first + j * span < p->columns ? first + j * span : first) * p->b_pitch;
      UNROLLED for (int i = 0; i < rows; i++) sums[i][j] = splat(0);
    }
    int64_t k = 0;
    for (; k + LANES <= p->depth; k += LANES) {
      if (k * type.size % LINE_BYTES == 0) {
        UNROLLED for (int j = 0; j < streams; j++) prefetch_stream(b[j] + k * type.size, ahead);
      }
      add_terms(type, rows, streams, sums, p, b, k, LANES);
    }
    if (k < p->depth) add_terms(type, rows, streams, sums, p, b, k, p->depth - k);
    UNROLLED for (int i = 0; i < rows; i++) {
      float totals[STREAMS];
      UNROLLED for (int j = 0; j < streams; j += 4) {
        *(four_floats *)(totals + j) = sums_of_lanes(sums[i] + j);
      }
      for (int64_t j = 0, column = first; column < p->columns; j++, column += span) {
        finish(p, i, column, totals + j, 1);
      }
    }
  }
}

/* ---- Dense rows ---------------------------------------------------------------------------- */

#define SWEEP_VECTORS (VECTOR_BYTES == 64 ? 4 : 2)

/* Some rows of b, and where their sums are. */
typedef struct {
  int64_t first, count, spacing;
  int64_t ahead, sums_pitch;
} terms;

/* Adds them to `vectors` vectors of sums in each row. The last has `count` columns. */
ALWAYS_INLINE void add_rows(const storage type, const int rows, const int vectors, int64_t count,
                            float *sums, const product *p, terms of, int64_t column) {
  floats parts[THIN_ROWS][SWEEP_VECTORS];
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < vectors; j++) parts[i][j] = splat(0);
  }
#pragma GCC unroll 1
  for (int64_t left = of.count, k = of.first; left > 0; left--, k += of.spacing) {
    UNROLLED for (int j = 0; j < vectors; j++) {
      const char *b = p->b + k * p->b_pitch + (column + j * LANES) * type.size;
      if (j * LANES * type.size % LINE_BYTES == 0) prefetch_stream(b, of.ahead);
      floats y = load_some(type, b, j + 1 < vectors ? LANES : count);
      UNROLLED for (int i = 0; i < rows; i++) {
        parts[i][j] += y * ((const float *)(p->a + i * p->a_pitch))[k];
      }
    }
  }
  UNROLLED for (int i = 0; i < rows; i++) {
    float *to = sums + i * of.sums_pitch;
    UNROLLED for (int j = 0; j < vectors; j++) {
      store(to + j * LANES, load(to + j * LANES) + parts[i][j]);
    }
  }
}

/* Each stream has `span` neighbouring rows of b. What is left over comes last. */
ALWAYS_INLINE void sweep_of(const storage type, const int rows, const product *p) {
  _Alignas(LINE_BYTES) float sums[THIN_COLUMNS];
  const int64_t pitch = THIN_COLUMNS / (rows == 3 ? 4 : rows), span = p->depth / STREAMS;
  for (int64_t first = 0; first < p->columns; first += pitch) {
    int64_t width = p->columns - first < pitch ? p->columns - first : pitch;
    int64_t ahead = stream_ahead(width * type.size, p->b_pitch);
    for (int i = 0; i < rows; i++) {
      for (int64_t j = 0; j < width; j += LANES) store(sums + i * pitch + j, splat(0));
    }
    for (int64_t k = 0; k < span + (p->depth % STREAMS != 0); k++) {
      terms of = k < span ? (terms){k, STREAMS, span, ahead, pitch}
                          : (terms){span * STREAMS, p->depth % STREAMS, 1, 0, pitch};
      int64_t j = 0;
      for (; j + SWEEP_VECTORS * LANES <= width; j += SWEEP_VECTORS * LANES) {
        add_rows(type, rows, SWEEP_VECTORS, LANES, sums + j, p, of, first + j);
      }
      for (; j < width; j += LANES) add_rows(type, rows, 1, width - j, sums + j, p, of, first + j);
    }
    for (int i = 0; i < rows; i++) finish(p, i, first, sums + i * pitch, width);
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
