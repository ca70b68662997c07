/* The elementwise ops. Each row has the op's name in `map_op`; its name in the catalogue, which its
 * routine in map_template.h has too; and the cost of one element, as in elementwise.c. */
#pragma once

#define COMMON_MAPS(ROW)                                                            \
  ROW(MAP_ABS, abs, CHEAP)                                                          \
  ROW(MAP_ADD, add, CHEAP)                                                          \
  ROW(MAP_CLIP, clip, CHEAP)                                                        \
  ROW(MAP_EQUAL, equal, CHEAP)                                                      \
  ROW(MAP_FLOOR_DIVIDE, floor_divide, LIBRARY_CALL)                                 \
  ROW(MAP_GREATER, greater, CHEAP)                                                  \
  ROW(MAP_GREATER_EQUAL, greater_equal, CHEAP)                                      \
  ROW(MAP_LESS, less, CHEAP)                                                        \
  ROW(MAP_LESS_EQUAL, less_equal, CHEAP)                                            \
  ROW(MAP_MAXIMUM, maximum, CHEAP)                                                  \
  ROW(MAP_MINIMUM, minimum, CHEAP)                                                  \
  ROW(MAP_MULTIPLY, multiply, CHEAP)                                                \
  ROW(MAP_NEGATIVE, negative, CHEAP)                                                \
  ROW(MAP_NOT_EQUAL, not_equal, CHEAP)                                              \
  ROW(MAP_POW, pow, POLYNOMIAL) /* between a square's cost and a general power's */ \
  ROW(MAP_RELU, relu, CHEAP)                                                        \
  ROW(MAP_REMAINDER, remainder, LIBRARY_CALL)                                       \
  ROW(MAP_SIGN, sign, CHEAP)                                                        \
  ROW(MAP_SUBTRACT, subtract, CHEAP)

#define FLOAT_MAPS(ROW)                     \
  ROW(MAP_ACOS, acos, POLYNOMIAL)           \
  ROW(MAP_ASIN, asin, POLYNOMIAL)           \
  ROW(MAP_ATAN, atan, POLYNOMIAL)           \
  ROW(MAP_ATAN2, atan2, POLYNOMIAL)         \
  ROW(MAP_CEIL, ceil, CHEAP)                \
  ROW(MAP_COS, cos, LIBRARY_CALL)           \
  ROW(MAP_DIVIDE, divide, CHEAP)            \
  ROW(MAP_ERF, erf, POLYNOMIAL)             \
  ROW(MAP_EXP, exp, POLYNOMIAL)             \
  ROW(MAP_EXPM1, expm1, LIBRARY_CALL)       \
  ROW(MAP_FLOOR, floor, CHEAP)              \
  ROW(MAP_GELU, gelu, POLYNOMIAL)           \
  ROW(MAP_GELU_TANH, gelu_tanh, POLYNOMIAL) \
  ROW(MAP_IS_NAN, isnan, CHEAP)             \
  ROW(MAP_LOG, log, LIBRARY_CALL)           \
  ROW(MAP_LOG1P, log1p, LIBRARY_CALL)       \
  ROW(MAP_ROUND, round, CHEAP)              \
  ROW(MAP_RSQRT, rsqrt, CHEAP)              \
  ROW(MAP_SIGMOID, sigmoid, POLYNOMIAL)     \
  ROW(MAP_SILU, silu, POLYNOMIAL)           \
  ROW(MAP_SIN, sin, LIBRARY_CALL)           \
  ROW(MAP_SQRT, sqrt, CHEAP)                \
  ROW(MAP_TANH, tanh, POLYNOMIAL)           \
  ROW(MAP_TRUNC, trunc, CHEAP)

#define INTEGER_MAPS(ROW)                          \
  ROW(MAP_AND, bitwise_and, CHEAP)                 \
  ROW(MAP_INVERT, bitwise_invert, CHEAP)           \
  ROW(MAP_LEFT_SHIFT, bitwise_left_shift, CHEAP)   \
  ROW(MAP_OR, bitwise_or, CHEAP)                   \
  ROW(MAP_RIGHT_SHIFT, bitwise_right_shift, CHEAP) \
  ROW(MAP_XOR, bitwise_xor, CHEAP)

#define ALL_MAPS(ROW) COMMON_MAPS(ROW) FLOAT_MAPS(ROW) INTEGER_MAPS(ROW)
