/* scatter_add for more updates than one work-item may walk. It needs no atomics either, and its
 * result is the same every time.
 *
 * Each line of indices is listed as entries, and sorted by target, so that the updates of a target
 * form a segment, in their own order. The item at a segment's start adds them up. It takes a long
 * segment in large steps: level L holds the total of each aligned block of RADIX^L entries that
 * have one target, and the entries themselves are level 0.
 *
 * An entry has the target, or -1 for a bad index, and the update's number. */

typedef struct {
  Space lines;   /* of indices, in the third slot */
  Space columns; /* updates, sums, indices and the line's number, each without the axis */
  IndexedAxis axis;
  index_t count; /* of the updates in a column */
  index_t update_stride;
  index_t index_stride;
  index_t start; /* of the lists in `room`, in units of 32 bytes */
  index_t bank;  /* which of two lists holds the entries; the totals follow both */
  index_t block; /* entries that are sorted so far, or in each total to be made */
} SortedPlan;

INLINE global entry_t *find_entries(constant SortedPlan *plan, OPERAND(room), index_t bank,
                                    index_t line) {
  room_offset += 32 * (ulong)plan->start;
  return ELEMENTS(entry_t, room) + (bank * plan->lines.runs + line) * plan->count;
}

KERNEL list_entries(OPERAND(indices), OPERAND(room), OPERAND(fault), constant SortedPlan *plan) {
  FOR_RUNS(number, plan->lines.runs * plan->count) {
    index_t line = number / plan->count, i = number - line * plan->count;
    index_t at = find_run(&plan->lines, line).at.s2 + i * plan->index_stride;
    index_t target = position(&plan->axis, PASS(indices), at, PASS(fault));
    find_entries(plan, PASS(room), plan->bank, line)[i] = (entry_t)(target, i);
  }
}

/* A pass of a stable merge sort, into the other bank. An item makes STRETCH entries of the result,
 * or fewer while blocks are short. */
KERNEL merge_entries(OPERAND(room), constant SortedPlan *plan) {
  index_t stretch = SMALLER(plan->block, STRETCH / 2) * 2;
  index_t in_line = (plan->count + stretch - 1) / stretch;
  FOR_RUNS(number, plan->lines.runs * in_line) {
    index_t line = number / in_line, first = (number - line * in_line) * stretch;
    index_t done = first % (2 * plan->block), rest = plan->count - (first - done);
    index_t lefts = SMALLER(rest, plan->block), rights = SMALLER(rest - lefts, plan->block);
    global const entry_t *left = find_entries(plan, PASS(room), plan->bank, line) + first - done;
    Merge merge = start_merge(left, lefts, left + lefts, rights, done);
    global entry_t *merged = find_entries(plan, PASS(room), 1 - plan->bank, line);
    index_t last = SMALLER(first + stretch, plan->count);
    for (index_t place = first; place < last; place++) merged[place] = next_entry(&merge);
  }
}

/* The total of the block that starts at the entry `first`. The levels lie one after another. */
INLINE global value_v *find_total(constant SortedPlan *plan, OPERAND(room), index_t column,
                                  index_t first, index_t block) {
  index_t number = first / block;
  for (index_t lower = RADIX; lower < block; lower *= RADIX) number += plan->count / lower;
  ulong lists = 2 * (ulong)plan->lines.runs * plan->count * sizeof(entry_t);
  room_offset += 32 * (plan->start + (lists + 31) / 32);
  return ELEMENTS(value_v, room) + number * plan->columns.runs + column;
}

INLINE value_v read_block(constant SortedPlan *plan, OPERAND(updates), OPERAND(room), Run run,
                          index_t column, index_t first, index_t block) {
  if (block > 1) return *find_total(plan, PASS(room), column, first, block);
  run.at.s0 += find_entries(plan, PASS(room), plan->bank, run.at.s3)[first].y * plan->update_stride;
  return LOAD(updates, run, s0);
}

/* Makes a level from the one below. */
KERNEL total_blocks(OPERAND(updates), OPERAND(room), constant SortedPlan *plan) {
  FOR_RUNS(number, plan->count / plan->block * plan->columns.runs) {
    index_t column = number % plan->columns.runs, first = number / plan->columns.runs * plan->block;
    Run run = find_run(&plan->columns, column);
    global const entry_t *entries = find_entries(plan, PASS(room), plan->bank, run.at.s3);
    if (entries[first].x != entries[first + plan->block - 1].x) continue;
    index_t part = plan->block / RADIX;
    value_v sum = read_block(plan, PASS(updates), PASS(room), run, column, first, part);
    for (int i = 1; i < RADIX; i++) {
      sum += read_block(plan, PASS(updates), PASS(room), run, column, first + i * part, part);
    }
    *find_total(plan, PASS(room), column, first, plan->block) = sum;
  }
}

/* `sums` holds VALUEs. */
KERNEL add_segments(OPERAND(updates), OPERAND(sums), OPERAND(room), constant SortedPlan *plan) {
  FOR_RUNS(number, plan->count * plan->columns.runs) {
    index_t column = number % plan->columns.runs, next = number / plan->columns.runs;
    Run run = find_run(&plan->columns, column);
    global const entry_t *entries = find_entries(plan, PASS(room), plan->bank, run.at.s3);
    index_t target = entries[next].x;
    if (target < 0 || (next > 0 && entries[next - 1].x == target)) continue;
    run.at.s1 += target * plan->axis.stride;
    value_v sum = AS(VALUE, LOAD_BITS(BITS, sums, run, s1));
    while (next < plan->count && entries[next].x == target) {
      index_t block = 1;
      while (block <= (plan->count - next) / RADIX && (next & (block * RADIX - 1)) == 0 &&
             entries[next + block * RADIX - 1].x == target) {
        block *= RADIX;
      }
      sum += read_block(plan, PASS(updates), PASS(room), run, column, next, block);
      next += block;
    }
    STORE_BITS(BITS, sums, run, s1, AS(BITS, sum));
  }
}
