/* Reading an index, and reporting one that is out of range. */

/* Each stream has one; see streams.py. The first work-item to claim it fills it in. */
typedef struct {
  uint claimed;
  uint unused;
  ulong correlation_id;
  long index;
  long extent;
} Fault;

typedef struct {
  index_t extent;
  index_t stride; /* of the operand that is indexed */
  index_t indices_are_long;
} IndexedAxis;

/* The position that an index names, or -1 once it is reported. The offset of `fault` carries the
 * launch's correlation id. */
INLINE index_t position(constant IndexedAxis *axis, OPERAND(indices), index_t at, OPERAND(fault)) {
  long index = axis->indices_are_long ? ELEMENTS(long, indices)[at] : ELEMENTS(int, indices)[at];
  long extent = axis->extent;
  if (index >= -extent && index < extent) return index < 0 ? index + extent : index;
  global Fault *fault = (global Fault *)fault_buffer;
  if (atomic_cmpxchg(&fault->claimed, 0, 1) == 0) {
    fault->correlation_id = fault_offset;
    fault->index = index;
    fault->extent = extent;
  }
  return -1;
}
