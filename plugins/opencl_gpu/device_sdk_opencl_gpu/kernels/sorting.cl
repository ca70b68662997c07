/* sort, argsort and top_k, as one stable merge sort. Work-groups sort blocks of each line in local
 * memory. Each later launch merges those lists in pairs, and keeps no more of a list than the
 * result is long. The last launch writes the result. One program serves every dtype of a size. */

#define BLOCK (2 * GROUP > LEAST_BLOCK ? 2 * GROUP : LEAST_BLOCK)
#define SIGN ((STORED)1 << (8 * sizeof(STORED) - 1))

typedef struct {
  Space lines; /* x and out, without the axis */
  index_t length, wanted;
  index_t x_stride, out_stride;
  index_t is_signed;
  index_t fraction_bits; /* of a float, or 0 */
  index_t descending, gives_positions;
  index_t stretch; /* entries that one item merges */
  index_t pitch;   /* entries of a line in each of the two banks of `room` */
  index_t span;    /* elements that each list of this launch stands for */
  index_t bank;    /* that those lists go to */
} SortPlan;

/* Keys order as their elements do. Both zeros have one key, and so do all NaNs. */
INLINE ENTRY key_of(constant SortPlan *plan, STORED bits) {
  ENTRY key = JOIN(as_, MASK)((STORED)(plan->is_signed ? bits : bits ^ SIGN));
  if (plan->fraction_bits > 0) {
    ENTRY magnitude = bits & (SIGN - 1);
    ENTRY infinity = (SIGN - 1) >> plan->fraction_bits << plan->fraction_bits;
    key = magnitude > infinity ? infinity + 1 : (bits & SIGN) ? -magnitude : magnitude;
  }
  return plan->descending ? ~key : key;
}

INLINE index_t count_lists(constant SortPlan *plan) { return (plan->length - 1) / plan->span + 1; }

/* The entries of a list that stands for up to `span` elements from `first` on. */
INLINE index_t count_entries(constant SortPlan *plan, index_t first, index_t span) {
  return first < plan->length ? SMALLER(plan->length - first, SMALLER(span, plan->wanted)) : 0;
}

INLINE global entry_t *find_list(constant SortPlan *plan, OPERAND(room), index_t bank, index_t line,
                                 index_t list, index_t span) {
  index_t start = (bank * plan->lines.runs + line) * plan->pitch;
  return ELEMENTS(entry_t, room) + start + list * SMALLER(span, plan->wanted);
}

/* `at` has the line's start in x and out. */
INLINE void put_entry(OPERAND(x), OPERAND(out), OPERAND(room), constant SortPlan *plan,
                      index_t line, index4 at, index_t list, index_t place, entry_t entry) {
  if (plan->span < plan->length) {
    find_list(plan, PASS(room), plan->bank, line, list, plan->span)[place] = entry;
  } else if (plan->gives_positions) {
    ELEMENTS(long, out)[at.s1 + place * plan->out_stride] = entry.y;
  } else {
    STORED bits = ELEMENTS(STORED, x)[at.s0 + entry.y * plan->x_stride];
    ELEMENTS(STORED, out)[at.s1 + place * plan->out_stride] = bits;
  }
}

/* A bitonic network, which positions make stable. Short lines share a block. */
KERNEL sort_blocks(OPERAND(x), OPERAND(out), OPERAND(room), constant SortPlan *plan) {
  local entry_t entries[BLOCK];
  int span = plan->span;
  index_t lists = count_lists(plan), first_list = get_group_id(0) * (BLOCK / span);

  for (int i = get_local_id(0); i < BLOCK; i += GROUP) {
    index_t number = first_list + i / span, line = number / lists;
    index_t position = (number - line * lists) * span + i % span;
    ENTRY key = sizeof(ENTRY) == 8 ? LONG_MAX : INT_MAX;
    if (line < plan->lines.runs && position < plan->length) {
      index_t at = find_run(&plan->lines, line).at.s0 + position * plan->x_stride;
      key = key_of(plan, ELEMENTS(STORED, x)[at]);
    }
    entries[i] = (entry_t)(key, position);
  }

  /* The stages are one loop, since runtimes for CPUs are slow to compile nested barriers. */
  int size = 2, reach = 1;
  do {
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = get_local_id(0); i < BLOCK / 2; i += GROUP) {
      int low = 2 * i - (i & (reach - 1)), high = low ^ (2 * reach == size ? size - 1 : reach);
      entry_t a = entries[low], b = entries[high];
      bool swaps = (a.x > b.x) | ((a.x == b.x) & (a.y > b.y));
      entries[low] = swaps ? b : a;
      entries[high] = swaps ? a : b;
    }
    int next = reach > 1 ? reach / 2 : size;
    size *= reach > 1 ? 1 : 2;
    reach = next;
  } while (size <= span);
  barrier(CLK_LOCAL_MEM_FENCE);

  for (int i = get_local_id(0); i < BLOCK; i += GROUP) {
    index_t number = first_list + i / span, line = number / lists, list = number - line * lists;
    if (line < plan->lines.runs && i % span < count_entries(plan, list * span, span)) {
      index4 at = find_run(&plan->lines, line).at;
      put_entry(PASS(x), PASS(out), PASS(room), plan, line, at, list, i % span, entries[i]);
    }
  }
}

KERNEL merge_lists(OPERAND(x), OPERAND(out), OPERAND(room), constant SortPlan *plan) {
  index_t lists = count_lists(plan), part = plan->span / 2;
  index_t stretches = (SMALLER(plan->span, plan->wanted) - 1) / plan->stretch + 1;
  FOR_RUNS(number, plan->lines.runs * lists * stretches) {
    index_t line = number / stretches / lists, list = number / stretches - line * lists;
    index_t place = number % stretches * plan->stretch, first = list * plan->span;
    index_t last = SMALLER(place + plan->stretch, count_entries(plan, first, plan->span));
    if (place >= last) continue;
    global const entry_t *left = find_list(plan, PASS(room), 1 - plan->bank, line, 2 * list, part);
    index_t lefts = count_entries(plan, first, part);
    index_t rights = count_entries(plan, first + part, part);
    Merge merge = start_merge(left, lefts, left + lefts, rights, place);
    index4 at = find_run(&plan->lines, line).at;
    for (; place < last; place++) {
      put_entry(PASS(x), PASS(out), PASS(room), plan, line, at, list, place, next_entry(&merge));
    }
  }
}
