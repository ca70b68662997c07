/* The cores of 8-bit products. Sums are exact, and wrap as int32 does. */
#include "kernels/simd/bytes.h"
#include "kernels/simd/internal.h"

#define PANEL_COLUMNS (2 * LANES)

ALWAYS_INLINE words repeat_word(const char *from) {
  uint32_t word;
  memcpy(&word, from, sizeof word);
  return word + (words){0};
}

ALWAYS_INLINE mask widen_signed(const uint8_t *from, uint8_t flip) {
  return (mask)(widen_unsigned(from) ^ (flip ^ 0x80u)) - 128;
}

/* ---- Products ------------------------------------------------------------------------------ */

typedef words strip_sums[INTEGER_STRIP_ROWS][2];
typedef void add_terms(int rows, strip_sums sums, const char *a, integer_product *p);

ALWAYS_INLINE void prefetch_next(prefetch_walk *walk) {
  __builtin_prefetch((const void *)walk->address, 0, 2);
  walk->address += (uintptr_t)walk->stride;
}

ALWAYS_INLINE void multiply_strip(const int rows, add_terms add, integer_product *p,
                                  int64_t first) {
  strip_sums sums;
  UNROLLED for (int row = 0; row < rows; row++) {
    prefetch_next(&p->by_row[0]);
    prefetch_next(&p->by_row[1]);
    sums[row][0] = load_words(p->start);
    sums[row][1] = load_words(p->start + LANES);
  }
  add(rows, sums, p->a + first * p->a_pitch, p);
  UNROLLED for (int row = 0; row < rows; row++) {
    uint32_t *to = p->sums + (first + row) * INTEGER_BLOCK_COLUMNS;
    store_words(to, sums[row][0]);
    store_words(to + LANES, sums[row][1]);
  }
}

ALWAYS_INLINE void multiply_rows(add_terms add, const integer_product *operands) {
  integer_product p = *operands; /* a copy, which stores to the sums cannot change */
  int64_t row = 0;
  for (; row + INTEGER_STRIP_ROWS <= p.rows; row += INTEGER_STRIP_ROWS) {
    multiply_strip(INTEGER_STRIP_ROWS, add, &p, row);
  }
  switch (p.rows - row) {
    case 1: multiply_strip(1, add, &p, row); break;
    case 2: multiply_strip(2, add, &p, row); break;
    case 3: multiply_strip(3, add, &p, row); break;
  }
}

/* Keeps a sum in its register, and its additions in order. Compilers otherwise gather the products
 * of an unrolled loop first, and run out of registers. */
ALWAYS_INLINE void accumulate(words *sum, words term) {
  words total = *sum + term;
#if defined(__SSE2__)
  __asm__("" : "+x"(total));
#endif
  *sum = total;
}

/* ---- The wide form: both factors in 16 bits ------------------------------------------------ */

ALWAYS_INLINE void add_wide_terms(const int rows, strip_sums sums, const char *a,
                                  integer_product *p) {
  const char *b = p->panel;
  for (int64_t step = 0; step < p->steps; step++) {
    prefetch_next(&p->by_step);
    UNROLLED for (int pair = 0; pair < INTEGER_STEP / 2; pair++, a += 4, b += PANEL_BYTES) {
      words left = load_words(b), right = load_words(b + VECTOR_BYTES);
      UNROLLED for (int row = 0; row < rows; row++) {
        words factors = repeat_word(a + row * p->a_pitch);
        accumulate(&sums[row][0], add_pairs(factors, left));
        accumulate(&sums[row][1], add_pairs(factors, right));
      }
    }
  }
}

static void multiply_wide(const integer_product *p) { multiply_rows(add_wide_terms, p); }

static void take_wide(void *out, const uint8_t *a, int64_t count, uint8_t flip) {
  INDEPENDENT for (int64_t i = 0; i < count; i++)((uint16_t *)out)[i] = a[i] ^ flip;
}

static int64_t pack_wide(const integer_packing *p) {
  for (int half = 0; half < 2; half++) {
    words total = load_words(p->column_sums + half * LANES);
    for (int64_t pair = 0; pair < p->steps * INTEGER_STEP / 2; pair++) {
      const uint8_t *from = p->b + 2 * pair * PANEL_COLUMNS + half * LANES;
      words even = (words)widen_signed(from, p->flip);
      words odd = (words)widen_signed(from + PANEL_COLUMNS, p->flip);
      total += even + odd;
      store_words(p->panel + (2 * pair + half) * VECTOR_BYTES, (even & 0xffff) | odd << 16);
    }
    store_words(p->column_sums + half * LANES, total);
  }
  return p->steps;
}

static const integer_form wide_form = {
    .size = 2, .take = take_wide, .pack = pack_wide, .multiply = multiply_wide};

/* ---- The narrow form: both factors in 8 bits ----------------------------------------------- */
#if defined(__AVX2__)

/* Four products are added in 16 bits before they are widened, which nearly doubles the rate. The
 * left factors are at most 255, so nothing can saturate or wrap if the positive right factors of
 * the four add up to no more than this, and likewise the negative ones. Packing sees to that: what
 * does not fit is left for a further step over the same terms. */
#define ROOM 128

ALWAYS_INLINE void add_narrow_terms(const int rows, strip_sums sums, const char *a,
                                    integer_product *p) {
  const words ones = 0x00010001 + (words){0};
  const char *b = p->panel;
  for (int64_t step = 0; step < p->steps; step++, b += 2 * PANEL_BYTES) {
    prefetch_next(&p->by_step);
    const char *terms = a + p->terms[step];
    UNROLLED for (int row = 0; row < rows; row++) {
      __m256i early = (__m256i)repeat_word(terms + row * p->a_pitch);
      __m256i late = (__m256i)repeat_word(terms + row * p->a_pitch + 4);
      UNROLLED for (int half = 0; half < 2; half++) {
        const __m256i *factors = (const __m256i *)b + 2 * half;
        __m256i fours = _mm256_add_epi16(_mm256_maddubs_epi16(early, factors[0]),
                                         _mm256_maddubs_epi16(late, factors[1]));
        accumulate(&sums[row][half], add_pairs((words)fours, ones));
      }
    }
  }
}

static void multiply_narrow(const integer_product *p) { multiply_rows(add_narrow_terms, p); }

static void take_narrow(void *out, const uint8_t *a, int64_t count, uint8_t flip) {
  INDEPENDENT for (int64_t i = 0; i < count; i++)((uint8_t *)out)[i] = a[i] ^ flip;
}

/* Takes from one step's factors of LANES columns as much as fits, and returns it in two vectors. */
ALWAYS_INLINE void take_what_fits(mask left[INTEGER_STEP], words taken[2]) {
  taken[0] = taken[1] = (words){0};
  UNROLLED for (int four = 0; four < 2; four++) {
    mask above = ROOM + (mask){0}, below = -above;
    UNROLLED for (int i = 0; i < 4; i++) {
      int vector = i / 2, byte = 2 * four + i % 2;
      mask *factor = &left[4 * vector + byte];
      mask part = (mask)_mm256_min_epi32(_mm256_max_epi32((__m256i)*factor, (__m256i)below),
                                         (__m256i)above);
      above -= part & (part > 0);
      below -= part & (part < 0);
      *factor -= part;
      taken[vector] |= ((words)part & 0xff) << 8 * byte;
    }
  }
}

static int64_t pack_narrow(const integer_packing *p) {
  int64_t made = 0;
  for (int64_t step = 0; step < p->steps; step++) {
    mask left[2][INTEGER_STEP];
    for (int half = 0; half < 2; half++) {
      words total = load_words(p->column_sums + half * LANES);
      for (int i = 0; i < INTEGER_STEP; i++) {
        const uint8_t *from = p->b + (step * INTEGER_STEP + i) * PANEL_COLUMNS + half * LANES;
        left[half][i] = widen_signed(from, p->flip);
        total += (words)left[half][i];
      }
      store_words(p->column_sums + half * LANES, total);
    }
    for (bool is_done = false; !is_done; made++) {
      words taken[2][2];
      mask rest = {0};
      for (int half = 0; half < 2; half++) {
        take_what_fits(left[half], taken[half]);
        for (int i = 0; i < INTEGER_STEP; i++) rest |= left[half][i];
      }
      is_done = _mm256_testz_si256((__m256i)rest, (__m256i)rest);
      if (!p->panel) continue;
      memcpy(p->panel + made * (int64_t)sizeof taken, taken, sizeof taken);
      p->terms[made] = (int32_t)(p->first_term + step * INTEGER_STEP);
    }
  }
  return made;
}

static const integer_form narrow_form = {
    .size = 1, .take = take_narrow, .pack = pack_narrow, .multiply = multiply_narrow};
#define NARROW_FORM &narrow_form
#else
#define NARROW_FORM NULL
#endif

/* ---- Zero points --------------------------------------------------------------------------- */

static uint32_t sum_row(const uint8_t *a, int64_t count, uint8_t flip) {
  uint32_t total = 0;
  for (int64_t i = 0; i < count; i++) total += (uint8_t)(a[i] ^ flip);
  return total;
}

static void subtract_outer(uint32_t *sums, const uint32_t *by_row, const uint32_t *by_column,
                           int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row++, sums += INTEGER_BLOCK_COLUMNS) {
    uint32_t factor = by_row[row];
    INDEPENDENT for (int64_t i = 0; i < columns; i++) sums[i] -= factor * by_column[i];
  }
}

/* ---- Depthwise convolution ----------------------------------------------------------------- */

#define FILTER_VECTORS (INTEGER_FILTER_COLUMNS / LANES)

static void filter(uint32_t *sums, const uint32_t *start, const uint8_t *const pixels[],
                   const uint32_t *weights, int64_t taps, int64_t columns, uint8_t flip) {
  for (int64_t column = 0; column < columns; column += INTEGER_FILTER_COLUMNS) {
    words totals[FILTER_VECTORS];
    for (int i = 0; i < FILTER_VECTORS; i++) totals[i] = load_words(start + column + i * LANES);
    for (int64_t tap = 0; tap < taps; tap++) {
      for (int i = 0; i < FILTER_VECTORS; i++) {
        int64_t at = column + i * LANES;
        totals[i] += add_pairs(widen_unsigned(pixels[tap] + at) ^ flip,
                               load_words(weights + tap * INTEGER_BLOCK_COLUMNS + at));
      }
    }
    for (int i = 0; i < FILTER_VECTORS; i++) store_words(sums + column + i * LANES, totals[i]);
  }
}

const integer_routines SIMD(integers) = {.wide = &wide_form,
                                         .narrow = NARROW_FORM,
                                         .sum_row = sum_row,
                                         .subtract_outer = subtract_outer,
                                         .filter = filter};
