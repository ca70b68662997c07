/* The walk over the windows of some images. */
#pragma once

#include "kernels/simd/path.h"

typedef struct {
  int64_t image, down, across;
} window_position;

static inline window_position position_of(const window *shape, int64_t row) {
  int64_t line = row / shape->across.windows;
  return (window_position){line / shape->down.windows, line % shape->down.windows,
                           row % shape->across.windows};
}

static inline void advance_window(window_position *at, const window *shape) {
  if (++at->across < shape->across.windows) return;
  at->across = 0;
  if (++at->down < shape->down.windows) return;
  at->down = 0;
  at->image++;
}

static inline int64_t pixel_under(const window_axis *axis, int64_t number, int64_t tap) {
  return number * axis->stride + tap * axis->dilation - axis->before;
}

static inline bool is_inside(const window_axis *axis, int64_t pixel) {
  return (uint64_t)pixel < (uint64_t)axis->pixels;
}

/* The line of pixels under one row of a window's taps, or NULL in the padding. The images are
 * dense, and have their channels last. */
static inline const char *line_under(const window *shape, int64_t pixel_bytes, const char *images,
                                     window_position at, int64_t tap) {
  int64_t y = pixel_under(&shape->down, at.down, tap);
  if (!is_inside(&shape->down, y)) return NULL;
  return images + (at.image * shape->down.pixels + y) * shape->across.pixels * pixel_bytes;
}
