/* How kernels find and move elements. Shapes and strides arrive as data, in each kernel's `plan`,
 * so that a new shape needs no new program. */

/* An operand is a buffer and a byte offset. For a host scalar the buffer is null, and the offset
 * holds the value's bits. An absent operand therefore reads as zero. */
#define OPERAND(name) global uchar *name##_buffer, ulong name##_offset
#define PASS(name) name##_buffer, name##_offset
#define ELEMENTS(type, name) ((global type *)(name##_buffer + name##_offset))

/* An axis's stride in each of up to four operands. A plan holds only index_t, without padding. */
typedef struct {
  index_t s0, s1, s2, s3;
} Strides;

#define EACH(strides) ((index4)((strides).s0, (strides).s1, (strides).s2, (strides).s3))
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))

/* A VALUE in a plan: two words of its bits, the low one first. See `sources.words`. */
#define PLANNED(words) JOIN(as_, VALUE)((BITS)upsample((uint)(words)[1], (uint)(words)[0]))

/* Operands that are walked together, innermost axis first. Each row is cut into runs
 * of `width` elements, which is WIDTH or 1; its last run may be shorter. See space.py. */
typedef struct {
  index_t runs;
  index_t width;
  index_t row_length;
  index_t rank;
  index_t extents[MAX_AXES]; /* the first counts runs */
  Strides strides[MAX_AXES];
} Space;

/* `count` elements of each operand: the first at `at`, the others `step` apart. */
typedef struct {
  index4 at;
  index4 step;
  int count;
} Run;

INLINE Run find_run(constant Space *space, index_t number) {
  Run run;
  run.at = 0;
  index_t column = number;
  if (space->rank > 1) {
    index_t rest = number / space->extents[0];
    column -= rest * space->extents[0];
    int axis = 1;
    for (; axis < space->rank - 1; axis++) {
      index_t outer = rest / space->extents[axis];
      run.at += (rest - outer * space->extents[axis]) * EACH(space->strides[axis]);
      rest = outer;
    }
    run.at += rest * EACH(space->strides[axis]);
  }
  column *= space->width;
  run.step = EACH(space->strides[0]);
  run.at += column * run.step;
  run.count = SMALLER(space->row_length - column, space->width);
  return run;
}

/* The work-item's own runs, of `count` in all. */
#define FOR_RUNS(number, count)                                                         \
  for (index_t number = get_global_id(0) * STINT, end = SMALLER(number + STINT, count); \
       number < end; number++)

/* A GPU keeps a private array in registers only if every index into it is a constant. */
#if WIDTH == 4
#define FOR_EACH(i, count) _Pragma("unroll") for (int i = 0; i < WIDTH; i++) if (i < count)
#else
#define FOR_EACH(i, count) _Pragma("unroll 1") for (int i = 0; i < count; i++)
#endif

/* A load gives unspecified values past `count`. Neither function touches memory there. A packed
 * struct does the work of vloadn and vstoren, which some runtimes do not inline. */
#define DEFINE_ACCESS(type)                                                                       \
  typedef struct __attribute__((packed, aligned(sizeof(type)))) {                                 \
    VECTOR(type) whole;                                                                           \
  } unaligned_##type;                                                                             \
  typedef union {                                                                                 \
    VECTOR(type) whole;                                                                           \
    type parts[WIDTH];                                                                            \
  } divisible_##type;                                                                             \
                                                                                                  \
  INLINE VECTOR(type) load_##type(OPERAND(x), index_t at, index_t step, int count) {              \
    if (!x_buffer) return (VECTOR(type))((type)x_offset);                                         \
    global const type *first = ELEMENTS(type, x) + at;                                            \
    if (step == 1 && count == WIDTH) return ((global const unaligned_##type *)first)->whole;      \
    if (step == 0 || count == 1) return (VECTOR(type))(*first);                                   \
    divisible_##type vector = {(VECTOR(type))((type)0)};                                          \
    FOR_EACH(i, count) vector.parts[i] = first[i * step];                                         \
    return vector.whole;                                                                          \
  }                                                                                               \
                                                                                                  \
  INLINE void store_##type(OPERAND(x), index_t at, index_t step, int count, VECTOR(type) whole) { \
    global type *first = ELEMENTS(type, x) + at;                                                  \
    if (step == 1 && count == WIDTH) {                                                            \
      ((global unaligned_##type *)first)->whole = whole;                                          \
    } else {                                                                                      \
      divisible_##type vector = {whole};                                                          \
      FOR_EACH(i, count) first[i * step] = vector.parts[i];                                       \
    }                                                                                             \
  }

DEFINE_ACCESS(uchar)
DEFINE_ACCESS(ushort)
DEFINE_ACCESS(uint)
DEFINE_ACCESS(ulong)

/* `slot` is the operand's place in the run: s0, s1, s2 or s3. */
#define LOAD_BITS(type, name, run, slot) \
  JOIN(load_, type)(PASS(name), run.at.slot, run.step.slot, run.count)
#define STORE_BITS(type, name, run, slot, vector) \
  JOIN(store_, type)(PASS(name), run.at.slot, run.step.slot, run.count, vector)
#define LOAD(name, run, slot) widen(LOAD_BITS(STORED, name, run, slot))
#define STORE(name, run, slot, vector) STORE_BITS(STORED, name, run, slot, narrow(vector))

/* For operands that cannot be host scalars. */
#define LOAD_ONE(name, at) load_one(ELEMENTS(STORED, name) + (at))

/* The first `count` elements of `x`, and then `padding`. Unsigned, for the fault that
 * conversions.cl describes. */
INLINE value_v padded(value_v x, int count, value_v padding) {
  return count == WIDTH ? x : (AS(BITS, POSITIONS) < (bits_v)((BITS)count) ? x : padding);
}
