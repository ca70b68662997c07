/* Defines TYPED(strip), the core of a matrix product, and TYPED(finish). It is given:
 *
 *   E, V                     an element of the sums, and a vector of those
 *   SPREAD(address)          that element of a, in every lane
 *   TYPED(multiply_add)      a step of the sum
 *   IS_TUNED                 0 for a type that is not worth the code of unrolled loops
 *
 * It undefines SPREAD and IS_TUNED. */

ALWAYS_INLINE V TYPED(rectified)(V x) {
  if (IS_TUNED && sizeof(E) == sizeof(float)) return (V)at_least((floats)x, splat(0));
  return (V)((mask)x & ~(mask)(x <= 0));
}

/* Writes `count` sums, with their addends, to c from [row, column] on. */
__attribute__((noinline)) static void TYPED(finish)(const product *p, int64_t row, int64_t column,
                                                    const E *sums, int64_t count) {
  E *c = (E *)(p->c + row * p->c_pitch) + column;
  const E *addend = p->addend ? (const E *)(p->addend + row * p->addend_pitch) + column : NULL;
  for (int64_t i = 0; i < count; i++) c[i] = addend ? sums[i] + addend[i] : sums[i];
  for (int64_t i = 0; p->row_bias && i < count; i++) c[i] += ((const E *)p->row_bias)[row];
  for (int64_t i = 0; p->residual && i < count; i++) {
    c[i] += ((const E *)(p->residual + row * p->residual_pitch))[column + i];
  }
  for (int64_t i = 0; p->rectifies && i < count; i++) c[i] = c[i] <= 0 ? 0 : c[i];
}

/* The sums, one row of b and one element of a fill the registers. */
ALWAYS_INLINE void TYPED(add_term)(const int rows, const int vectors, V sums[][BLOCK_VECTORS],
                                   const char *const a[], int64_t at, const char *b,
                                   int64_t panel_pitch) {
  V factors[BLOCK_VECTORS];
  UNROLLED for (int i = 0; i < vectors; i++) {
    factors[i] = ((const V *)(b + i / 2 * panel_pitch))[i % 2];
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    V x = SPREAD(a[row] + at);
    UNROLLED for (int i = 0; i < vectors; i++) {
      sums[row][i] = TYPED(multiply_add)(sums[row][i], x, factors[i]);
    }
  }
}

ALWAYS_INLINE void TYPED(add_matrix)(const int rows, const int vectors, V sums[][BLOCK_VECTORS],
                                     const E *first, int64_t pitch) {
  UNROLLED for (int row = 0; row < rows; row++) {
    const V *line = (const V *)((const char *)first + row * pitch);
    UNROLLED for (int i = 0; i < vectors; i++) sums[row][i] += line[i];
  }
}

ALWAYS_INLINE void TYPED(store_block)(const int rows, const int vectors, V sums[][BLOCK_VECTORS],
                                      const product *p, int64_t column) {
  if (p->columns - column < vectors * V_LANES) {
    V edge[STRIP_ROWS][BLOCK_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int i = 0; i < vectors; i++) edge[row][i] = sums[row][i];
    }
    for (int row = 0; row < rows; row++) {
      TYPED(finish)(p, row, column, (const E *)edge[row], p->columns - column);
    }
    return;
  }
  if (p->addend) {
    TYPED(add_matrix)(rows, vectors, sums, (const E *)p->addend + column, p->addend_pitch);
  }
  if (p->row_bias) {
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int i = 0; i < vectors; i++) sums[row][i] += ((const E *)p->row_bias)[row];
    }
  }
  if (p->residual) {
    TYPED(add_matrix)(rows, vectors, sums, (const E *)p->residual + column, p->residual_pitch);
  }
  if (p->rectifies) {
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int i = 0; i < vectors; i++) sums[row][i] = TYPED(rectified)(sums[row][i]);
    }
  }
  /* Last, because a load waits for an earlier store that is a whole number of pages away. */
  char *c = (char *)((E *)p->c + column);
  const int64_t pitch = p->c_pitch;
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int i = 0; i < vectors; i++)((V *)(c + row * pitch))[i] = sums[row][i];
  }
}

/* The sums of `vectors` vectors of columns. `b` is their first panel. */
ALWAYS_INLINE void TYPED(block)(const int rows, const int vectors, int64_t b_pitch,
                                const product *p, int64_t column, const char *b, uintptr_t *ahead) {
  V sums[STRIP_ROWS][BLOCK_VECTORS];
  const char *a[STRIP_ROWS];
  UNROLLED for (int row = 0; row < rows; row++) {
    a[row] = p->a_rows ? p->a_rows[row] : p->a + row * p->a_pitch;
    UNROLLED for (int i = 0; i < vectors; i++) sums[row][i] = (V){0};
  }
  const int64_t size = sizeof(E), end = p->depth * size, panel_pitch = p->panel_pitch;
  int64_t at = 0;
  const int64_t stride = p->ahead.stride;
  for (int chunk = 0; IS_TUNED && at + CHUNK_TERMS * size <= end; chunk++) {
    if (chunk < rows) { /* the first chunks fetch what the end of the block will touch */
      prefetch_row(p->c, chunk * p->c_pitch + column * size, vectors);
      if (p->residual)
        prefetch_row(p->residual, chunk * p->residual_pitch + column * size, vectors);
    }
    if (rows == STRIP_ROWS && column == 0 && at % LINE_BYTES == 0) {
      uintptr_t next = (uintptr_t)(at + p->next_a);
      UNROLLED for (int row = 0; row < rows; row++) prefetch_far((uintptr_t)a[row] + next);
    }
#pragma GCC unroll 1
    for (int quad = 0; quad < CHUNK_TERMS / 4; quad++) {
      UNROLLED for (int i = 0; i < 4; i++, at += size, b += b_pitch) {
        TYPED(add_term)(rows, vectors, sums, a, at, b, panel_pitch);
        if (rows == 1 || (i + 1) * vectors * VECTOR_BYTES % STRIP_BYTES != 0) continue;
        prefetch_far(*ahead);
        *ahead += (uintptr_t)stride;
      }
    }
  }
  for (; at < end; at += size, b += b_pitch) {
    TYPED(add_term)(rows, vectors, sums, a, at, b, panel_pitch);
  }
  TYPED(store_block)(rows, vectors, sums, p, column);
}

/* Most of the work is in full strips, so only those have a block for every width. */
ALWAYS_INLINE void TYPED(strip_of)(const int rows, int64_t b_pitch, const bool is_usual,
                                   const product *p) {
  const int widest = IS_TUNED ? BLOCK_VECTORS : 2;
  const char *b = p->b;
  uintptr_t ahead = p->ahead.address;
  for (int64_t column = 0; column < p->columns;) {
    int64_t left = p->columns - column;
    if (widest == 4 && left > (is_usual ? 3 : 2) * V_LANES) {
      TYPED(block)(rows, widest, b_pitch, p, column, b, &ahead);
    } else if (widest == 4 && is_usual && left > 2 * V_LANES) {
      TYPED(block)(rows, widest - 1, b_pitch, p, column, b, &ahead);
    } else if (!is_usual || left > V_LANES) {
      TYPED(block)(rows, 2, b_pitch, p, column, b, &ahead);
    } else {
      TYPED(block)(rows, 1, b_pitch, p, column, b, &ahead);
    }
    column += widest * V_LANES;
    b += widest / 2 * p->panel_pitch;
  }
}

static void TYPED(strip)(const product *p) {
  if (IS_TUNED && p->rows == STRIP_ROWS && p->b_pitch == PANEL_BYTES) {
    TYPED(strip_of)(STRIP_ROWS, PANEL_BYTES, true, p);
    return;
  }
  switch (p->rows) {
    case 1: TYPED(strip_of)(1, p->b_pitch, false, p); break;
    case 2: TYPED(strip_of)(2, p->b_pitch, false, p); break;
    case 3: TYPED(strip_of)(3, p->b_pitch, false, p); break;
    case 4: TYPED(strip_of)(4, p->b_pitch, false, p); break;
    case 5: TYPED(strip_of)(5, p->b_pitch, false, p); break;
    default: TYPED(strip_of)(STRIP_ROWS, p->b_pitch, false, p); break;
  }
}

#undef SPREAD
#undef IS_TUNED
