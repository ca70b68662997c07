/* bfloat16 products on AVX-512 BF16, whose one instruction adds two terms to each float32 sum. */
#include "kernels/simd/strip.h"

#define E float
#define V unaligned_floats

ALWAYS_INLINE floats first_terms(floats pairs) { return (floats)((words)pairs << 16); }
ALWAYS_INLINE floats second_terms(floats pairs) { return (floats)((words)pairs & 0xffff0000); }

ALWAYS_INLINE V multiply_add_fast(V sum, V x, V y) {
#if defined(__AVX512BF16__)
  ADD_PRODUCT_WITH("vdpbf16ps", sum, x, y);
  return sum;
#else /* emulated */
  return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)y);
#endif
}

ALWAYS_INLINE V multiply_add_exact(V sum, V x, V y) {
  return sum + second_terms(x) * second_terms(y) + first_terms(x) * first_terms(y);
}

#define T_NAME fast
#define SPREAD(from) (floats) repeat_word(from)
#define IS_TUNED 1
#include "kernels/simd/strip_template.h"
#undef T_NAME

#define T_NAME exact
#define SPREAD(from) (floats) repeat_word(from)
#define IS_TUNED 0
#include "kernels/simd/strip_template.h"

/* A bfloat16 of at least 2^-56 is a multiple of 2^-63. Products of those, and all their sums, are
 * then multiples of 2^-126, and so never subnormal. */
#define SMALLEST_SAFE ((127 - 56) << 7)

typedef uint16_t term_vector __attribute__((vector_size(VECTOR_BYTES)));

/* Less one, so that a zero counts as large. */
ALWAYS_INLINE __m512i sizes_of(floats pairs) {
  return (__m512i)(((term_vector)pairs & 0x7fff) - 1);
}

static bool has_tiny(const char *pairs, int64_t pitch, int64_t rows, int64_t count) {
  __m512i least = sizes_of(splat(0));
  for (int64_t row = 0; row < rows; row++) {
    const float *line = (const float *)(pairs + row * pitch);
    int64_t i = 0;
#pragma GCC unroll 4
    for (; i + LANES <= count; i += LANES)
      least = _mm512_min_epu16(least, sizes_of(load(line + i)));
    least = _mm512_min_epu16(least, sizes_of(load_first(line + i, count - i, splat(0))));
  }
  return _mm512_movepi16_mask((__m512i)((term_vector)least < SMALLEST_SAFE - 1)) != 0;
}

#define PANEL_PAIRS (PANEL_BYTES / PAIR_BYTES)
#define ROWS_AHEAD 8

ALWAYS_INLINE void interleave(uint32_t *restrict pairs, const char *first, const char *second,
                              int64_t stride, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    uint32_t high = second ? *(const uint16_t *)(second + i * stride) : 0;
    pairs[i] = *(const uint16_t *)(first + i * stride) | high << 16;
  }
}

/* It walks along b's rows, as the hardware's prefetcher does. */
static void pack(char *packed, int64_t panel_pitch, const tile *matrix, int64_t terms,
                 int64_t columns) {
  const tile b = *matrix;
  for (int64_t k = 0; k < terms; k += 2, packed += PANEL_BYTES) {
    const char *first = b.data + k * b.row_stride;
    bool is_usual = k + 1 < terms && b.column_stride == sizeof(uint16_t);
    char *to = packed;
    for (int64_t left = columns; left > 0; left -= PANEL_PAIRS, to += panel_pitch) {
      const char *from = first + (columns - left) * b.column_stride;
      if (is_usual && left >= PANEL_PAIRS) {
        prefetch_row(from, ROWS_AHEAD * b.row_stride, 1);
        prefetch_row(from, (ROWS_AHEAD + 1) * b.row_stride, 1);
        interleave((uint32_t *)to, from, from + b.row_stride, sizeof(uint16_t), PANEL_PAIRS);
        continue;
      }
      memset(to, 0, PANEL_BYTES);
      interleave((uint32_t *)to, from, k + 1 < terms ? from + b.row_stride : NULL, b.column_stride,
                 left < PANEL_PAIRS ? left : PANEL_PAIRS);
    }
  }
}

const pair_routines SIMD(pairs) = {
    .strip = strip_fast, .exact_strip = strip_exact, .has_tiny = has_tiny, .pack = pack};
