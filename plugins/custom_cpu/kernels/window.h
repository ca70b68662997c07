/* The geometry that convolution and pooling share. */
#pragma once

#include "kernels/kernel.h"
#include "kernels/simd/positions.h"

/* From the op's images, its result, the kernel's height and width, and the call's attributes. */
window window_of(const dsdk_call *call, const dsdk_tensor *x, const dsdk_tensor *y,
                 const int64_t kernel_size[2]);

static inline int64_t pixel_count(const window *w) { return w->down.pixels * w->across.pixels; }
static inline int64_t window_count(const window *w) { return w->down.windows * w->across.windows; }
static inline int64_t tap_count(const window *w) { return w->down.taps * w->across.taps; }

static inline bool is_identity(const window_axis *axis) {
  return axis->taps == 1 && axis->stride == 1 && axis->before == 0 && axis->windows == axis->pixels;
}

/* Whether each pixel is a window of its own. */
static inline bool is_pointwise(const window *w) {
  return is_identity(&w->down) && is_identity(&w->across);
}

static const int channels_last_order[] = {0, 2, 3, 1}; /* the axes, outermost first */

/* Whether the channels lie nearer together than the pixels do. */
bool has_channels_last(const dsdk_tensor *images);
