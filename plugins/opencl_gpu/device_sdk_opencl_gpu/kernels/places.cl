/* For the implicit products on CPUs; see convolution.cl. */

/* The places of up to WIDTH terms or columns, slot by slot. The last one fills the rest. */
typedef struct {
  Indices own, image, y, x;
  bool own_is_dense, image_is_dense;
} Places;

INLINE void find_places(Places *places, constant Space *space, index_t first, int count,
                        index4 origin) {
  places->own_is_dense = places->image_is_dense = count >= WIDTH;
  if (space->rank == 1) {
    index_v lanes = CONVERT(INDEX, POSITIONS);
    index_v numbers = first + (lanes < count ? lanes : (index_v)(count - 1));
    index4 step = EACH(space->strides[0]);
    places->own.whole = origin.s0 + numbers * step.s0;
    places->image.whole = origin.s1 + numbers * step.s1;
    places->y.whole = origin.s2 + numbers * step.s2;
    places->x.whole = origin.s3 + numbers * step.s3;
    places->own_is_dense &= step.s0 == 1;
    places->image_is_dense &= step.s1 == 1;
    return;
  }
  for (int i = 0; i < WIDTH; i++) {
    index4 at = origin + find_run(space, first + SMALLER(i, count - 1)).at;
    places->own.parts[i] = at.s0;
    places->image.parts[i] = at.s1;
    places->y.parts[i] = at.s2;
    places->x.parts[i] = at.s3;
    places->own_is_dense &= at.s0 == places->own.parts[0] + i;
    places->image_is_dense &= at.s1 == places->image.parts[0] + i;
  }
}
