/* A custom op, its kernel, and the patterns that put it into graphs. Conformance tests the kernel
 * against the decomposition, which also runs wherever the kernel declines. */
#include <math.h>

#include "kernels/kernels.h"

#define SWISH PLUGIN_NAME ".swish"

OP(swish, .name = SWISH, .doc = "x * sigmoid(beta * x), in one pass over memory.",
   .signature = "x[...], beta=1.0 -> out[...]", .dtypes = "float32 float16",
   .decomposition = "multiply(x, sigmoid(multiply(x, beta)))", .ulps = 2)

FORMULA_KERNEL(swish, SWISH, a * (1 / (1 + expf(-b * a))))

PATTERN(scaled_swish, .match = "multiply(x, sigmoid(multiply(x, beta)))",
        .replacement = SWISH "(x, beta=beta)")
PATTERN(swish, .match = "multiply(x, sigmoid(x))", .replacement = SWISH "(x, beta=1.0)")
