/* Unfolding ("im2col"), straight into the panels of a matrix product. */
#include <string.h>

#include "kernels/simd/internal.h"
#include "kernels/simd/positions.h"

/* A row of the matrix: one tap of one plane. */
typedef struct {
  int64_t plane, down, across;
} tap;

/* The windows of one vector. Where their first taps lie may be outside the plane, so coordinates
 * wrap, and one unsigned comparison tests both ends. */
typedef struct {
  int count;
  uint32_t y[LANES], x[LANES];
  int64_t offsets[LANES]; /* in bytes */
} corners;

ALWAYS_INLINE corners next_corners(const unfolding *matrix, window_position *at, int count,
                                   int size) {
  const window_axis *down = &matrix->shape.down, *across = &matrix->shape.across;
  corners found;
  found.count = count;
  for (int i = 0; i < count; i++) {
    int64_t y = at->down * down->stride - down->before;
    int64_t x = at->across * across->stride - across->before;
    found.y[i] = (uint32_t)y;
    found.x[i] = (uint32_t)x;
    found.offsets[i] = at->image * matrix->image_pitch + (y * across->pixels + x) * size;
    advance_window(at, &matrix->shape);
  }
  return found;
}

/* Where one tap is to be read for several planes, and written. */
typedef struct {
  char *to;
  int64_t to_pitch;
  uintptr_t from; /* of a window whose offset is 0; it may point outside the images */
  int64_t plane_bytes, planes;
  uint32_t y, x; /* from the window's first tap */
  uint32_t height, width;
} transfer;

#if VECTOR_BYTES > 16

/* load_lanes  fills these lanes of `all`, which are zero, and reads no other
 * permuted    lane i is lane order[i] of x */
#if VECTOR_BYTES == 64
ALWAYS_INLINE floats load_lanes(floats all, const float *from, mask lanes) {
  return _mm512_mask_loadu_ps(all, _mm512_movepi32_mask((__m512i)lanes), from);
}
ALWAYS_INLINE floats permuted(floats x, mask order) {
  return _mm512_permutexvar_ps((__m512i)order, x);
}
#else
ALWAYS_INLINE floats load_lanes(floats all, const float *from, mask lanes) {
  return _mm256_or_ps(all, _mm256_maskload_ps(from, (__m256i)lanes));
}
ALWAYS_INLINE floats permuted(floats x, mask order) {
  return _mm256_permutevar8x32_ps(x, (__m256i)order);
}
#endif

/* A vector is put together from masked loads, which touch no padding, and then permuted. Each
 * window is given the lane in which a load of its row would find it, so a row with a stride of s
 * takes s loads. Rows that follow each other without a gap share theirs. */
typedef struct {
  words y, x;
  mask order;
  int load_count;
  int64_t offsets[LANES];
  mask lanes[LANES];
} gather;

ALWAYS_INLINE void plan_gather(gather *self, const corners *from, int64_t stride, int size) {
  const int parts = size / 4, width = LANES / parts;
  int common = 1 << __builtin_ctzll((uint64_t)(stride | width)); /* the greatest common divisor */
  uint32_t y[LANES] = {0}, x[LANES] = {0};
  int32_t order[LANES], loads[LANES];
  int count = 0;
  for (int i = 0; i < width; i++) {
    int lane = (int)((uint64_t)(i * stride) % (unsigned)width) + i * common / width, load = -1;
    if (i < from->count) {
      int64_t offset = from->offsets[i] - lane * size;
      for (load = 0; load < count && self->offsets[load] != offset;) load++;
      self->offsets[load] = offset;
      count += load == count;
    }
    for (int part = 0; part < parts; part++) {
      order[i * parts + part] = lane * parts + part;
      loads[lane * parts + part] = load;
      if (load < 0) continue;
      y[lane * parts + part] = from->y[i];
      x[lane * parts + part] = from->x[i];
    }
  }
  self->y = (words)load(y);
  self->x = (words)load(x);
  self->order = (mask)load(order);
  self->load_count = count;
  for (int i = 0; i < count; i++) self->lanes[i] = (mask)load(loads) == i;
}

ALWAYS_INLINE void gather_with(const int load_count, const gather *self, transfer move) {
  mask inside = (self->y + move.y < move.height) & (self->x + move.x < move.width);
  for (int64_t plane = 0; plane < move.planes; plane++) {
    floats all = {0};
    for (int i = 0; i < load_count; i++) {
      const float *from = (const float *)(move.from + (uintptr_t)self->offsets[i]);
      all = load_lanes(all, from, inside & self->lanes[i]);
    }
    store(move.to + plane * move.to_pitch, permuted(all, self->order));
    move.from += (uintptr_t)move.plane_bytes;
  }
}

ALWAYS_INLINE void run_gather(const gather *self, transfer move, int size) {
  switch (self->load_count) {
    case 1: gather_with(1, self, move); break;
    case 2: gather_with(2, self, move); break;
    default: gather_with(self->load_count, self, move); break;
  }
}

#else

typedef corners gather;

ALWAYS_INLINE void plan_gather(gather *self, const corners *from, int64_t stride, int size) {
  *self = *from;
}

/* Padding is read from a zero that stays where it is, which keeps tests out of the loop. */
ALWAYS_INLINE void run_gather(const gather *self, transfer move, int size) {
  static const double zero = 0;
  const int width = VECTOR_BYTES / size;
  uintptr_t from[LANES], steps[LANES];
  for (int i = 0; i < width; i++) {
    bool inside =
        i < self->count && self->y[i] + move.y < move.height && self->x[i] + move.x < move.width;
    from[i] = inside ? move.from + (uintptr_t)self->offsets[i] : (uintptr_t)&zero;
    steps[i] = inside ? (uintptr_t)move.plane_bytes : 0;
  }
  for (int64_t plane = 0; plane < move.planes; plane++) {
    for (int i = 0; i < width; i++) {
      memcpy(move.to + plane * move.to_pitch + i * size, (const void *)from[i], (size_t)size);
      from[i] += steps[i];
    }
  }
}

#endif

/* The rows of one tap share their tests for padding, so they are written together. */
ALWAYS_INLINE void unfold_sized(char *panel, const unfolding *matrix, const char *images,
                                int64_t row, int64_t rows, int64_t column, int64_t columns,
                                const int size) {
  const window_axis down = matrix->shape.down, across = matrix->shape.across;
  const int width = VECTOR_BYTES / size;
  int64_t taps = down.taps * across.taps;
  int64_t whole_planes = rows / taps, further_taps = rows % taps;
  window_position at = position_of(&matrix->shape, column);
  tap first = {row / taps, row % taps / across.taps, row % taps % across.taps};
  transfer move = {.to_pitch = taps * PANEL_BYTES,
                   .plane_bytes = down.pixels * across.pixels * size,
                   .height = (uint32_t)down.pixels,
                   .width = (uint32_t)across.pixels};
  for (int half = 0; half < 2; half++, columns -= width) {
    int count = columns < 0 ? 0 : columns < width ? (int)columns : width;
    corners windows = next_corners(matrix, &at, count, size);
    gather lanes;
    plan_gather(&lanes, &windows, across.stride, size);
    tap next = first;
    for (int64_t i = 0; i < taps && i < rows; i++) {
      int64_t y = next.down * down.dilation, x = next.across * across.dilation;
      move.to = panel + i * PANEL_BYTES + half * VECTOR_BYTES;
      move.from = (uintptr_t)images +
                  (uintptr_t)(next.plane * move.plane_bytes + (y * across.pixels + x) * size);
      move.planes = whole_planes + (i < further_taps);
      move.y = (uint32_t)y;
      move.x = (uint32_t)x;
      run_gather(&lanes, move, size);
      if (++next.across < across.taps) continue;
      next.across = 0;
      if (++next.down < down.taps) continue;
      next.down = 0;
      next.plane++;
    }
  }
}

void SIMD(unfold)(char *panel, const unfolding *matrix, const char *images, int64_t row,
                  int64_t rows, int64_t column, int64_t columns) {
  if (matrix->size == 4) {
    unfold_sized(panel, matrix, images, row, rows, column, columns, 4);
  } else {
    unfold_sized(panel, matrix, images, row, rows, column, columns, 8);
  }
}
