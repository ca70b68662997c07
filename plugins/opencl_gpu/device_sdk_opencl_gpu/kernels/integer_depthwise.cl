/* An 8-bit convolution with few filters for each channel, which would fill a sliver of a tile. */

typedef struct {
  Layer layer;
  Space results; /* out, the residual, the channel's number */
  Space windows; /* the same axes, in the slots of layer.terms */
} DepthwisePlan;

KERNEL integer_depthwise(PRODUCT_OPERANDS, constant DepthwisePlan *plan) {
  constant Layer *layer = &plan->layer;
  short_v zero = load_flipped(PASS(image_zero), 0, layer->image_flip);
  constant Space *terms = &layer->terms;
  FOR_RUNS(number, plan->results.runs) {
    Run result = find_run(&plan->results, number), run = find_run(&plan->windows, number);
    run.at += (index4)(0, layer->origin, layer->top, layer->left);
    index_v lanes = CONVERT(INDEX, POSITIONS), present = lanes < run.count;
    lanes &= present;
    index_v offsets = run.at.s1 + lanes * run.step.s1;
    index_v y = run.at.s2 + lanes * run.step.s2, x = run.at.s3 + lanes * run.step.s3;
    index_t stride = layer->factor_zero_stride;
    bytes_v bytes =
        load_uchar(PASS(factor_zero), result.at.s2 * stride, result.step.s2 * stride, run.count);
    short_v factor_zeros = flipped(bytes, layer->factor_flip);

    sums_v sums = 0;
    for (index_t term = 0; term < terms->runs; term += terms->row_length) {
      index4 tap = find_run(terms, term).at;
      for (index_t i = 0; i < terms->row_length; i++, tap += EACH(terms->strides[0])) {
        index_v inside = present & IS_PIXEL(layer, y + tap.s2, x + tap.s3);
        short_v pixels =
            load_pixels(layer, PASS(images), zero, offsets + tap.s1, inside, run.step.s1 == 1);
        bytes = load_uchar(PASS(factor), run.at.s0 + tap.s0, run.step.s0, run.count);
        short_v weights = flipped(bytes, layer->factor_flip) - factor_zeros;
        sums += AS(uint, CONVERT(int, pixels) * CONVERT(int, weights));
      }
    }
    store_result(layer, PASS_RESULT, result, sums);
  }
}
