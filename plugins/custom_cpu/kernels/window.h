/* The geometry that convolution and pooling share. */
#ifndef KERNELS_WINDOW_H
#define KERNELS_WINDOW_H

#include "device_sdk.h"
#include "kernels/simd/path.h"

/* The call's attribute of that name, or NULL if the op has none. */
const dsdk_attribute *find_attribute(const dsdk_call *call, const char *name);

/* From the op's images, its result, the kernel's height and width, and the call's attributes. */
window window_of(const dsdk_call *call, const dsdk_tensor *x, const dsdk_tensor *y,
                 const int64_t kernel_size[2]);

static inline int64_t pixel_count(const window *w) { return w->down.pixels * w->across.pixels; }
static inline int64_t window_count(const window *w) { return w->down.windows * w->across.windows; }
static inline int64_t tap_count(const window *w) { return w->down.taps * w->across.taps; }

#endif
