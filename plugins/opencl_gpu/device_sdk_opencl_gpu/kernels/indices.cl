/* Reading an index, and reporting one that is out of range. */

/* Each launch has one; see reports.py. The first work-item to claim it fills it in. */
typedef struct {
  uint claimed;
  uint unused;
  long index;
  long extent;
} Fault;

typedef struct {
  index_t extent;
  index_t stride; /* of the operand that is indexed */
  index_t indices_are_long;
} IndexedAxis;

/* The position that an index names, or -1 once it is reported. */
INLINE index_t position(constant IndexedAxis *axis, OPERAND(indices), index_t at, OPERAND(fault)) {
  long index = axis->indices_are_long ? ELEMENTS(long, indices)[at] : ELEMENTS(int, indices)[at];
  long extent = axis->extent;
  if (index >= -extent && index < extent) return index < 0 ? index + extent : index;
  global Fault *fault = ELEMENTS(Fault, fault);
  if (atomic_cmpxchg(&fault->claimed, 0, 1) == 0) {
    fault->index = index;
    fault->extent = extent;
  }
  return -1;
}
