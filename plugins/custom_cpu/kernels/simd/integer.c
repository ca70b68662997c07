/* The cores of 8-bit products. Sums are exact, and wrap as int32 does. */
#include "kernels/simd/bytes.h"
#include "kernels/simd/internal.h"

#define PANEL_COLUMNS (2 * LANES)

ALWAYS_INLINE mask widen_signed(const uint8_t *from, uint8_t flip) {
  return (mask)(widen_unsigned(from) ^ (flip ^ 0x80u)) - 128;
}

/* ---- Products ------------------------------------------------------------------------------ */

#if defined(WITH_VNNI)
#define STRIP_HEIGHT 6
#define STRIP_PANELS 2
#else
#define STRIP_HEIGHT 4 /* the other forms need registers for their partial sums */
#define STRIP_PANELS 1
#endif

typedef words strip_sums[STRIP_HEIGHT][2 * STRIP_PANELS];
typedef void add_terms(int rows, int panels, strip_sums sums, const char *a, integer_product *p);

ALWAYS_INLINE void prefetch_next(prefetch_walk *walk, int lines) {
  for (int i = 0; i < lines; i++) {
    __builtin_prefetch((const void *)(walk->address + (uintptr_t)i * LINE_BYTES), 0, 2);
  }
  walk->address += (uintptr_t)walk->stride;
}

ALWAYS_INLINE void multiply_strip(const int rows, const int panels, add_terms add,
                                  integer_product *p, int64_t first) {
  strip_sums sums;
#pragma GCC unroll 1
  for (int row = 0; row < rows; row++) {
    prefetch_next(&p->by_row[0], p->row_lines);
    if (p->by_row[1].address) prefetch_next(&p->by_row[1], p->row_lines);
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int i = 0; i < 2 * panels; i++) sums[row][i] = load_words(p->start + i * LANES);
  }
  add(rows, panels, sums, p->a + first * p->a_pitch, p);
  UNROLLED for (int row = 0; row < rows; row++) {
    uint32_t *to = p->sums + (first + row) * INTEGER_BLOCK_COLUMNS;
    UNROLLED for (int i = 0; i < 2 * panels; i++) store_words(to + i * LANES, sums[row][i]);
  }
}

ALWAYS_INLINE void multiply_rows(const int panels, add_terms add, const integer_product *operands) {
  integer_product p = *operands; /* a copy, which stores to the sums cannot change */
  int64_t row = 0;
  for (; row + STRIP_HEIGHT <= p.rows; row += STRIP_HEIGHT) {
    multiply_strip(STRIP_HEIGHT, panels, add, &p, row);
  }
  switch (p.rows - row) {
    case 1: multiply_strip(1, panels, add, &p, row); break;
    case 2: multiply_strip(2, panels, add, &p, row); break;
    case 3: multiply_strip(3, panels, add, &p, row); break;
#if STRIP_HEIGHT == 6
    case 4: multiply_strip(4, panels, add, &p, row); break;
    case 5: multiply_strip(5, panels, add, &p, row); break;
#endif
  }
}

#if VECTOR_BYTES > 16
static void take_bytes(void *out, const uint8_t *a, int64_t count, uint8_t flip) {
  INDEPENDENT for (int64_t i = 0; i < count; i++)((uint8_t *)out)[i] = a[i] ^ flip;
}
#endif

/* ---- VNNI: one instruction adds four products of bytes to each sum ------------------------- */
#if defined(WITH_VNNI)

ALWAYS_INLINE void add_quads(const int rows, const int panels, strip_sums sums, const char *a,
                             integer_product *p) {
  const char *b = p->panel;
  const int64_t panel_pitch = p->steps * INTEGER_STEP * PANEL_COLUMNS;
  for (int64_t step = 0; step < p->steps; step++) {
    UNROLLED for (int i = 0; i < panels; i++) prefetch_next(&p->by_step, 1);
    UNROLLED for (int quad = 0; quad < INTEGER_STEP / 4; quad++, a += 4, b += PANEL_BYTES) {
      words factors[2 * STRIP_PANELS];
      UNROLLED for (int i = 0; i < 2 * panels; i++) {
        factors[i] = load_words(b + i / 2 * panel_pitch + i % 2 * VECTOR_BYTES);
      }
      UNROLLED for (int row = 0; row < rows; row++) {
        words x = repeat_word(a + row * p->a_pitch);
        UNROLLED for (int i = 0; i < 2 * panels; i++) {
          sums[row][i] = add_quad(sums[row][i], x, factors[i]);
        }
      }
    }
  }
}

static void multiply_quads(const integer_product *p) {
  if (p->panels == 2) {
    multiply_rows(2, add_quads, p);
  } else {
    multiply_rows(1, add_quads, p);
  }
}

static int64_t pack_quads(const integer_packing *p) {
  for (int half = 0; half < 2; half++) {
    words total = load_words(p->column_sums + half * LANES);
    for (int64_t quad = 0; quad < p->steps * INTEGER_STEP / 4; quad++) {
      words packed = {0};
      UNROLLED for (int i = 0; i < 4; i++) {
        const uint8_t *from = p->b + (4 * quad + i) * PANEL_COLUMNS + half * LANES;
        words term = (words)widen_signed(from, p->flip);
        total += term;
        packed |= (term & 0xff) << 8 * i;
      }
      store_words(p->panel + (2 * quad + half) * VECTOR_BYTES, packed);
    }
    store_words(p->column_sums + half * LANES, total);
  }
  return p->steps;
}

static const integer_form plain_form = {.size = 1,
                                        .strip_rows = STRIP_HEIGHT,
                                        .panels = STRIP_PANELS,
                                        .take = take_bytes,
                                        .pack = pack_quads,
                                        .multiply = multiply_quads};

#else

ALWAYS_INLINE void accumulate(words *sum, words term) {
  words total = *sum + term;
  PIN(total);
  *sum = total;
}

/* ---- The wide form: both factors in 16 bits ------------------------------------------------ */

ALWAYS_INLINE void add_wide_terms(const int rows, int panels, strip_sums sums, const char *a,
                                  integer_product *p) {
  const char *b = p->panel;
  for (int64_t step = 0; step < p->steps; step++) {
    prefetch_next(&p->by_step, 1);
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

static void multiply_wide(const integer_product *p) { multiply_rows(1, add_wide_terms, p); }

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

static const integer_form plain_form = {.size = 2,
                                        .strip_rows = STRIP_HEIGHT,
                                        .panels = 1,
                                        .take = take_wide,
                                        .pack = pack_wide,
                                        .multiply = multiply_wide};

#endif

/* ---- The narrow form: both factors in 8 bits ----------------------------------------------- */
#if VECTOR_BYTES > 16 && !defined(WITH_VNNI)

/* Four products are added in 16 bits before they are widened, which nearly doubles the rate. The
 * left factors are at most 255, so nothing can saturate or wrap if the positive right factors of
 * the four add up to no more than this, and likewise the negative ones. Packing sees to that: what
 * does not fit is left for a further step over the same terms. */
#define ROOM 128

ALWAYS_INLINE void add_narrow_terms(const int rows, int panels, strip_sums sums, const char *a,
                                    integer_product *p) {
  const words ones = 0x00010001 + (words){0};
  const char *b = p->panel;
  for (int64_t step = 0; step < p->steps; step++, b += 2 * PANEL_BYTES) {
    prefetch_next(&p->by_step, 1);
    const char *terms = a + p->terms[step];
    UNROLLED for (int row = 0; row < rows; row++) {
      words early = repeat_word(terms + row * p->a_pitch);
      words late = repeat_word(terms + row * p->a_pitch + 4);
      UNROLLED for (int half = 0; half < 2; half++) {
        const words *factors = (const words *)b + 2 * half;
        shorts fours = add_byte_pairs(early, factors[0]) + add_byte_pairs(late, factors[1]);
        accumulate(&sums[row][half], add_pairs((words)fours, ones));
      }
    }
  }
}

static void multiply_narrow(const integer_product *p) { multiply_rows(1, add_narrow_terms, p); }

ALWAYS_INLINE mask clamped(mask x, mask low, mask high) {
  x = (mask)choose(x < low, (floats)low, (floats)x);
  return (mask)choose(x > high, (floats)high, (floats)x);
}

/* Takes from one step's factors of LANES columns as much as fits, and returns it in two vectors. */
ALWAYS_INLINE void take_what_fits(mask left[INTEGER_STEP], words taken[2]) {
  taken[0] = taken[1] = (words){0};
  UNROLLED for (int four = 0; four < 2; four++) {
    mask above = ROOM + (mask){0}, below = -above;
    UNROLLED for (int i = 0; i < 4; i++) {
      int vector = i / 2, byte = 2 * four + i % 2;
      mask *factor = &left[4 * vector + byte];
      mask part = clamped(*factor, below, above);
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
      is_done = !any_lane(rest != 0);
      if (!p->panel) continue;
      memcpy(p->panel + made * (int64_t)sizeof taken, taken, sizeof taken);
      p->terms[made] = (int32_t)(p->first_term + step * INTEGER_STEP);
    }
  }
  return made;
}

static const integer_form narrow_form = {.size = 1,
                                         .strip_rows = STRIP_HEIGHT,
                                         .panels = 1,
                                         .take = take_bytes,
                                         .pack = pack_narrow,
                                         .multiply = multiply_narrow};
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

const integer_routines SIMD(integers) = {.plain = &plain_form,
                                         .narrow = NARROW_FORM,
                                         .sum_row = sum_row,
                                         .subtract_outer = subtract_outer,
                                         .filter = filter};
