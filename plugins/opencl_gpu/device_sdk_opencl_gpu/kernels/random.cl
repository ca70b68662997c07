/* Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"). */

typedef struct {
  index_t length;
  index_t stride;
} RandomPlan;

INLINE uint2 words(ulong x) { return (uint2)((uint)x, (uint)(x >> 32)); }

KERNEL random_bits(OPERAND(out), OPERAND(key), OPERAND(counter), constant RandomPlan *plan) {
  uint2 first_key = words(load_ulong(PASS(key), 0, 0, 1).s0);
  FOR_RUNS(block, (plan->length + 3) / 4) {
    uint2 key = first_key;
    uint4 state = (uint4)(words(load_ulong(PASS(counter), 0, 0, 1).s0 + block), 0, 0);
    for (int round = 0; round < 10; round++) {
      uint2 first = words(state.s0 * 0xD2511F53ul), second = words(state.s2 * 0xCD9E8D57ul);
      state =
          (uint4)(second.hi ^ state.s1 ^ key.lo, second.lo, first.hi ^ state.s3 ^ key.hi, first.lo);
      key += (uint2)(0x9E3779B9u, 0xBB67AE85u);
    }
    index_t left = plan->length - 4 * block;
    global uint *to = ELEMENTS(uint, out) + 4 * block * plan->stride;
    to[0] = state.s0;
    if (left > 1) to[plan->stride] = state.s1;
    if (left > 2) to[2 * plan->stride] = state.s2;
    if (left > 3) to[3 * plan->stride] = state.s3;
  }
}
