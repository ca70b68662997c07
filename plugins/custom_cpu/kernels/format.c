#include "kernels/format.h"

#include "kernels/nest.h"

/* A compute type holds every value of the stored one, so integer results wrap as they should
 * when they are narrowed. A bool is a uint8 that holds 0 or 1. */
static const struct {
  uint8_t code, bits;
  element_type compute;
} types[TYPE_COUNT] = {
    [TYPE_BOOL] = {DSDK_BOOL, 8, TYPE_UINT8},
    [TYPE_INT8] = {DSDK_INT, 8, TYPE_INT32},
    [TYPE_INT16] = {DSDK_INT, 16, TYPE_INT32},
    [TYPE_INT32] = {DSDK_INT, 32, TYPE_INT32},
    [TYPE_INT64] = {DSDK_INT, 64, TYPE_INT64},
    [TYPE_UINT8] = {DSDK_UINT, 8, TYPE_UINT8},
    [TYPE_UINT16] = {DSDK_UINT, 16, TYPE_INT32},
    [TYPE_UINT32] = {DSDK_UINT, 32, TYPE_INT64},
    [TYPE_UINT64] = {DSDK_UINT, 64, TYPE_UINT64},
    [TYPE_FLOAT16] = {DSDK_FLOAT, 16, TYPE_FLOAT32},
    [TYPE_BFLOAT16] = {DSDK_BFLOAT, 16, TYPE_FLOAT32},
    [TYPE_FLOAT32] = {DSDK_FLOAT, 32, TYPE_FLOAT32},
    [TYPE_FLOAT64] = {DSDK_FLOAT, 64, TYPE_FLOAT64},
};

dsdk_status format_for_arithmetic(const simd_path *simd, const dsdk_tensor *tensor, format *result,
                                  dsdk_sink *sink) {
  *result = format_for_moving(simd, tensor);
  for (element_type stored = 0; stored < TYPE_COUNT; stored++) {
    if (!dsdk_has_dtype(tensor, types[stored].code, types[stored].bits)) continue;
    result->stored = stored;
    result->compute = types[stored].compute;
    result->compute_size = types[result->compute].bits / 8;
    if (result->compute_size != result->size) {
      result->widen = simd->conversions[stored][result->compute];
      result->narrow = simd->conversions[result->compute][stored];
    }
    return DSDK_OK;
  }
  return unsupported_dtype(tensor, sink);
}

format format_for_moving(const simd_path *simd, const dsdk_tensor *tensor) {
  int size = element_size(tensor);
  return (format){.size = size, .compute_size = size, .copy = simd->copy};
}

dsdk_status unsupported_dtype(const dsdk_tensor *tensor, dsdk_sink *sink) {
  if (tensor->dtype.code == DSDK_COMPLEX) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "complex numbers are stored and moved, not computed");
  }
  return dsdk_fail(sink, DSDK_UNSUPPORTED, "no routine for type code %d with %d bits",
                   tensor->dtype.code, tensor->dtype.bits);
}
