/* A chain of elementwise ops in one pass. chains.py defines PARAMETERS, which are its operands, and
 * BODY, which loads a run of each input, computes, and only then stores. So an output may be an
 * input. Between ops a value is the bits of its dtype, as if it had been through memory. */

/* Each Space has four of the operands that are in memory. */
#define RUN(bank) Run run##bank = find_run(spaces + bank, number)
#define SCALAR(type, name) ((VECTOR(type))((type)name##_offset))
#define WHERE(type, condition, a, b) select(b, a, CONVERT(type, -AS(char, condition)))

KERNEL chain(PARAMETERS, constant Space *spaces) {
  FOR_RUNS(number, spaces->runs) { BODY }
}
