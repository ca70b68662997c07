/* The 8-bit product for CPUs, tiled as in convolution_cpu.cl. The operands are staged as shorts,
 * with two neighbouring terms in each int, and DEPTH counts such pairs. */

#define TERM_VECTORS (2 * DEPTH / WIDTH)

/* For each pair, the sum of its two products. That is one instruction on x86, which not every LLVM
 * finds by itself. */
INLINE uint8 multiply_pairs(int8 a, int8 b) {
#if defined(__clang__) && defined(__AVX2__)
  return as_uint8(__builtin_ia32_pmaddwd256(as_short16(a), as_short16(b)));
#else
  int16 products = convert_int16(as_short16(a)) * convert_int16(as_short16(b));
  return as_uint8(products.even + products.odd);
#endif
}

INLINE int8 paired(short8 first, short8 second) {
  short16 pairs = 0;
  pairs.even = first;
  pairs.odd = second;
  return as_int8(pairs);
}

INLINE short_v load_term(constant Layer *layer, OPERAND(images), short_v zero,
                         const Places *columns, const Places *terms, int k, bool is_plain) {
  const Places *term = terms + (uint)k / WIDTH;
  int lane = (uint)k % WIDTH;
  index_v offsets = columns->image.whole + term->image.parts[lane];
  if (is_plain) return flipped(load_bytes(PASS(images), offsets, true), layer->image_flip) - zero;
  index_v y = columns->y.whole + term->y.parts[lane], x = columns->x.whole + term->x.parts[lane];
  return load_pixels(layer, PASS(images), zero, offsets, IS_PIXEL(layer, y, x),
                     columns->image_is_dense);
}

/* `is_plain` promises dense columns and no padding. An odd last term is paired with 0. */
INLINE void pack(constant Layer *layer, OPERAND(images), short_v zero, const Places *columns,
                 const Places *terms, int depth, bool is_plain, local int_v *panel) {
  for (int k = 0; k < depth; k += 2) {
    short_v first = load_term(layer, PASS(images), zero, columns, terms, k, is_plain), second = 0;
    if (k + 1 < depth)
      second = load_term(layer, PASS(images), zero, columns, terms, k + 1, is_plain);
    *panel++ = (int16)(paired(first.lo, second.lo), paired(first.hi, second.hi));
  }
}

/* `count` is a constant, so that the sums stay in registers. */
INLINE void multiply_block(local sums_v *block, local const int *rows, int count,
                           local const int_v *panel, int pairs) {
  sums_v sums[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; i++) sums[i] = 0;
#pragma unroll 1
  for (local const int *end = rows + pairs; rows < end; rows++) {
    int_v b = *panel++;
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      if (i >= count) continue;
      int8 a = rows[i * DEPTH];
      sums[i] += (sums_v)(multiply_pairs(a, b.lo), multiply_pairs(a, b.hi));
    }
  }
#pragma unroll
  for (int i = 0; i < ROWS; i++) block[i] += sums[i];
}

KERNEL integer_product(PRODUCT_OPERANDS, OPERAND(partials), constant ProductPlan *plan) {
  local int_v panels[VECTORS][DEPTH];
  local int8 rows[ROWS][TERM_VECTORS];
  local sums_v sums[VECTORS][SPAN * ROWS];
  Places columns[VECTORS], terms[TERM_VECTORS];
  short_v zeros[VECTORS];
  constant Layer *layer = &plan->layer;
  Tile tile = find_tile(plan);
  int vectors = (tile.columns + WIDTH - 1) / WIDTH;
  for (int v = 0; v < vectors; v++) {
    index_t first = tile.first_column + v * WIDTH, stride = layer->image_zero_stride;
    int count = SMALLER(tile.columns - v * WIDTH, WIDTH);
    find_places(&columns[v], &plan->columns, first, count,
                (index4)(0, tile.at.s3, layer->top, layer->left));
    zeros[v] =
        flipped(load_uchar(PASS(image_zero), first * stride, stride, count), layer->image_flip);
    for (int row = 0; row < plan->tile_rows; row++) sums[v][row] = 0;
  }

  for (index_t start = tile.begin; start < tile.end; start += 2 * DEPTH) {
    int depth = SMALLER(tile.end - start, 2 * DEPTH), pairs = (depth + 1) / 2;
    for (int k = 0; k < depth; k += WIDTH) {
      find_places(&terms[k / WIDTH], &layer->terms, start + k, depth - k, (index4)0);
    }
    for (int v = 0; v < vectors; v++) {
      if (!plan->is_convolution && columns[v].image_is_dense) {
        pack(layer, PASS(images), zeros[v], &columns[v], terms, depth, true, panels[v]);
      } else {
        pack(layer, PASS(images), zeros[v], &columns[v], terms, depth, false, panels[v]);
      }
    }
    for (int top = 0; top < tile.rows; top += ROWS) {
      int count = tile.rows - top == 1 ? 1 : ROWS;
      for (int i = 0; i < count; i++) {
        int row = SMALLER(top + i, tile.rows - 1); /* rows past the last repeat it */
        index_t at = tile.at.s2 + row * plan->row_strides.s2;
        short zero = find_factor_zero(layer, PASS(factor_zero), tile, row);
        int flip = layer->factor_flip;
        for (int j = 0; j * WIDTH < depth; j++) {
          bytes_v bytes = load_bytes(PASS(factor), at + terms[j].own.whole, terms[j].own_is_dense);
          rows[i][j] = as_int8(flipped(bytes, flip) - zero);
        }
      }
      for (int v = 0; v < vectors; v++) {
        if (count == 1) {
          multiply_block(&sums[v][top], (local const int *)rows, 1, panels[v], pairs);
        } else {
          multiply_block(&sums[v][top], (local const int *)rows, ROWS, panels[v], pairs);
        }
      }
    }
  }

  for (int column = 0; column < tile.columns;) {
    Run run = find_results(plan, tile, column);
    for (int row = 0; row < tile.rows; row++) {
      store_sums(plan, tile, run, row, column, sums[column / WIDTH][row], PASS_RESULT,
                 PASS(partials));
    }
    column += run.count;
  }
}
