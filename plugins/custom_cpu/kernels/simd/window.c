/* Windows that stay within one plane: pooling, depthwise convolution, and folding. */
#include <string.h>

#include "kernels/simd/internal.h"

/* The taps of one window, along one axis, that lie on pixels. */
typedef struct {
  int64_t first, end;
  int64_t origin; /* the pixel of tap 0 */
} reach;

ALWAYS_INLINE reach reach_of(const window_axis *axis, int64_t number) {
  reach taps = {0, axis->taps, number * axis->stride - axis->before};
  while (taps.first < taps.end && taps.origin + taps.first * axis->dilation < 0) taps.first++;
  while (taps.first < taps.end && taps.origin + (taps.end - 1) * axis->dilation >= axis->pixels) {
    taps.end--;
  }
  return taps;
}

/* The first window in which `tap` lies on `pixel` or past it. */
static int64_t first_window_at(const window_axis *axis, int64_t tap, int64_t pixel) {
  int64_t distance = pixel + axis->before - tap * axis->dilation;
  int64_t number = distance <= 0 ? 0 : (distance + axis->stride - 1) / axis->stride;
  return number < axis->windows ? number : axis->windows;
}

/* Calls a function for each window of a band, with the window's row in the panel y. */
#define BAND_ROUTINE(name, for_window)                                \
  static void name(const band *operands) {                            \
    const band b = *operands; /* a copy, which no store can change */ \
    char *y = b.y;                                                    \
    for (int64_t row = b.first; row < b.end; row++) {                 \
      reach down = reach_of(&b.shape.down, row);                      \
      down.origin -= b.top;                                           \
      for (int64_t i = 0; i < b.shape.across.windows; i++) {          \
        for_window(&b, down, reach_of(&b.shape.across, i), (V *)y);   \
        y += PANEL_BYTES;                                             \
      }                                                               \
    }                                                                 \
  }

/* In such a function: loops over the taps, and a tap's vectors in the panels. */
#define FOR_ROWS for (int64_t ky = down.first; ky < down.end; ky++)
#define FOR_COLUMNS for (int64_t kx = across.first; kx < across.end; kx++)
#define FOR_HALVES for (int half = 0; half < 2; half++)
#define PIXEL(panel)                                                                         \
  ((V *)(panel))[2 * ((down.origin + ky * b->shape.down.dilation) * b->shape.across.pixels + \
                      across.origin + kx * b->shape.across.dilation) +                       \
                 half]
#define WEIGHT ((V *)b->weight)[2 * (ky * b->shape.across.taps + kx) + half]

#define V TYPED(vector)
#define M TYPED(mask)

#define TEMPLATE "kernels/simd/window_template.h"
#include "kernels/simd/each_type.h"

const window_routines *const SIMD(windows)[COMPUTE_TYPE_COUNT] = {
    [TYPE_FLOAT32] = &windows_float32, [TYPE_FLOAT64] = &windows_float64};
