/* Strided copies. */
#include <string.h>

#include "kernels/simd/internal.h"

#define SHORT_ROW 256 /* bytes; a call of memcpy pays only for longer rows */
#define PIECE 16      /* bytes; the shortest vector */
#define BYTE_BLOCK 8

/* `size` is a constant wherever these are inlined, so each memcpy is one move. */
ALWAYS_INLINE void copy_elements(tile dst, tile src, int64_t rows, int64_t columns, int size) {
  for (int64_t row = 0; row < rows; row++) {
    char *to = dst.data + row * dst.row_stride;
    const char *from = src.data + row * src.row_stride;
    for (int64_t i = 0; i < columns; i++) {
      memcpy(to + i * dst.column_stride, from + i * src.column_stride, size);
    }
  }
}

/* Rows are dense, and at least one vector long. The last vector overlaps its neighbour. */
ALWAYS_INLINE void fill_rows(tile dst, tile src, int64_t rows, int64_t bytes, int size) {
  for (int64_t row = 0; row < rows; row++) {
    char *to = dst.data + row * dst.row_stride;
    char repeated[VECTOR_BYTES];
    for (int i = 0; i < VECTOR_BYTES; i += size) {
      memcpy(repeated + i, src.data + row * src.row_stride, size);
    }
    floats pattern = load(repeated);
#pragma GCC unroll 4
    for (int64_t i = 0; i < bytes - VECTOR_BYTES; i += VECTOR_BYTES) store(to + i, pattern);
    store(to + bytes - VECTOR_BYTES, pattern);
  }
}

static void copy_rows(tile dst, tile src, int64_t rows, int64_t bytes) {
  for (int64_t row = 0; row < rows; row++) {
    char *to = dst.data + row * dst.row_stride;
    const char *from = src.data + row * src.row_stride;
    if (bytes > SHORT_ROW) {
      memcpy(to, from, (size_t)bytes);
      continue;
    }
    for (int64_t i = 0; i < bytes - VECTOR_BYTES; i += VECTOR_BYTES) store(to + i, load(from + i));
    store(to + bytes - VECTOR_BYTES, load(from + bytes - VECTOR_BYTES));
  }
}

/* For dense rows that are shorter than a vector. */
static void copy_short_rows(tile dst, tile src, int64_t rows, int64_t bytes) {
  for (int64_t row = 0; row < rows; row++) {
    char *to = dst.data + row * dst.row_stride;
    const char *from = src.data + row * src.row_stride;
    for (int64_t i = 0; i < bytes - PIECE; i += PIECE) memcpy(to + i, from + i, PIECE);
    memcpy(to + bytes - PIECE, from + bytes - PIECE, PIECE);
  }
}

/* Four rows by LANES columns of 4-byte elements. */
ALWAYS_INLINE void transpose_block(char *to, int64_t to_pitch, const char *from, int64_t pitch) {
  floats rows[4];
  load_transposed(rows, from, pitch);
  UNROLLED for (int i = 0; i < 4; i++) store(to + i * to_pitch, rows[i]);
}

typedef uint8_t bytes16 __attribute__((vector_size(16)));
typedef uint64_t halves __attribute__((vector_size(16)));

ALWAYS_INLINE bytes16 zip_low_bytes(bytes16 a, bytes16 b) {
  return (bytes16){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3],
                   a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
}
ALWAYS_INLINE bytes16 zip_high_bytes(bytes16 a, bytes16 b) {
  return (bytes16){a[8],  b[8],  a[9],  b[9],  a[10], b[10], a[11], b[11],
                   a[12], b[12], a[13], b[13], a[14], b[14], a[15], b[15]};
}

ALWAYS_INLINE bytes16 load_half(const char *from) {
  uint64_t half;
  memcpy(&half, from, sizeof half);
  return (bytes16)(halves){half, 0};
}

/* BYTE_BLOCK rows by BYTE_BLOCK columns of bytes. */
ALWAYS_INLINE void transpose_bytes(char *to, int64_t to_pitch, const char *from, int64_t pitch) {
  bytes16 x[4];
  for (int i = 0; i < 4; i++) {
    x[i] = zip_low_bytes(load_half(from + i * pitch), load_half(from + (i + 4) * pitch));
  }
  bytes16 y[] = {zip_low_bytes(x[0], x[2]), zip_high_bytes(x[0], x[2]), zip_low_bytes(x[1], x[3]),
                 zip_high_bytes(x[1], x[3])};
  bytes16 z[] = {zip_low_bytes(y[0], y[2]), zip_high_bytes(y[0], y[2]), zip_low_bytes(y[1], y[3]),
                 zip_high_bytes(y[1], y[3])};
  for (int i = 0; i < BYTE_BLOCK; i++) {
    uint64_t row = ((halves)z[i / 2])[i % 2];
    memcpy(to + i * to_pitch, &row, sizeof row);
  }
}

/* From dense columns to dense rows, at least one block of them. Blocks overlap at the edges. */
ALWAYS_INLINE void transpose(tile dst, tile src, int64_t rows, int64_t columns, int size) {
  const int height = size == 1 ? BYTE_BLOCK : 4, width = size == 1 ? BYTE_BLOCK : LANES;
  for (int64_t j = 0; j < columns; j += width) {
    int64_t column = j < columns - width ? j : columns - width;
    char *to = dst.data + column * size;
    const char *from = src.data + column * src.column_stride;
    for (int64_t i = 0; i < rows; i += height) {
      int64_t row = i < rows - height ? i : rows - height;
      if (size == 1) {
        transpose_bytes(to + row * dst.row_stride, dst.row_stride, from + row, src.column_stride);
      } else {
        transpose_block(to + row * dst.row_stride, dst.row_stride, from + row * 4,
                        src.column_stride);
      }
    }
  }
}

ALWAYS_INLINE void copy_sized(tile dst, tile src, int64_t rows, int64_t columns, int size) {
  int64_t bytes = columns * size;
  bool whole_vectors = dst.column_stride == size && bytes >= VECTOR_BYTES;
  if (whole_vectors && src.column_stride == size) {
    copy_rows(dst, src, rows, bytes);
  } else if (dst.column_stride == size && src.column_stride == size && bytes >= PIECE) {
    copy_short_rows(dst, src, rows, bytes);
  } else if (whole_vectors && src.column_stride == 0) {
    fill_rows(dst, src, rows, bytes, size);
  } else if (whole_vectors && size == 4 && src.row_stride == 4 && rows >= 4) {
    transpose(dst, src, rows, columns, 4);
  } else if (size == 1 && dst.column_stride == 1 && src.row_stride == 1 && rows >= BYTE_BLOCK &&
             columns >= BYTE_BLOCK) {
    transpose(dst, src, rows, columns, 1);
  } else {
    copy_elements(dst, src, rows, columns, size);
  }
}

void SIMD(copy)(const tile *dst, const tile *src, int64_t rows, int64_t columns, int size) {
  tile to = *dst, from = *src;
  if (rows > 1 && (columns == 1 || (to.row_stride == size && to.column_stride != size))) {
    to = (tile){to.data, .row_stride = to.column_stride, .column_stride = to.row_stride};
    from = (tile){from.data, .row_stride = from.column_stride, .column_stride = from.row_stride};
    int64_t former_rows = rows;
    rows = columns;
    columns = former_rows;
  }
  switch (size) {
    case 1: copy_sized(to, from, rows, columns, 1); break;
    case 2: copy_sized(to, from, rows, columns, 2); break;
    case 4: copy_sized(to, from, rows, columns, 4); break;
    case 8: copy_sized(to, from, rows, columns, 8); break;
    default: copy_sized(to, from, rows, columns, 16); break;
  }
}

void SIMD(pack)(char *packed, int64_t panel_pitch, const char *b, int64_t pitch, int64_t depth,
                int64_t panels) {
  /* Several rows at once keep several streams of loads in flight. */
  const int64_t group = 8;
  for (int64_t first = 0; first < depth; first += group) {
    int64_t rows = depth - first < group ? depth - first : group;
    for (int64_t panel = 0; panel < panels; panel++) {
      char *to = packed + panel * panel_pitch + first * PANEL_BYTES;
      const char *from = b + first * pitch + panel * PANEL_BYTES;
      for (int64_t row = 0; row < rows; row++) {
        store(to + row * PANEL_BYTES, load(from + row * pitch));
        store(to + row * PANEL_BYTES + VECTOR_BYTES, load(from + row * pitch + VECTOR_BYTES));
      }
    }
  }
}
