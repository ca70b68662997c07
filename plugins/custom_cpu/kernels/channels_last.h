/* conv2d and fused_conv2d for images whose channels are innermost. */
#pragma once

#include "kernels/window.h"

bool suits_channels_last(const dsdk_call *call);

dsdk_status prepare_channels_last(dsdk_device *device, const dsdk_call *call, const window *shape,
                                  dsdk_prepared *prepared, dsdk_sink *sink);
