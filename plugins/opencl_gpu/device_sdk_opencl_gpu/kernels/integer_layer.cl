/* What the kernels of the 8-bit products share: reading pixels, and turning sums into results.
 * Sums are unsigned, so that they wrap. See integer_products.py. */

typedef VECTOR(uint) sums_v;

#define RESULT_OPERANDS                                                                          \
  OPERAND(x_scale), OPERAND(weight_scale), OPERAND(bias), OPERAND(residual), OPERAND(out_scale), \
      OPERAND(out_zero), OPERAND(out)
#define PASS_RESULT                                                                               \
  PASS(x_scale), PASS(weight_scale), PASS(bias), PASS(residual), PASS(out_scale), PASS(out_zero), \
      PASS(out)

/* The weights are one of the two operands. In a convolution, they are the factor. */
#define PRODUCT_OPERANDS \
  OPERAND(factor), OPERAND(images), OPERAND(factor_zero), OPERAND(image_zero), RESULT_OPERANDS

typedef struct {
  Space terms;                                               /* with the slots of convolution.cl */
  index_t origin, top, left, height, width, lowest, highest; /* of the images, as there */
  index_t factor_flip, image_flip, out_flip;
  index_t factor_zero_stride, image_zero_stride, scale_stride, bias_stride; /* for each channel */
  index_t activation;
} Layer;

/* `is_dense` promises that the offsets are consecutive. */
INLINE bytes_v load_bytes(OPERAND(x), index_v offsets, bool is_dense) {
  global const uchar *first = ELEMENTS(uchar, x);
  if (is_dense) return ((global const unaligned_uchar *)(first + offsets.s0))->whole;
  Indices at = {offsets};
  divisible_uchar bytes;
#pragma unroll
  for (int i = 0; i < WIDTH; i++) bytes.parts[i] = first[at.parts[i]];
  return bytes.whole;
}

/* Pixels less their zero point, and 0 where a lane is not inside. */
INLINE short_v load_pixels(constant Layer *layer, OPERAND(images), short_v zero, index_v offsets,
                           index_v inside, bool is_dense) {
  is_dense = is_dense && offsets.s0 >= layer->lowest && offsets.s0 + WIDTH - 1 <= layer->highest;
  bytes_v bytes = load_bytes(PASS(images), is_dense ? offsets : offsets & inside, is_dense);
  return (flipped(bytes, layer->image_flip) - zero) & CONVERT(short, inside);
}

/* The run's slots are out, the residual and the channel's number. */
INLINE void store_result(constant Layer *layer, RESULT_OPERANDS, Run run, sums_v sums) {
  if (x_scale_buffer) {
    Run channels = run;
    index4 strides = (index4)(layer->scale_stride, layer->bias_stride, 0, 0);
    channels.at = run.at.s2 * strides;
    channels.step = run.step.s2 * strides;
    value_v y = CONVERT(float, AS(int, sums)) * LOAD_ONE(x_scale, 0);
    y = y * LOAD(weight_scale, channels, s0) + LOAD(bias, channels, s1);
    y = activate(layer->activation, y) + LOAD(residual, run, s1);
    if (out_scale_buffer) {
      short_v zero = load_flipped(PASS(out_zero), 0, layer->out_flip);
      bytes_v bytes = quantized(y, SPLAT(LOAD_ONE(out_scale, 0)), zero, layer->out_flip);
      STORE_BITS(uchar, out, run, s0, bytes);
      return;
    }
    sums = narrow(y);
  }
  STORE_BITS(uint, out, run, s0, sums);
}
