/* Batches of matrix products: out = activation(a @ b + bias) + residual.
 *
 * The output is cut into blocks, and each is one task that shares nothing with the others, so
 * threads never wait for each other. */
#ifndef KERNELS_GEMM_H
#define KERNELS_GEMM_H

#include "kernels/panels.h"

enum { GEMM_A = 1, GEMM_B, GEMM_BIAS, GEMM_RESIDUAL }; /* the operands after OUT */

typedef struct {
  format type;
  loop_nest batch;
  loop rows, columns, depth; /* m, n and k, with every operand's strides */
  bool has_bias;
  bool has_row_bias; /* instead: a dense value of the compute type for each row */
  bool has_residual, b_is_constant;
  bool has_addend;         /* instead: one with dense rows of the compute type, before activation */
  bool b_is_made;          /* by a gemm_packer. Only the batch has strides for b then. */
  map_routine *activation; /* or NULL */
} gemm_problem;

typedef enum {
  GEMM_PACKED,   /* b is copied into panels that stay in the L2 cache while the rows of a pass */
  GEMM_CONSTANT, /* the same, but the panels are made once, and kept */
  GEMM_STREAMED, /* too few rows to repay a copy: b's dense rows are read where they are */
  GEMM_DOTS,     /* the same, for a b whose columns are dense */
  GEMM_SMALL,    /* a few hundred terms in all, of dense operands: no blocks and no workspace */
} gemm_method;

typedef struct {
  dsdk_device *device;
  format type;
  const product_routines *routines;
  int64_t panel_bytes, panel_columns;
  bool has_bias, has_row_bias, has_addend, b_is_made;
  map_routine *activation, *add_residual; /* or NULL */

  gemm_method method;
  loop_nest blocks; /* columns, rows, and then the batch */
  loop depth;
  bool stages_a, stages_out;
  /* Where each buffer lies in a thread's share of the workspace. */
  int64_t b_at, edge_at, a_at, out_at, bias_at, residual_at, slot_bytes;

  work_split work;
  int64_t cost, workspace_bytes;
} gemm;

/* Makes a b that is stored nowhere. `pack` writes `depth` rows from `k` on, of the batch's matrix
 * at `b`, as consecutive panels. The last one is filled up with zeros. */
typedef struct {
  void (*pack)(const void *context, const char *b, int64_t k, int64_t depth, int64_t column,
               int64_t columns, char *packed);
  const void *context;
} gemm_packer;

void gemm_plan(gemm *self, dsdk_device *device, const gemm_problem *problem);
/* `packer` is NULL unless b is made. */
void gemm_run(const gemm *self, const operands *at, const gemm_packer *packer);

#endif
