/* What the instances of strip_template.h share: the size of a block, and the prefetching. */
#pragma once

#include "kernels/simd/internal.h"

#define BLOCK_VECTORS (VECTOR_BYTES == 64 ? 4 : 2) /* in a row of sums, for 32 or 16 registers */
#define V_LANES (VECTOR_BYTES / (int)sizeof(E))

/* Prefetches are spread over the arithmetic. A burst of them would stall, since the CPU tracks only
 * a dozen misses, and the loads of b need some of those. This many terms take 100 cycles. */
#define CHUNK_TERMS (32 / BLOCK_VECTORS)

ALWAYS_INLINE void prefetch_far(uintptr_t address) {
  __builtin_prefetch((const void *)address, 0, 2);
}

ALWAYS_INLINE void prefetch_row(const char *first, int64_t offset, const int vectors) {
  UNROLLED for (int at = 0; at < vectors * VECTOR_BYTES; at += LINE_BYTES) {
    __builtin_prefetch((const void *)((uintptr_t)first + (uintptr_t)(offset + at)));
  }
}
