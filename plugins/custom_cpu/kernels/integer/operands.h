/* What the 8-bit kernels share. */
#pragma once

#include "kernels/kernel.h"
#include "kernels/tile.h"

/* The operands of a product after OUT. One whose result is int32 has only the first four. */
enum {
  X = 1,
  WEIGHT,
  X_ZERO,
  WEIGHT_ZERO,
  X_SCALE,
  WEIGHT_SCALE,
  BIAS,
  RESIDUAL,
  OUT_SCALE,
  OUT_ZERO
};

/* A product's loops have strides for OUT, X, WEIGHT and these. IN_CHANNELS is not in bytes: it
 * moves the index into the operands that have one value for each output channel. */
enum { IN_RESIDUAL = WEIGHT + 1, IN_CHANNELS };

static inline bool is_signed(const dsdk_tensor *tensor) { return tensor->dtype.code == DSDK_INT; }

static inline element_type quantized_type(const dsdk_tensor *tensor) {
  if (element_size(tensor) == 4) return TYPE_INT32;
  return is_signed(tensor) ? TYPE_INT8 : TYPE_UINT8;
}

/* The inner loops multiply an unsigned x by a signed weight. The other kind has its top bit
 * flipped. That moves its values and its zero point alike, and so leaves their differences. */
static inline uint8_t flip_to_unsigned(const dsdk_tensor *x) { return is_signed(x) ? 0x80 : 0; }
static inline uint8_t flip_to_signed(const dsdk_tensor *x) { return is_signed(x) ? 0 : 0x80; }
