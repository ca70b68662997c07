/* Batches of matrix products: out = activation(a @ b + bias) + residual.
 *
 * The output is cut into blocks, and each is one task that shares nothing with the others, so
 * threads never wait for each other. gemm_plan.c chooses the blocks, and gemm.c runs them. */
#pragma once

#include "kernels/panels.h"

enum { GEMM_A = 1, GEMM_B, GEMM_BIAS, GEMM_RESIDUAL }; /* the operands after OUT */

/* The most terms that one lane adds in a row. Where terms are alike their rounding errors do not
 * cancel, so longer runs lose accuracy. */
#define BLOCK_DEPTH 256
#define STAGED_A_ROWS (8 * STRIP_ROWS)

typedef struct {
  format type;
  loop_nest batch;
  loop rows, columns, depth; /* m, n and k, with every operand's strides */
  bool has_bias;
  bool has_row_bias; /* instead: a dense value of the compute type for each row */
  bool has_residual, b_is_constant;
  bool gates;              /* with an activation: the residual multiplies its result */
  bool has_addend;         /* instead: one with dense rows of the compute type, before activation */
  map_routine *activation; /* or NULL */

  /* A convolution's factors are not matrices in memory. */
  bool a_is_made, b_is_made; /* by a gemm_source. Only the batch has strides for that one then. */
  const right_factor *b;     /* NULL, or b in place of the strides above */
  int64_t depth_step;        /* 0, or the terms of a pass: at most BLOCK_DEPTH */
} gemm_problem;

typedef enum {
  GEMM_PACKED,   /* b is copied into panels that stay in the L2 cache while the rows of a pass */
  GEMM_CONSTANT, /* the same, but the panels are made once, and kept */
  GEMM_STREAMED, /* too few rows to repay a copy: b's dense rows are read where they are */
  GEMM_DOTS,     /* the same, for a b whose columns are dense */
  GEMM_THIN,     /* so few rows that memory sets the pace: any dense b is read where it is */
  GEMM_SMALL,    /* a few hundred terms in all, of dense operands: no blocks and no workspace */
} gemm_method;

typedef struct {
  dsdk_device *device;
  format type;
  right_factor b;
  const product_routines *routines;
  product_routine *in_place; /* for GEMM_DOTS and GEMM_THIN */
  bool sweeps;               /* it takes b by rows */
  int64_t panel_bytes, panel_columns;
  bool has_bias, has_row_bias, a_is_made, b_is_made, b_is_matrix;
  bool adds_residual, rectifies;           /* in the inner loop */
  map_routine *activation, *join_residual; /* after it; or NULL */

  gemm_method method;
  loop_nest blocks; /* columns, rows, and then the batch */
  loop depth;       /* which counts pairs, if b has them */
  bool stages_a, stages_out;
  /* Where each buffer lies in a thread's share of the workspace. */
  int64_t b_at, edge_at, a_at, out_at, bias_at, residual_at, slot_bytes;

  /* If there are several, the steps of the depth are tasks of their own, which come first. */
  int64_t pieces, pieces_at;

  work_split work, piece_work;
  int64_t cost, workspace_bytes;
} gemm;

/* Makes a factor that is stored nowhere. Both functions get the start of the batch's matrix, and
 * give its `depth` terms from `k` on. */
typedef struct {
  const void *context;
  /* Writes consecutive panels. The last one is filled up with zeros. */
  void (*pack_b)(const void *context, const char *b, int64_t k, int64_t depth, int64_t column,
                 int64_t columns, char *packed);
  /* Points at each of `count` dense rows, where it is or in `buffer`, which has room for all. */
  void (*find_a)(const void *context, const char *a, int64_t k, int64_t depth, int64_t row,
                 int64_t count, const char *rows[], char *buffer);
} gemm_source;

#define SHORTEST_DOT 64

void gemm_plan(gemm *self, dsdk_device *device, const gemm_problem *problem);
/* `source` is NULL unless a factor is made. */
void gemm_run(const gemm *self, const operands *at, const gemm_source *source);
