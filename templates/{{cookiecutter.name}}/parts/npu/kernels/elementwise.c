/* Elementwise ops, on the vector unit. A new one is one line: its name in the catalogue, and an
 * expression of the elements a and b, which are floats whatever the dtype. */
#include <math.h>

#include "kernels/kernels.h"

#define ELEMENTWISE(op, expression) FORMULA_KERNEL(op, "dsdk." #op, expression)

ELEMENTWISE(cast, a)
ELEMENTWISE(add, a + b)
ELEMENTWISE(subtract, a - b)
ELEMENTWISE(multiply, (a * b))
ELEMENTWISE(divide, a / b)
ELEMENTWISE(exp, expf(a))
ELEMENTWISE(sigmoid, 1 / (1 + expf(-a)))
ELEMENTWISE(relu, a < 0 ? 0 : a)
