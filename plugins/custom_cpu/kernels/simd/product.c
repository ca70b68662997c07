/* The register-blocked cores of matrix products. */
#include "kernels/simd/strip.h"

#define DOT_ROWS 3
#define SWEEP_TERMS 4

#define E T_WRAPPING /* an element */
#define V TYPED(vector)

#define TEMPLATE "kernels/simd/product_template.h"
#include "kernels/simd/each_type.h"

const product_routines *const SIMD(products)[COMPUTE_TYPE_COUNT] = {BY_TYPE(&products)};
