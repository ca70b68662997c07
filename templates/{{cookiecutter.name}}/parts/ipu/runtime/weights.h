/* Packed weights, by constant id. A model is compiled once for each shape of its inputs, and all
 * those programs share one packed copy of each weight. */
#pragma once

#include "runtime/device.h"

/* The packed copy of a constant matrix, which is made if this is its first user. */
ipu_result acquire_weight(dsdk_device *device, uint64_t id, const dsdk_tensor *matrix,
                          ipu_address *packed);
void release_weight(dsdk_device *device, ipu_address packed);
