/* What the files of one path share. */
#pragma once

#include "kernels/simd/path.h"
#include "kernels/simd/vector.h"

#define PASTE(a, b) a##_##b
#define JOIN(a, b) PASTE(a, b)

/* An external name, which must differ between paths. */
#define SIMD(name) JOIN(SIMD_PATH, name)
/* A name in a template, which must differ between types; see each_type.h. */
#define TYPED(name) JOIN(name, T_NAME)
#define WRAPPING(x) ((T_WRAPPING)(x))
/* The initialisers of a table that has one instance of `name` for each compute type. */
#define BY_TYPE(name)                                                                    \
  [TYPE_UINT8] = name##_uint8, [TYPE_INT32] = name##_int32, [TYPE_INT64] = name##_int64, \
  [TYPE_UINT64] = name##_uint64, [TYPE_FLOAT32] = name##_float32, [TYPE_FLOAT64] = name##_float64

/* Stands before a loop whose output is apart from each input, or exactly that input. */
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* Unrolling the loops over a block's rows and columns keeps its sums in registers. */
#if defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 8")
#endif

/* Defines a map_routine from an expression in x. */
#define UNARY_MAP(name, In, Out, expression)                           \
  static void name(void *out, const void *const in[], int64_t count) { \
    const In *xs = in[0];                                              \
    INDEPENDENT for (int64_t i = 0; i < count; i++) {                  \
      In x = xs[i];                                                    \
      ((Out *)out)[i] = (Out)(expression);                             \
    }                                                                  \
  }

/* NaN in either operand propagates. */
#define LARGER(a, b) ((a) > (b) || IS_NAN(a) ? (a) : (b))
#define SMALLER(a, b) ((a) < (b) || IS_NAN(a) ? (a) : (b))
#define IS_NAN(x) ((x) != (x))

#define PANEL_BYTES (2 * VECTOR_BYTES)
#define LINE_BYTES 64

/* A loop that is bound by memory reads so many parts of a matrix side by side, each from end to
 * end. The hardware's prefetcher then keeps far more lines in flight than for one part, or than
 * prefetch instructions can. Those only bring the next few lines closer. */
#define STREAMS 8
#define STREAM_AHEAD 512

/* The distance to prefetch at, for lines of so many bytes that are `pitch` apart. */
ALWAYS_INLINE int64_t stream_ahead(int64_t bytes, int64_t pitch) {
  return pitch == bytes ? STREAM_AHEAD : (STREAM_AHEAD / (bytes + 1) + 1) * pitch;
}

/* The address may lie past any array's end. */
ALWAYS_INLINE void prefetch_stream(const void *from, int64_t distance) {
  __builtin_prefetch((const void *)((uintptr_t)from + (uintptr_t)distance));
}

copy_routine SIMD(copy);
pack_routine SIMD(pack);
unpack_routine SIMD(unpack);
unfold_routine SIMD(unfold);
gather_routine SIMD(gather_windows);
extern map_routine *const SIMD(conversions)[TYPE_COUNT][TYPE_COUNT];
extern map_routine *const *const SIMD(maps)[COMPUTE_TYPE_COUNT];
extern map_routine *const SIMD(moves)[17];
extern map_routine *const SIMD(selects)[17];
extern fold_routine *const *const SIMD(folds)[COMPUTE_TYPE_COUNT];
extern scan_routine *const *const SIMD(scans)[COMPUTE_TYPE_COUNT];
extern norm_routine *const SIMD(norms)[COMPUTE_TYPE_COUNT][NORM_COUNT];
extern const attention_routines *const SIMD(attentions)[COMPUTE_TYPE_COUNT];
extern const product_routines *const SIMD(products)[COMPUTE_TYPE_COUNT];
extern const thin_routines SIMD(thin)[TYPE_COUNT];
extern const window_routines *const SIMD(windows)[COMPUTE_TYPE_COUNT];
extern const integer_routines SIMD(integers);
extern const quantizing_routines SIMD(quantizing);
extern const nbits_routines SIMD(nbits_float), SIMD(nbits_int8);
