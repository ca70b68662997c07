/* The instruction sets that this build has paths for, and which of them the CPU has. */
#pragma once

#include "device_sdk.h"
#include "kernels/simd/path.h"

#define INSTRUCTION_SETS "auto, avx512_bf16, avx512_vnni, avx512, avx2 or portable"

/* `name` is one of those. "auto" is the first of the others that the CPU has. */
dsdk_status choose_path(const char *name, simd_path *path, dsdk_sink *sink);
