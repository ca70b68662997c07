/* Copies the windows of images that have their channels last into the rows of a matrix. */
#include "kernels/simd/internal.h"
#include "kernels/simd/positions.h"

/* Two moves of `piece` bytes, which may overlap, cover a run of up to twice as many. */
ALWAYS_INLINE void copy_ends(char *to, const char *from, int64_t bytes, const int piece) {
  memcpy(to, from, (size_t)piece);
  memcpy(to + bytes - piece, from + bytes - piece, (size_t)piece);
}

/* Most runs are too short for a call of memcpy. */
ALWAYS_INLINE void copy_run(char *to, const char *from, int64_t bytes) {
  if (bytes >= VECTOR_BYTES) {
    for (int64_t i = 0; i < bytes - VECTOR_BYTES; i += VECTOR_BYTES) {
      floats piece = load(from + i);
      PIN(piece);
      store(to + i, piece);
    }
    store(to + bytes - VECTOR_BYTES, load(from + bytes - VECTOR_BYTES));
  } else if (bytes >= 32) {
    copy_ends(to, from, bytes, 32);
  } else if (bytes >= 16) {
    copy_ends(to, from, bytes, 16);
  } else if (bytes >= 8) {
    copy_ends(to, from, bytes, 8);
  } else if (bytes >= 4) {
    copy_ends(to, from, bytes, 4);
  } else {
    for (int64_t i = 0; i < bytes; i++) to[i] = from[i];
  }
}

/* Any window, a run of taps at a time. */
static void gather_window(char *to, const window_rows *matrix, window_position at,
                          bool taps_touch) {
  const window *shape = &matrix->shape;
  const window_axis *across = &shape->across;
  for (int64_t down = 0; down < shape->down.taps; down++) {
    const char *line = line_under(shape, matrix->pixel_bytes, matrix->images, at, down);
    for (int64_t tap = 0, run; tap < across->taps; tap += run, to += run * matrix->tap_bytes) {
      int64_t x = pixel_under(across, at.across, tap);
      run = line ? 1 : across->taps;
      if (line && is_inside(across, x)) {
        if (taps_touch)
          run = across->taps - tap < across->pixels - x ? across->taps - tap : across->pixels - x;
        copy_run(to, line + x * matrix->pixel_bytes, run * matrix->tap_bytes);
      } else {
        memset(to, matrix->padding, (size_t)(run * matrix->tap_bytes));
      }
    }
  }
}

ALWAYS_INLINE bool is_all_inside(const window_axis *axis, int64_t number) {
  return pixel_under(axis, number, 0) >= 0 &&
         pixel_under(axis, number, axis->taps - 1) < axis->pixels;
}

void SIMD(gather_windows)(const tile *out, const window_rows *matrix, int64_t first,
                          int64_t count) {
  const window shape = matrix->shape; /* copies, which stores cannot change */
  const int64_t pixel_bytes = matrix->pixel_bytes, pitch = out->row_stride;
  const int64_t run = shape.across.taps * pixel_bytes;
  const int64_t step = shape.down.dilation * shape.across.pixels * pixel_bytes;
  const bool taps_touch = shape.across.dilation == 1 && matrix->tap_bytes == pixel_bytes;
  window_position at = position_of(&shape, first);
  for (char *to = out->data; count > 0; count--, to += pitch, advance_window(&at, &shape)) {
    if (taps_touch && is_all_inside(&shape.across, at.across) &&
        is_all_inside(&shape.down, at.down)) {
      const char *from = line_under(&shape, pixel_bytes, matrix->images, at, 0) +
                         pixel_under(&shape.across, at.across, 0) * pixel_bytes;
      for (int64_t i = 0; i < shape.down.taps; i++) copy_run(to + i * run, from + i * step, run);
    } else {
      gather_window(to, matrix, at, taps_touch);
    }
  }
}
