/* Ops in which each plane of the images is on its own: pooling and depthwise convolution.
 * A task transposes a band of rows of several planes into panels; see `band` in simd/path.h. */
#pragma once

#include "kernels/kernel.h"
#include "kernels/simd/path.h"

/* A whole prepare, for the op that `op` computes. */
dsdk_status prepare_planes(dsdk_device *device, const dsdk_call *call, band_op op,
                           const window *shape, dsdk_prepared *prepared, dsdk_sink *sink);
