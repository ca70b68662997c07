/* Products of floats with weights of 4 or 8 bits. */
#include "kernels/simd/nbits.h"

/* The weight at one position of each lane. */
ALWAYS_INLINE floats weight_at(const int bits, words weights, const int position) {
  return to_floats(weights >> position * bits & ((1u << bits) - 1));
}

/* ---- Dots ---------------------------------------------------------------------------------- */

typedef struct {
  floats sums;      /* of the planes */
  floats planes[8]; /* the terms for each position of a lane */
} chunk;

static int64_t chunk_row_bytes(int64_t depth, int bits) {
  return chunks_for(depth, bits) * (int64_t)sizeof(chunk);
}

static void take_chunks(char *row, const float *x, int64_t depth, int bits) {
  int per_lane = 32 / bits;
  memset(row, 0, (size_t)chunk_row_bytes(depth, bits));
  for (int64_t lane = 0; lane < depth / per_lane; lane++) {
    chunk *to = (chunk *)row + lane / LANES;
    float sum = 0;
    for (int i = 0; i < per_lane; i++, x++) {
      ((float *)&to->planes[i])[lane % LANES] = *x;
      sum += *x;
    }
    ((float *)&to->sums)[lane % LANES] = sum;
  }
}

ALWAYS_INLINE floats multiply_chunk(const int bits, words weights, floats zeros, const void *a) {
  const chunk *terms = a;
  floats sum = -zeros * terms->sums;
  UNROLLED for (int i = 0; i < 32 / bits; i++) sum +=
      weight_at(bits, weights, i) * terms->planes[i];
  return sum;
}

static void multiply_dots(const product *p, const nbits_rows *w, char *scratch) {
  if (w->bits == 4) {
    dots_of(multiply_chunk, sizeof(chunk), 4, p, w);
  } else {
    dots_of(multiply_chunk, sizeof(chunk), 8, p, w);
  }
}

/* ---- Panels: W becomes floats, a block at a time, for the usual product -------------------- */

#define PASS_DEPTH (NBITS_SCRATCH_DEPTH / (int)sizeof(float))

static int64_t float_row_bytes(int64_t depth, int bits) { return depth * (int64_t)sizeof(float); }

static void take_floats(char *row, const float *x, int64_t depth, int bits) {
  memcpy(row, x, (size_t)float_row_bytes(depth, bits));
}

/* Writes the terms from `k` to `end` of LANES columns, as half of a panel. */
ALWAYS_INLINE void unpack_columns(const int bits, char *to, const nbits_rows *w, int64_t column,
                                  int64_t k, int64_t end) {
  const int64_t pitch = w->weight.row_stride;
  while (k < end) {
    const char *from = w->weight.data + column * pitch + k * bits / 8;
    floats quad[4];
    load_transposed(quad, from, pitch);
    for (int word = 0; word < 4 && k < end; word++, k += 32 / bits) {
      int64_t group = k >> w->group_shift;
      floats scales = load(floats_at(w->scales, group, column));
      floats zeros = w->zero_points.data ? load(floats_at(w->zero_points, group, column))
                                         : splat((float)middle_of(bits));
      UNROLLED for (int i = 0; i < 32 / bits; i++, to += PANEL_BYTES) {
        store(to, (weight_at(bits, (words)quad[word], i) - zeros) * scales);
      }
    }
  }
}

static void multiply_panels(const product *p, const nbits_rows *w, char *scratch) {
  product part = {.columns = p->columns,
                  .a_pitch = p->a_pitch,
                  .b = scratch,
                  .b_pitch = PANEL_BYTES,
                  .panel_pitch = PASS_DEPTH * PANEL_BYTES,
                  .c_pitch = p->c_pitch,
                  .residual_pitch = p->residual_pitch,
                  .ahead.address = (uintptr_t)scratch,
                  .next_a = STRIP_ROWS * p->a_pitch};
  int64_t k = 0;
  do { /* once even if there are no terms, to write the zeros */
    part.depth = p->depth - k < PASS_DEPTH ? p->depth - k : PASS_DEPTH;
    for (int i = 0; i < NBITS_COLUMNS / LANES; i++) {
      char *to = scratch + i / 2 * part.panel_pitch + i % 2 * VECTOR_BYTES;
      if (w->bits == 4) {
        unpack_columns(4, to, w, i * LANES, k, k + part.depth);
      } else {
        unpack_columns(8, to, w, i * LANES, k, k + part.depth);
      }
    }
    const char *addend = k > 0 ? p->c : p->addend;
    part.addend_pitch = k > 0 ? p->c_pitch : p->addend_pitch;
    bool adds_residual = p->residual && k + part.depth == p->depth;
    for (int64_t row = 0; row < p->rows; row += STRIP_ROWS) {
      part.rows = p->rows - row < STRIP_ROWS ? p->rows - row : STRIP_ROWS;
      part.a = p->a + row * p->a_pitch + k * (int64_t)sizeof(float);
      part.c = p->c + row * p->c_pitch;
      part.addend = addend ? addend + row * part.addend_pitch : NULL;
      part.residual = adds_residual ? p->residual + row * p->residual_pitch : NULL;
      SIMD(products)[TYPE_FLOAT32]->strip(&part);
    }
    k += part.depth;
  } while (k < p->depth);
}

const nbits_routines SIMD(nbits_float) = {.dots = {chunk_row_bytes, take_chunks, multiply_dots},
                                          .panels = {float_row_bytes, take_floats, multiply_panels},
                                          .most_bits = 8};

/* ---- A single row -------------------------------------------------------------------------- */

#define SMALLEST_GROUP 16

void SIMD(unpack)(float *restrict out, const nbits_rows *w, int64_t count) {
  for (int64_t k = 0; k < count; k += SMALLEST_GROUP, out += SMALLEST_GROUP) {
    const uint8_t *from = (const uint8_t *)w->weight.data + k * w->bits / 8;
    int64_t group = k >> w->group_shift;
    float scale = *floats_at(w->scales, 0, group);
    float zero = w->zero_points.data ? *floats_at(w->zero_points, 0, group) : middle_of(w->bits);
    if (w->bits == 8) {
      for (int i = 0; i < SMALLEST_GROUP; i++) out[i] = (from[i] - zero) * scale;
      continue;
    }
    for (int i = 0; i < SMALLEST_GROUP / 2; i++) {
      out[2 * i] = ((from[i] & 15) - zero) * scale;
      out[2 * i + 1] = ((from[i] >> 4) - zero) * scale;
    }
  }
}
