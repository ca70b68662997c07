#include "kernels/tile.h"

#define SQUARE_SIDE 32

/* The most columns in a piece of at most `elements`. */
static int64_t piece_width(int64_t rows, int64_t columns, int64_t elements, bool transposed) {
  if (transposed) elements /= min64(max64(rows, 1), SQUARE_SIDE);
  return max64(min64(columns, elements), 1);
}

void choose_tile(loop *rows, loop *columns, int64_t elements, bool transposed) {
  columns->step = piece_width(rows->extent, columns->extent, elements, transposed);
  rows->step = max64(min64(rows->extent, elements / columns->step), 1);
}

static tile dense_rows(const char *data, int64_t pitch, int size) {
  return (tile){.data = (char *)data, .row_stride = pitch, .column_stride = size};
}

/* Both tiles have dense rows. */
static void convert_rows(map_routine *routine, tile to, tile from, int64_t rows, int64_t columns) {
  if (to.row_stride == columns * to.column_stride &&
      from.row_stride == columns * from.column_stride) {
    columns *= rows;
    rows = 1;
  }
  for (int64_t row = 0; row < rows; row++) {
    convert(routine, to.data + row * to.row_stride, from.data + row * from.row_stride, columns);
  }
}

/* Conversions need dense rows, so stored elements that have none pass through a buffer. */
static void convert_strided(const format *type, tile stored, tile wide, int64_t rows,
                            int64_t columns, bool widening) {
  tile_buffer buffer;
  int wide_size = type->compute_size;
  bool transposed = llabs(stored.row_stride) < llabs(stored.column_stride);
  int64_t width = piece_width(rows, columns, TILE_ELEMENTS, transposed);
  int64_t height = TILE_ELEMENTS / width;
  for (int64_t row = 0; row < rows; row += height) {
    for (int64_t column = 0; column < columns; column += width) {
      int64_t m = min64(height, rows - row), n = min64(width, columns - column);
      tile piece = tile_from(stored, row, column);
      tile staged = dense_rows(buffer.bytes, n * type->size, type->size);
      if (widening && stored.row_stride == type->size && m >= SQUARE_SIDE / 4) {
        /* Wide elements are quicker to transpose. */
        convert_rows(type->widen, dense_rows(buffer.bytes, m * wide_size, wide_size),
                     dense_rows(piece.data, piece.column_stride, type->size), n, m);
        tile to = tile_from(wide, row, column);
        type->copy(&to, &(tile){buffer.bytes, wide_size, m * wide_size}, m, n, wide_size);
      } else if (widening) {
        type->copy(&staged, &piece, m, n, type->size);
        convert_rows(type->widen, tile_from(wide, row, column), staged, m, n);
      } else {
        convert_rows(type->narrow, staged, tile_from(wide, row, column), m, n);
        type->copy(&piece, &staged, m, n, type->size);
      }
    }
  }
}

void tile_load(const format *type, const tile *from, int64_t rows, int64_t columns, char *to,
               int64_t pitch) {
  tile wide = dense_rows(to, pitch, type->compute_size);
  if (!type->widen) {
    type->copy(&wide, from, rows, columns, type->size);
  } else if (from->column_stride == type->size) {
    convert_rows(type->widen, wide, *from, rows, columns);
  } else {
    convert_strided(type, *from, wide, rows, columns, true);
  }
}

void tile_store(const format *type, const tile *to, int64_t rows, int64_t columns, const char *from,
                int64_t pitch) {
  tile wide = dense_rows(from, pitch, type->compute_size);
  if (!type->narrow) {
    type->copy(to, &wide, rows, columns, type->size);
  } else if (to->column_stride == type->size) {
    convert_rows(type->narrow, *to, wide, rows, columns);
  } else {
    convert_strided(type, *to, wide, rows, columns, false);
  }
}
