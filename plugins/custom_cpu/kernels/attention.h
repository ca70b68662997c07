/* attention and grouped_attention, without ever holding the whole matrix of scores.
 *
 * A task takes a block of rows past the keys, a block at a time. A row is one query of one head,
 * and a task's heads all have the same keys and values. Each row keeps the largest score so far,
 * the sum of its weights relative to that, and the weighted sum of values. When a larger score
 * arrives, both sums are scaled down to match.
 *
 * If there are few rows, as in decoding, the keys are also cut into pieces. Each piece is a task,
 * and their sums are merged in the same way.
 *
 * attention_plan.c chooses the blocks, and attention.c runs them. */
#pragma once

#include "kernels/panels.h"

/* The operands after OUT. Only attention has a residual, and only the grouped op the last two. */
enum { QUERY = 1, KEY, VALUE, MASK, RESIDUAL, LENGTHS = RESIDUAL, SINKS };

#define MOST_ROWS (24 * STRIP_ROWS) /* of a task; each packs the keys and values again */
#define SHORTEST_PIECE 64

typedef struct {
  dsdk_executable base;
  const simd_path *simd;
  const attention_routines *routines;
  format type;
  double scale, softcap;
  int64_t window;
  bool is_grouped, causal, has_mask, has_residual, has_lengths, has_sinks;

  loop_nest blocks; /* the queries, the heads of a group, and then the batch */
  loop keys, depth, width;
  int64_t rows, strip_rows, most_pieces;
  int64_t key_cost; /* in a task */
  /* These read the keys and the values where they are. If they are NULL, those are packed. */
  product_routine *dots, *sweep;

  /* Where each buffer lies in a thread's share of the workspace. */
  int64_t queries_at, keys_at, values_at, scores_at, mask_at, residual_at, totals_at, slot_bytes;
  /* A task's totals are the state of each row, and then their sums. Pieces keep theirs. */
  int64_t sums_at, totals_bytes, pieces_at;
} attention_plan;

run_function run_attention;
