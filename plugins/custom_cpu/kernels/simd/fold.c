/* Reductions and scans along rows. */
#include "kernels/simd/internal.h"

/* Enough independent partial results to fill four vectors, which hides the latency. */
#define PARTIALS (4 * VECTOR_BYTES / (int)sizeof(T))

#define TEMPLATE "kernels/simd/fold_template.h"
#include "kernels/simd/each_type.h"

fold_routine *const *const SIMD(folds)[COMPUTE_TYPE_COUNT] = {BY_TYPE(folds)};
scan_routine *const *const SIMD(scans)[COMPUTE_TYPE_COUNT] = {BY_TYPE(scans)};
