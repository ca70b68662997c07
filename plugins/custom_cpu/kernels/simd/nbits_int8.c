/* Products with weights of 4 or 8 bits, for which a is rounded to int8.
 *
 * Each step of a has a scale of its own. Its products with the weights are added exactly, as
 * integers, and that sum is then scaled and added in float32. */
#include <float.h>
#include <math.h>

#include "kernels/simd/functions.h"
#include "kernels/simd/nbits.h"

#if VECTOR_BYTES == 16

/* Without an instruction for products of bytes, floats are as fast. */
const nbits_routines SIMD(nbits_int8) = {.most_bits = 0};

#else

/* ---- Sums of products of bytes ------------------------------------------------------------- */

/* A partial sum starts as `start_at(sum)`, takes up to a step's products in each lane through
 * `add_bytes`, and gives its value through `total_of`. */
#if defined(WITH_VNNI)

#define MOST_BITS 8
ALWAYS_INLINE int32_t start_at(int32_t sum) { return sum; }
ALWAYS_INLINE words add_bytes(words sum, words weights, words a) {
  return add_quad(sum, weights, a);
}
ALWAYS_INLINE floats total_of(words sum) { return to_floats(sum); }

#else

/* The two halves of a lane are summed apart. With weights of 4 bits, neither can overflow. */
#define MOST_BITS 4
ALWAYS_INLINE int32_t start_at(int32_t even_sum) {
  return (int32_t)((uint16_t)(even_sum / 2) * 0x10001u);
}
ALWAYS_INLINE words add_bytes(words sum, words weights, words a) {
  sum = (words)((shorts)sum + add_byte_pairs(weights, a));
  PIN(sum);
  return sum;
}
ALWAYS_INLINE floats total_of(words sum) {
  return to_floats(add_pairs(sum, 0x00010001 + (words){0}));
}

#endif

ALWAYS_INLINE words low_nibbles(words bytes) { return bytes & 0x0f0f0f0f; }
ALWAYS_INLINE words high_nibbles(words bytes) { return low_nibbles(bytes >> 4); }

/* ---- Rounding ------------------------------------------------------------------------------ */

#define HALF_STEP (NBITS_STEP / 2)
#define STEP_VECTORS (NBITS_STEP / LANES)

typedef struct {
  uint8_t levels[NBITS_STEP]; /* signed; for 4 bits, the even ones and then the odd ones */
  float scale, sum;           /* the sum is that of the levels */
  int32_t start;              /* a partial sum that takes away the usual zero point's share */
} step;

ALWAYS_INLINE void round_step(step *to, const float *x, int bits) {
  floats top = splat(0), sums = top;
  mask is_nan = {0};
  UNROLLED for (int i = 0; i < STEP_VECTORS; i++) {
    floats values = load(x + i * LANES);
    top = at_least(top, magnitude(values));
    is_nan |= IS_NAN(values);
  }
  float scale = largest_lane(top) * (1.0f / INT8_MAX);
  scale = scale > FLT_MIN ? scale : FLT_MIN; /* which has an inverse */
  mask levels[4] = {0};
  UNROLLED for (int i = 0; i < STEP_VECTORS; i++) {
    floats shifted = load(x + i * LANES) * (1 / scale) + ROUNDING_SHIFT;
    levels[i] = (mask)((words)shifted & 0xff);
    sums += to_floats((words)(levels[i] ^ 0x80) - 0x80);
  }
  uint8_t bytes[VECTOR_BYTES];
  store_saturated(bytes, levels, 0);
  __m128i first = _mm_loadu_si128((void *)bytes),
          second = _mm_loadu_si128((void *)(bytes + HALF_STEP));
  if (bits == 4) {
    const __m128i evens_first = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    __m128i low = _mm_shuffle_epi8(first, evens_first),
            high = _mm_shuffle_epi8(second, evens_first);
    first = _mm_unpacklo_epi64(low, high);
    second = _mm_unpackhi_epi64(low, high);
  }
  _mm_storeu_si128((void *)to->levels, first);
  _mm_storeu_si128((void *)(to->levels + HALF_STEP), second);
  to->scale = any_lane(is_nan) ? NAN : scale;
  to->sum = sum_of_lanes(sums);
  to->start = start_at(-middle_of(bits) * (int32_t)to->sum);
}

/* ---- Dots ---------------------------------------------------------------------------------- */

typedef struct {
  words planes[2];     /* the levels for the low and the high nibbles, or for the bytes */
  floats scales, sums; /* a step's lanes have equal shares of its sum */
} chunk;

static int64_t chunk_row_bytes(int64_t depth, int bits) {
  return chunks_for(depth, bits) * (int64_t)sizeof(chunk);
}

ALWAYS_INLINE void take_chunks_of(const int bits, chunk *row, const float *x, int64_t depth) {
  const int lanes = NBITS_STEP * bits / 32, bytes = 4 * lanes; /* of a step's weights */
  if (depth > 0) memset(row + chunks_for(depth, bits) - 1, 0, sizeof *row);
  for (int64_t lane = 0; lane < depth * bits / 32; lane += lanes, x += NBITS_STEP) {
    step rounded;
    round_step(&rounded, x, bits);
    chunk *to = row + lane / LANES;
    for (int i = 0; i < 8 / bits; i++) {
      memcpy((int32_t *)&to->planes[i] + lane % LANES, rounded.levels + i * bytes, (size_t)bytes);
    }
    for (int i = 0; i < lanes; i++) {
      ((float *)&to->scales)[lane % LANES + i] = rounded.scale;
      ((float *)&to->sums)[lane % LANES + i] = rounded.sum / (float)lanes;
    }
  }
}

static void take_chunks(char *row, const float *x, int64_t depth, int bits) {
  if (MOST_BITS == 4 || bits == 4) {
    take_chunks_of(4, (chunk *)row, x, depth);
  } else {
    take_chunks_of(8, (chunk *)row, x, depth);
  }
}

ALWAYS_INLINE floats multiply_chunk(const int bits, words weights, floats zeros, const void *a) {
  const chunk *terms = a;
  words sum = add_bytes((words){0}, bits == 4 ? low_nibbles(weights) : weights, terms->planes[0]);
  if (bits == 4) sum = add_bytes(sum, high_nibbles(weights), terms->planes[1]);
  return (total_of(sum) - zeros * terms->sums) * terms->scales;
}

static void multiply_dots(const product *p, const nbits_rows *w, char *scratch) {
  if (MOST_BITS == 4 || w->bits == 4) {
    dots_of(multiply_chunk, sizeof(chunk), 4, p, w);
  } else {
    dots_of(multiply_chunk, sizeof(chunk), 8, p, w);
  }
}

/* ---- Panels: a lane is a column, and holds four of its weights as bytes -------------------- */

#define PANEL_COLUMNS (2 * LANES)
#define STEP_QUADS (NBITS_STEP / 4)
#define STRIP_HEIGHT (VECTOR_BYTES == 64 ? 6 : 4)

static int64_t step_row_bytes(int64_t depth, int bits) {
  return depth / NBITS_STEP * (int64_t)sizeof(step);
}

static void take_steps(char *row, const float *x, int64_t depth, int bits) {
  for (int64_t i = 0; i < depth / NBITS_STEP; i++) {
    round_step((step *)row + i, x + i * NBITS_STEP, bits);
  }
}

/* Writes LANES columns as half of a panel, with their quads in the order of a step's levels. */
static void unpack_columns(char *to, const nbits_rows *w, int64_t column, int64_t depth) {
  const int64_t pitch = w->weight.row_stride, bytes = depth * w->bits / 8;
  const char *from = w->weight.data + column * pitch;
  const bool has_nibbles = w->bits == 4;
  for (int64_t at = 0; at < bytes; at += NBITS_QUAD, to += (has_nibbles ? 8 : 4) * PANEL_BYTES) {
    floats quad[4];
    load_transposed(quad, from + at, pitch);
    UNROLLED for (int i = 0; i < 4; i++) {
      words weights = (words)quad[i];
      store_words(to + i * PANEL_BYTES, has_nibbles ? low_nibbles(weights) : weights);
      if (has_nibbles) store_words(to + (4 + i) * PANEL_BYTES, high_nibbles(weights));
    }
  }
}

/* Writes a vector of sums, with their addends, to c from [row, column] on. */
ALWAYS_INLINE void finish(const product *p, int64_t row, int64_t column, floats sums) {
  int64_t count = p->columns - column, at = column * (int64_t)sizeof(float);
  if (count <= 0) return;
  if (p->addend) sums += load_first(p->addend + row * p->addend_pitch + at, count, splat(0));
  if (p->residual) sums += load_first(p->residual + row * p->residual_pitch + at, count, splat(0));
  store_first((float *)(p->c + row * p->c_pitch + at), count, sums);
}

/* At the edge a row of a is repeated, and its results are dropped. */
ALWAYS_INLINE void multiply_strip(const bool has_zeros, const product *p, const nbits_rows *w,
                                  const char *panel, int64_t first, int64_t column) {
  const step *a[STRIP_HEIGHT];
  floats sums[STRIP_HEIGHT][2];
  UNROLLED for (int row = 0; row < STRIP_HEIGHT; row++) {
    int64_t taken = first + row < p->rows ? first + row : first;
    a[row] = (const step *)(p->a + taken * p->a_pitch);
    sums[row][0] = sums[row][1] = splat(0);
    for (int at = 0; at < PANEL_BYTES; at += LINE_BYTES) {
      int64_t offset = column * (int64_t)sizeof(float) + at;
      prefetch_stream(p->c + taken * p->c_pitch, offset);
      if (p->residual) prefetch_stream(p->residual + taken * p->residual_pitch, offset);
    }
  }
  for (int64_t i = 0; i < p->depth / NBITS_STEP; i++) {
    words parts[STRIP_HEIGHT][2];
    UNROLLED for (int row = 0; row < STRIP_HEIGHT; row++) {
      parts[row][0] = parts[row][1] = (words){0} + (has_zeros ? 0 : (uint32_t)a[row][i].start);
    }
    UNROLLED for (int quad = 0; quad < STEP_QUADS; quad++, panel += PANEL_BYTES) {
      words left = load_words(panel), right = load_words(panel + VECTOR_BYTES);
      UNROLLED for (int row = 0; row < STRIP_HEIGHT; row++) {
        words levels = repeat_word((const char *)a[row][i].levels + 4 * quad);
        parts[row][0] = add_bytes(parts[row][0], left, levels);
        parts[row][1] = add_bytes(parts[row][1], right, levels);
      }
    }
    int64_t group = i * NBITS_STEP >> w->group_shift;
    UNROLLED for (int row = 0; row < STRIP_HEIGHT; row++) {
      UNROLLED for (int half = 0; half < 2; half++) {
        int64_t at = column + half * LANES;
        floats total = total_of(parts[row][half]);
        if (has_zeros) total -= load(floats_at(w->zero_points, group, at)) * a[row][i].sum;
        sums[row][half] += total * a[row][i].scale * load(floats_at(w->scales, group, at));
      }
    }
  }
  UNROLLED for (int row = 0; row < STRIP_HEIGHT; row++) {
    if (first + row >= p->rows) continue;
    finish(p, first + row, column, sums[row][0]);
    finish(p, first + row, column + LANES, sums[row][1]);
  }
}

static void multiply_panels(const product *operands, const nbits_rows *matrix, char *scratch) {
  const product p = *operands; /* copies, which stores to c cannot change */
  const nbits_rows w = *matrix;
  for (int64_t column = 0; column < p.columns; column += PANEL_COLUMNS) {
    unpack_columns(scratch, matrix, column, p.depth);
    unpack_columns(scratch + VECTOR_BYTES, matrix, column + LANES, p.depth);
    for (int64_t row = 0; row < p.rows; row += STRIP_HEIGHT) {
      if (w.zero_points.data) {
        multiply_strip(true, &p, &w, scratch, row, column);
      } else {
        multiply_strip(false, &p, &w, scratch, row, column);
      }
    }
  }
}

const nbits_routines SIMD(nbits_int8) = {.dots = {chunk_row_bytes, take_chunks, multiply_dots},
                                         .panels = {step_row_bytes, take_steps, multiply_panels},
                                         .most_bits = MOST_BITS};

#endif
