/* Staging: inner loops take dense arrays of a compute type. A piece of a tensor that is anything
 * else passes through a buffer that stays in the L1 cache, so one loop serves every layout and
 * several dtypes. */
#pragma once

#include "kernels/format.h"
#include "kernels/nest.h"

#define TILE_ELEMENTS 1024

/* Holds a tile of any compute type. */
typedef struct {
  _Alignas(64) char bytes[TILE_ELEMENTS * 8];
} tile_buffer;

static inline tile tile_of(char *data, const loop *rows, const loop *columns, int operand) {
  return (tile){.data = data,
                .row_stride = rows->strides[operand],
                .column_stride = columns->strides[operand]};
}

static inline tile tile_from(tile whole, int64_t row, int64_t column) {
  whole.data += row * whole.row_stride + column * whole.column_stride;
  return whole;
}

/* Whether `operand` moves through memory more slowly along `columns` than along `rows`. */
static inline bool is_transposed(const loop *rows, const loop *columns, int operand) {
  int64_t down = llabs(rows->strides[operand]);
  return down != 0 && down < llabs(columns->strides[operand]);
}

/* Sets the steps of two loops so that they cut tiles of at most `elements`. These are as wide as
 * possible, or near square if `transposed`, so that each cache line is used in full. */
void choose_tile(loop *rows, loop *columns, int64_t elements, bool transposed);

/* Copy between a tile and a matrix of the compute type whose dense rows are `pitch` bytes apart.
 * The extents are not limited. */
void tile_load(const format *type, const tile *from, int64_t rows, int64_t columns, char *to,
               int64_t pitch);
void tile_store(const format *type, const tile *to, int64_t rows, int64_t columns, const char *from,
                int64_t pitch);

/* Whether an inner loop can use the tile where it is. */
static inline bool is_direct(const format *type, tile piece, int64_t rows, int64_t columns) {
  return !type->widen && (columns == 1 || piece.column_stride == type->size) &&
         (rows == 1 || piece.row_stride == columns * type->size);
}

/* The same for an operand's lines along one loop. */
static inline bool is_dense(const format *type, const loop *along, int operand) {
  return !type->widen && (along->extent == 1 || along->strides[operand] == type->size);
}

/* The tile as a dense array: itself, or a copy in `buffer`. */
static inline const char *tile_read(const format *type, tile from, int64_t rows, int64_t columns,
                                    char *buffer) {
  if (is_direct(type, from, rows, columns)) return from.data;
  tile_load(type, &from, rows, columns, buffer, columns * type->compute_size);
  return buffer;
}

/* Where to compute a tile's dense values. Pass the result to tile_write afterwards. */
static inline char *tile_target(const format *type, tile to, int64_t rows, int64_t columns,
                                char *buffer) {
  return is_direct(type, to, rows, columns) ? to.data : buffer;
}

static inline void tile_write(const format *type, tile to, int64_t rows, int64_t columns,
                              const char *values) {
  if (values != to.data) tile_store(type, &to, rows, columns, values, columns * type->compute_size);
}
