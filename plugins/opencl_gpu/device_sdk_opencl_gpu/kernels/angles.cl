/* The inverse trigonometric functions, for map.cl. Few models need them, so they have a program of
 * their own. */

INLINE value_v apply(int op, value_v a, value_v b, value_v c) {
  switch (ONLY_OP < 0 ? op : ONLY_OP) {
    case OP_ASIN: return asin(a);
    case OP_ACOS: return acos(a);
    case OP_ATAN: return atan(a);
    case OP_ATAN2: return atan2(a, b);
  }
  return SPLAT(0);
}
