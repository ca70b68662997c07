/* The activations that a product fuses. */
#pragma once

#include "kernels/kernel.h"
#include "kernels/simd/path.h"

/* The routine for the call's `activation`: NULL for "none", or if the op has no such attribute. */
dsdk_status find_activation(const simd_path *simd, const dsdk_call *call, element_type type,
                            map_routine **routine, dsdk_sink *sink);
