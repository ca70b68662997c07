/* How a dtype is stored, and the type in which it is computed. */
#pragma once

#include "device_sdk.h"
#include "kernels/simd/path.h"

typedef struct {
  int size;         /* of a stored element, in bytes */
  int compute_size; /* of a widened one */
  element_type stored, compute;
  map_routine *widen, *narrow; /* NULL if elements are computed as they are stored */
  copy_routine *copy;
} format;

/* Declines a dtype that has no arithmetic here. */
dsdk_status format_for_arithmetic(const simd_path *simd, const dsdk_tensor *tensor, format *result,
                                  dsdk_sink *sink);

/* For elements of any dtype that are only moved. `stored` and `compute` have no meaning. */
format format_for_moving(const simd_path *simd, const dsdk_tensor *tensor);

static inline int64_t panel_columns(const simd_path *simd, const format *type) {
  return simd->panel_bytes / type->compute_size;
}

static inline bool is_bool(const dsdk_tensor *tensor) { return tensor->dtype.code == DSDK_BOOL; }

static inline void convert(map_routine *routine, void *out, const void *in, int64_t count) {
  routine(out, &in, count);
}

/* The answer to a call in a dtype for which the op has no routine. */
dsdk_status unsupported_dtype(const dsdk_tensor *tensor, dsdk_sink *sink);
