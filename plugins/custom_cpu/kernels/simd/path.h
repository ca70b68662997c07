/* The inner loops, as the kernels see them.
 *
 * The files in this folder are compiled once for each instruction set, and each compilation is a
 * path. Its routines know nothing of tensors or threads, and most take only dense arrays. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kernels/simd/maps.h"

/* Arithmetic exists in the first six types. The others are widened to one of them. */
typedef enum {
  TYPE_UINT8,
  TYPE_INT32,
  TYPE_INT64,
  TYPE_UINT64,
  TYPE_FLOAT32,
  TYPE_FLOAT64,
  TYPE_BOOL,
  TYPE_INT8,
  TYPE_INT16,
  TYPE_UINT16,
  TYPE_UINT32,
  TYPE_FLOAT16,
  TYPE_BFLOAT16,
  TYPE_COUNT
} element_type;
#define COMPUTE_TYPE_COUNT (TYPE_FLOAT64 + 1)

/* The largest element that is moved: a complex128. */
typedef struct {
  uint64_t halves[2];
} bits128;

/* ---- Copies -------------------------------------------------------------------------------- */

/* A matrix in memory. Its extents travel apart, and its strides are in bytes. */
typedef struct {
  char *data;
  int64_t row_stride;
  int64_t column_stride;
} tile;

/* Copies elements of 1, 2, 4, 8 or 16 bytes between tiles that do not overlap. */
typedef void copy_routine(const tile *dst, const tile *src, int64_t rows, int64_t columns,
                          int size);

/* ---- Maps ---------------------------------------------------------------------------------- */

/* out[i] = f(in[0][i], in[1][i], ...). `out` may be exactly an input of its own element size. */
typedef void map_routine(void *out, const void *const in[], int64_t count);

/* The first two are no ops of the catalogue. */
#define MAP_NUMBER(op, name, cost) op,
typedef enum { MAP_IS_ZERO, MAP_IS_NONZERO, ALL_MAPS(MAP_NUMBER) MAP_COUNT } map_op;

/* ---- Folds and scans ----------------------------------------------------------------------- */

/* Combines the elements of each row of `in` into out[row]. `columns` is at least 1. */
typedef void fold_routine(void *out, const void *in, int64_t rows, int64_t columns);

typedef enum { FOLD_SUM, FOLD_PRODUCT, FOLD_MAX, FOLD_MIN, FOLD_COUNT } fold_op;

/* Goes on along each row, of which `start` elements came in earlier calls. `state` is the
 * routine's own between those calls, and has 8 bytes for each row. SCAN_SUM writes an element for
 * each that it reads. The others keep one int64 position for each row in `out`. */
typedef void scan_routine(void *out, const void *in, int64_t rows, int64_t columns, int64_t start,
                          void *state);

typedef enum { SCAN_SUM, SCAN_ARGMAX, SCAN_ARGMIN, SCAN_COUNT } scan_op;

/* ---- Normalisation ------------------------------------------------------------------------- */

typedef struct {
  const void *weight, *bias; /* as long as a row, or NULL */
  double epsilon;
} norm_parameters;

/* Normalises each row. `out` may be exactly `in`. */
typedef void norm_routine(void *out, const void *in, int64_t rows, int64_t columns,
                          const norm_parameters *parameters);

typedef enum { NORM_SOFTMAX, NORM_LOG_SOFTMAX, NORM_LAYER, NORM_RMS, NORM_COUNT } norm_op;

/* A softmax whose row arrives in pieces. `total` is the sum of exp(score - largest). */
typedef struct {
  double largest, total;
} softmax_state;

typedef struct {
  /* Takes x * scale + mask as the next scores, and leaves exp(score - largest) in x. `mask` may be
   * NULL. Returns the factor by which the weights of earlier pieces have shrunk. */
  double (*weigh)(void *x, const void *mask, int64_t count, double scale, softmax_state *state);
  void (*scale)(void *x, int64_t count, double factor);
  void (*add_scaled)(void *sums, const void *x, int64_t count, double factor);
  /* rotary_embedding of the first `count` elements of x. `out` may be exactly x. */
  void (*rotate)(void *out, const void *x, const void *cos, const void *sin, int64_t count,
                 bool interleaved);
} attention_routines;

/* ---- Matrix products ----------------------------------------------------------------------- */

#define STRIP_ROWS 6
#define STRIP_BYTES                                                            \
  256 /* a whole number of the blocks of columns that `strip` computes at once \
       */
#define SWEEP_BYTES 4096
#define DOT_COLUMNS 4 /* what `dots` computes at once */

/* An address that moves on as it is prefetched. It is a number, since it may pass any array's end.
 */
typedef struct {
  uintptr_t address;
  int64_t stride;
} prefetch_walk;

/* c = a @ b + addend + row_bias + residual, or its ReLU. The rows of all but b are dense. Pitches
 * are in bytes. */
typedef struct {
  int64_t rows, columns, depth;
  const char *a;
  int64_t a_pitch;
  const char *const *a_rows; /* for `strip`: NULL, or each row's address in place of those two */
  const char *b;
  int64_t b_pitch;     /* from one row of b to the next; for `dots`, from one column */
  int64_t panel_pitch; /* from one panel of b to the next */
  char *c;
  int64_t c_pitch;
  const char *addend; /* NULL, a bias with a pitch of 0, a matrix, or c itself */
  int64_t addend_pitch;
  const char *row_bias; /* NULL, or one addend for each row */
  const char *residual; /* NULL, or a matrix */
  int64_t residual_pitch;
  bool rectifies;
  /* What `strip` fetches into the L2 cache while the arithmetic goes on: a walk that takes a step
   * for every STRIP_BYTES of b that are read, and what lies `next_a` bytes from each term of a. */
  prefetch_walk ahead;
  int64_t next_a;
} product;

typedef void product_routine(const product *operands);

typedef struct {
  /* For at most STRIP_ROWS rows. b is a sequence of panels whose rows are `panel_bytes` wide.
   * The last panel may be read in full, even if it has fewer columns. */
  product_routine *strip;
  /* For so few terms that starting is the main cost. b has dense rows. It takes only an addend. */
  product_routine *small;
  /* For one row, and whole panels of at most SWEEP_BYTES in all. b has dense rows. */
  product_routine *sweep;
  /* For a b whose columns are dense. NULL for integers. */
  product_routine *dots;
} product_routines;

/* For so few rows that reading b from memory is the main cost. b is read where it is, in its stored
 * type, and all else is float32. They take only an addend, and read nothing past an edge. */
#define THIN_ROWS 4       /* computed at once */
#define THIN_COLUMNS 4096 /* that `sweep` computes at once, for one row */
typedef struct {
  product_routine *dots;  /* for a b whose columns are dense */
  product_routine *sweep; /* for dense rows */
} thin_routines;

/* bfloat16 products with float32 sums. An element of a or b is a pair of neighbouring terms, the
 * first in the low half, and `depth` counts pairs. */
#define PAIR_BYTES 4
typedef struct {
  /* The CPU's instruction treats subnormal factors and sums as zero. `strip` is therefore only for
   * factors in which `has_tiny` finds nothing, and `exact_strip` is for the others. */
  product_routine *strip, *exact_strip;
  bool (*has_tiny)(const char *pairs, int64_t pitch, int64_t rows, int64_t count);
  /* Makes panels of the pairs of b's rows. Zeros fill up the last pair and the last panel. */
  void (*pack)(char *packed, int64_t panel_pitch, const tile *b, int64_t terms, int64_t columns);
} pair_routines;

/* Copies `depth` dense rows, `pitch` bytes apart, into `panels` dense panels. */
typedef void pack_routine(char *packed, int64_t panel_pitch, const char *b, int64_t pitch,
                          int64_t depth, int64_t panels);

/* ---- Sliding windows ----------------------------------------------------------------------- */

/* Tap t of window w lies on pixel w * stride + t * dilation - before, or else on padding. */
typedef struct {
  int64_t pixels, windows, taps;
  int64_t stride, dilation, before;
} window_axis;

typedef struct {
  window_axis down, across;
} window;

/* Images of dense planes, seen as a matrix that has a row for each plane and tap, and a column for
 * each image and window. Padding reads as zero. */
typedef struct {
  window shape;
  int64_t image_pitch;
  int size; /* of an element: 4 or 8 */
} unfolding;

/* Writes a piece of that matrix as one panel. Zeros follow its `columns`. */
typedef void unfold_routine(char *panel, const unfolding *matrix, const char *images, int64_t row,
                            int64_t rows, int64_t column, int64_t columns);

/* Dense images with their channels last, seen as a matrix that has a row for each image and window:
 * `tap_bytes` of the pixel under each tap in turn. */
typedef struct {
  window shape;
  const char *images;
  int64_t pixel_bytes, tap_bytes;
  uint8_t padding; /* each of its bytes */
} window_rows;

/* Writes `count` rows of that matrix. */
typedef void gather_routine(const tile *out, const window_rows *matrix, int64_t first,
                            int64_t count);

/* Some rows of windows, over as many planes as a panel is wide. Each buffer is a panel with a row
 * for each pixel, window or tap. Vectors thus run across planes, and are full whatever the planes'
 * size and the windows' stride. */
typedef struct {
  window shape;
  int64_t first, end; /* the rows of windows */
  int64_t top;        /* the first row of pixels in x and x_grad */
  bool counts_padding;
  const char *x, *bias;
  char *y;      /* the result, or its gradient */
  char *weight; /* or its gradient, which is added to */
  char *x_grad; /* added to */
} band;

typedef void band_routine(const band *operands);

typedef enum {
  BAND_MAX,
  BAND_MAX_GRAD,
  BAND_MEAN,
  BAND_MEAN_GRAD,
  BAND_FILTER,
  BAND_FILTER_INPUT_GRAD,
  BAND_FILTER_WEIGHT_GRAD,
  BAND_COUNT
} band_op;

typedef struct {
  band_routine *bands[BAND_COUNT];
  /* Sets each pixel of dense planes to the sum of its terms in their unfolded matrix. */
  void (*fold)(void *planes, const void *matrix, int64_t count, const window *shape);
} window_routines;

/* ---- 8-bit products ------------------------------------------------------------------------ */

/* These multiply an unsigned a by a signed b, exactly. Stored bytes become such by an exclusive or
 * with `flip`. A panel has as many columns as one of float32, and is a sequence of steps. */
#define INTEGER_STEP 8            /* terms */
#define INTEGER_BLOCK_COLUMNS 64  /* from one row of sums to the next */
#define INTEGER_FILTER_COLUMNS 16 /* what `filter` computes at once */

/* sums = start + a @ panels, for their full width. */
typedef struct {
  int64_t rows, panels, steps; /* the steps of each panel */
  const char *a;               /* as `take` leaves it */
  int64_t a_pitch;
  const char *panel;    /* the first; the next follows it */
  const int32_t *terms; /* in the narrow form, the first term of each step */
  const uint32_t *start;
  uint32_t *sums;
  /* One walk moves on with each step of each panel and strip. Two more fetch `row_lines` lines for
   * each row. */
  prefetch_walk by_step, by_row[2];
  int row_lines;
} integer_product;

/* A piece of a panel. */
typedef struct {
  const uint8_t *b; /* dense rows of the panel's width */
  uint8_t flip;
  int64_t first_term, steps;
  char *panel; /* in the narrow form, NULL only counts the steps */
  int32_t *terms;
  uint32_t *column_sums; /* added to */
} integer_packing;

typedef struct {
  int size;               /* of an element of either factor */
  int strip_rows, panels; /* that `multiply` computes at once; it takes no more panels */
  void (*take)(void *out, const uint8_t *a, int64_t count, uint8_t flip);
  int64_t (*pack)(const integer_packing *piece); /* returns the steps that it made */
  void (*multiply)(const integer_product *operands);
} integer_form;

typedef struct {
  /* The plain form has one step for every INTEGER_STEP terms. The narrow one is faster, but large
   * values of b take further steps. It may be NULL. */
  const integer_form *plain, *narrow;
  uint32_t (*sum_row)(const uint8_t *a, int64_t count, uint8_t flip);
  /* sums[i][j] -= by_row[i] * by_column[j] */
  void (*subtract_outer)(uint32_t *sums, const uint32_t *by_row, const uint32_t *by_column,
                         int64_t rows, int64_t columns);
  /* sums[j] = start[j] + the sum of pixels[t][j] * weights[t][j]. The weights fit in 16 bits, and
   * their rows are spaced as sums are. */
  void (*filter)(uint32_t *sums, const uint32_t *start, const uint8_t *const pixels[],
                 const uint32_t *weights, int64_t taps, int64_t columns, uint8_t flip);
} integer_routines;

/* ---- Weights of 4 or 8 bits ---------------------------------------------------------------- */

#define NBITS_COLUMNS 64 /* the most that a product with panels has */

/* Some rows of a matrix W, which are the columns of a product; see linear_nbits in the catalogue.
 * The tiles have dense rows. Scales and zero points are float32, and the latter may be NULL. */
typedef struct {
  int bits, group_shift; /* a group has 2^group_shift weights */
  tile weight, scales, zero_points;
} nbits_rows;

/* One way to compute c = a @ W^T + addend + residual, in float32. */
typedef struct {
  /* `take` writes a row of a, of `row_bytes`, in the form that `multiply` reads. */
  int64_t (*row_bytes)(int64_t depth, int bits);
  void (*take)(char *row, const float *x, int64_t depth, int bits);
  /* `scratch` has NBITS_COLUMNS * max(depth, NBITS_SCRATCH_DEPTH) bytes. */
  void (*multiply)(const product *operands, const nbits_rows *w, char *scratch);
} nbits_form;

#define NBITS_SCRATCH_DEPTH 1024
#define NBITS_QUAD 16 /* bytes */
#define NBITS_STEP 32 /* the values of a that are rounded to int8 with one scale */

typedef struct {
  /* `dots` reads W once for each row of a. `panels` first unpacks it. It reads NBITS_COLUMNS rows,
   * in whole quads, and its scales and zero points are transposed. */
  nbits_form dots, panels;
  int most_bits;
} nbits_routines;

/* Writes the first `count` weights of the first row. */
typedef void unpack_routine(float *out, const nbits_rows *w, int64_t count);

/* ---- Quantisation -------------------------------------------------------------------------- */

typedef struct {
  float low, high;
  bool has_nan;
} value_range;

/* What becomes of a band of sums: sums[i][j] * scales[j] + bias[j]. */
typedef struct {
  const uint32_t *sums;
  int64_t rows, columns;
  const float *scales, *bias; /* each has INTEGER_BLOCK_COLUMNS elements */
} scaled_sums;

/* From a number of steps, which is not NaN, to a stored byte: it is rounded, raised to `lowest`,
 * added to `zero`, saturated to 0..255, and then has `flip` applied. */
typedef struct {
  int lowest;
  uint8_t zero, flip;
} byte_rounding;

/* How a quantised op is given its parameters. With the last two, a routine reads only the first
 * element of each. */
typedef enum { FOR_EACH_ELEMENT, ONE_SCALE_AND_ZERO, ONE_SCALE, SCALING_COUNT } scaling;

#define QUANTISED_SUM_INPUTS 8

typedef struct {
  /* By the integer type. The inputs are x, its scales and its zero points. */
  map_routine *quantize[TYPE_COUNT][SCALING_COUNT], *dequantize[TYPE_COUNT][SCALING_COUNT];
  /* By the integer type, and whether a ReLU follows the sum: quantise(dequantise(a) +
   * dequantise(b)), to the bit. The inputs are a and b, each with its one scale and zero point, and
   * then the result's. */
  map_routine *sum[TYPE_COUNT][2];
  void (*extend_range)(value_range *range, const float *x, int64_t count);
  /* Writes the floats, plus `addend` unless that is NULL. Both tiles have dense rows. */
  void (*rescale)(const tile *out, const scaled_sums *values, const tile *addend);
  /* Writes them as bytes, in dense rows. */
  void (*requantize)(const tile *out, const scaled_sums *values, byte_rounding rounding);
} quantizing_routines;

/* ---- A path -------------------------------------------------------------------------------- */

/* Tables are indexed by compute type and then by op, and hold NULL where an op has no meaning. */
typedef struct {
  const char *name;
  copy_routine *copy;
  /* [from][to]: among the compute types, and between each other type and its compute type. */
  map_routine *const (*conversions)[TYPE_COUNT];
  map_routine *const *const *maps;
  map_routine *const *moves, *const *selects; /* `copy` and `where`, by element size */
  fold_routine *const *const *folds;
  scan_routine *const *const *scans;
  norm_routine *const (*norms)[NORM_COUNT];
  const attention_routines *const *attentions;
  const product_routines *const *products;
  const thin_routines *thin;  /* by b's stored type */
  const pair_routines *pairs; /* NULL if the CPU has no bfloat16 products */
  pack_routine *pack;
  unfold_routine *unfold;
  gather_routine *gather_windows;
  const window_routines *const *windows;
  const integer_routines *integers;
  const quantizing_routines *quantizing;
  /* The second rounds a to int8, and needs whole steps in each group. */
  const nbits_routines *nbits_float, *nbits_int8;
  unpack_routine *unpack;
  int panel_bytes;
} simd_path;

extern const simd_path portable_path, avx2_path, avx512_path;
/* What the extensions of AVX-512 change in its path. */
extern const integer_routines avx512_vnni_integers;
extern const nbits_routines avx512_vnni_nbits_int8;
extern const pair_routines avx512_bf16_pairs;
