/* Includes the file TEMPLATE once for each compute type, with these macros:
 *
 *   T           the type
 *   T_NAME      the suffix that TYPED adds
 *   T_WRAPPING  the type of T's size in which overflow is defined
 *   T_IS_FLOAT  0 or 1 */

#define T uint8_t
#define T_NAME uint8
#define T_WRAPPING uint8_t
#define T_IS_FLOAT 0
#include "kernels/simd/one_type.h"

#define T int32_t
#define T_NAME int32
#define T_WRAPPING uint32_t
#define T_IS_FLOAT 0
#include "kernels/simd/one_type.h"

#define T int64_t
#define T_NAME int64
#define T_WRAPPING uint64_t
#define T_IS_FLOAT 0
#include "kernels/simd/one_type.h"

#define T uint64_t
#define T_NAME uint64
#define T_WRAPPING uint64_t
#define T_IS_FLOAT 0
#include "kernels/simd/one_type.h"

#define T float
#define T_NAME float32
#define T_WRAPPING float
#define T_IS_FLOAT 1
#include "kernels/simd/one_type.h"

#define T double
#define T_NAME float64
#define T_WRAPPING double
#define T_IS_FLOAT 1
#include "kernels/simd/one_type.h"
