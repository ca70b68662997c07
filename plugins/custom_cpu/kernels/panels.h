/* The right factor of a product as the inner loops read it: panels of a few columns, whose rows
 * follow each other in memory. */
#ifndef KERNELS_PANELS_H
#define KERNELS_PANELS_H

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

/* A constant is packed whole, in the order in which a product reads it: group after group of this
 * many panels, and within a group, one step of the depth after another. */
#define GROUP_PANELS 4

typedef struct {
  const format *type;
  tile b;
  int64_t depth, depth_step, columns; /* `depth_step` must follow from `depth` alone */
} constant_factor;

/* The packed copy of the launch's operand `position`, or NULL; see packed_find. */
const char *panels_of_constant(dsdk_device *device, const operands *at, int position,
                               const constant_factor *factor);

#endif
