/* The right factor of a product as the inner loops read it: panels of a few columns, whose rows
 * follow each other in memory. */
#pragma once

#include "kernels/kernel.h"
#include "kernels/tile.h"

/* Copies `depth` rows of b into consecutive panels of the compute type. The last one is filled up
 * with zeros. */
void panels_pack(const simd_path *simd, const format *type, tile b, int64_t depth, int64_t columns,
                 char *packed);

/* Makes such panels, of `depth` rows each, the b of `part`. */
static inline void read_from_panels(product *part, const simd_path *simd, const char *packed,
                                    int64_t depth) {
  part->b = packed;
  part->b_pitch = simd->panel_bytes;
  part->panel_pitch = depth * simd->panel_bytes;
}

/* The cost of one column of a product. Even one row must read all of b, which costs as much as
 * several rows' arithmetic. */
static inline int64_t product_cost(int64_t rows, int64_t depth) {
  const int64_t products_per_cost = 8;
  return divide_up((rows + STRIP_ROWS) * max64(depth, 1), products_per_cost);
}

/* An extent, with its stride in bytes. */
typedef struct {
  int64_t extent, stride;
} factor_axis;

/* A right factor where it is stored. Its rows are the terms. Those of a convolution's weight are
 * every channel of one tap and then of the next, and any other factor has one tap. */
typedef struct {
  format type;
  const pair_routines *pairs; /* if a row of a panel is to hold two terms; else NULL */
  factor_axis down, across, channels, columns;
} right_factor;

static inline int64_t factor_terms(const right_factor *b) {
  return b->down.extent * b->across.extent * b->channels.extent;
}

/* The rows of a whole panel. */
static inline int64_t factor_depth(const right_factor *b) {
  return b->pairs ? divide_up(factor_terms(b), 2) : factor_terms(b);
}

/* As panels_pack, for `depth` rows of panels from `k` on. `first` is the first column's start. */
void factor_pack(const simd_path *simd, const right_factor *b, char *first, int64_t k,
                 int64_t depth, int64_t columns, char *packed);

/* A constant is packed whole, in the order in which a product reads it: group after group of
 * STRIP_BYTES of columns, and within a group, one step of the depth after another. */
typedef struct {
  const char *panels;   /* NULL if there is no room; see packed_find */
  const bool *has_tiny; /* for each group of pairs; see pair_routines */
} kept_panels;

/* The packed copy of the launch's operand `position`. An optional one is made only while the
 * device holds little; see packed_is_affordable. */
kept_panels factor_keep(dsdk_device *device, const operands *at, int position,
                        const right_factor *b, int64_t depth_step, bool is_optional);
