/* The register-blocked cores of matrix products. */
#include "kernels/simd/internal.h"

#define DOT_ROWS 3
#define LINE_BYTES 64

/* Unrolling the loops over a block's rows and columns keeps its sums in registers. */
#if defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 6")
#endif

#define E T_WRAPPING /* an element */
#define V TYPED(vector)
#define V_LANES (VECTOR_BYTES / (int)sizeof(E))

#define TEMPLATE "kernels/simd/product_template.h"
#include "kernels/simd/each_type.h"

const product_routines *const SIMD(products)[COMPUTE_TYPE_COUNT] = {BY_TYPE(&products)};
