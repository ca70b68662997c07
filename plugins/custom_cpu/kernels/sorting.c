/* sort, argsort and top_k.
 *
 * Each value of a line becomes an unsigned key with the same order, so one sort serves every dtype.
 * The keys are sorted with their positions, and `sort` then copies the values from those. */
#include "kernels/kernel.h"
#include "kernels/registry.h"
#include "kernels/tile.h"

#define X 1
#define ELEMENT_COST 64
#define SHORT_RUN 12  /* is sorted by insertion */
#define LONG_LINE 256 /* repays the counters of a radix sort */
#define DIGIT_BITS 8
#define FEW_OF_LINE 16 /* top_k selects before it sorts, if it wants less than one in so many */

typedef enum { SORT, ARGSORT, TOP_K } sorting_op;

typedef struct {
  uint64_t key;
  int64_t position;
} entry;

typedef struct {
  dsdk_executable base;
  sorting_op op;
  format type;
  bool descends;
  loop_nest lines;
  loop along;
  int64_t wanted; /* the length of an output's line */
  int64_t slot_bytes;
} sorting_plan;

/* ---- Keys ---------------------------------------------------------------------------------- */

/* Both zeros have one key, and so has every NaN, which is the largest. */
static inline uint64_t float_key(uint64_t bits, uint64_t sign, uint64_t infinity) {
  uint64_t size = bits & (sign - 1), is_negative = -(uint64_t)((bits & sign) != 0);
  /* A branch on the sign would be mispredicted half of the time. */
  return sign + (size > infinity ? infinity + 1 : (size ^ is_negative) - is_negative);
}

#define KEYS(Bits, expression)              \
  for (int64_t i = 0; i < count; i++) {     \
    uint64_t x = ((const Bits *)values)[i]; \
    keys[i] = (expression) ^ flip;          \
  }                                         \
  break

/* The keys of up to TILE_ELEMENTS values of a line, from `first` on. Returns how many. */
static int64_t read_keys(const sorting_plan *plan, tile line, int64_t first, uint64_t *keys) {
  tile_buffer buffer;
  int64_t count = min64(TILE_ELEMENTS, plan->along.extent - first);
  const char *values = tile_read(&plan->type, tile_from(line, 0, first), 1, count, buffer.bytes);
  const uint64_t flip = plan->descends ? UINT64_MAX : 0;
  const uint64_t sign32 = UINT64_C(1) << 31, sign64 = UINT64_C(1) << 63;
  switch (plan->type.compute) {
    case TYPE_UINT8: KEYS(uint8_t, x);
    case TYPE_INT32: KEYS(uint32_t, x ^ sign32);
    case TYPE_INT64: KEYS(uint64_t, x ^ sign64);
    case TYPE_UINT64: KEYS(uint64_t, x);
    case TYPE_FLOAT32: KEYS(uint32_t, float_key(x, sign32, 0x7f800000));
    default: KEYS(uint64_t, float_key(x, sign64, UINT64_C(0x7ff) << 52));
  }
  return count;
}

/* ---- Stable sorts. Each returns `entries` or `spare`, whichever then has the result -------- */

static void insertion_sort(entry *entries, int64_t count) {
  for (int64_t i = 1; i < count; i++) {
    entry next = entries[i];
    int64_t place = i;
    for (; place > 0 && entries[place - 1].key > next.key; place--) {
      entries[place] = entries[place - 1];
    }
    entries[place] = next;
  }
}

static entry *merge_sort(entry *entries, entry *spare, int64_t count) {
  for (int64_t i = 0; i < count; i += SHORT_RUN) {
    insertion_sort(entries + i, min64(SHORT_RUN, count - i));
  }
  for (int64_t run = SHORT_RUN; run < count; run *= 2) {
    for (int64_t first = 0; first < count; first += 2 * run) {
      int64_t middle = min64(first + run, count), end = min64(middle + run, count);
      for (int64_t i = first, left = first, right = middle; i < end; i++) {
        bool from_right = left == middle || (right < end && entries[right].key < entries[left].key);
        spare[i] = entries[from_right ? right : left];
        right += from_right;
        left += !from_right;
      }
    }
    entry *merged = spare;
    spare = entries;
    entries = merged;
  }
  return entries;
}

/* The lowest digit comes first, and digits in which no keys differ are passed over. */
static entry *radix_sort(entry *entries, entry *spare, int64_t count) {
  const uint64_t digit = (1 << DIGIT_BITS) - 1;
  uint64_t differing = 0;
  for (int64_t i = 0; i < count; i++) differing |= entries[i].key ^ entries[0].key;
  for (int shift = 0; shift < 64; shift += DIGIT_BITS) {
    if ((differing >> shift & digit) == 0) continue;
    int64_t places[1 << DIGIT_BITS] = {0}, before = 0;
    for (int64_t i = 0; i < count; i++) places[entries[i].key >> shift & digit]++;
    for (uint64_t value = 0; value <= digit; value++) {
      before += places[value];
      places[value] = before - places[value];
    }
    for (int64_t i = 0; i < count; i++)
      spare[places[entries[i].key >> shift & digit]++] = entries[i];
    entry *placed = spare;
    spare = entries;
    entries = placed;
  }
  return entries;
}

static entry *sort_entries(entry *entries, entry *spare, int64_t count) {
  return (count < LONG_LINE ? merge_sort : radix_sort)(entries, spare, count);
}

/* ---- Lines --------------------------------------------------------------------------------- */

/* The entries that a line is sorted in. If those are fewer than its values, then whenever they are
 * full only the best are kept, and the last of these is a bar that later values must pass. */
static int64_t room_for(const sorting_plan *plan) {
  bool selects = plan->wanted * FEW_OF_LINE < plan->along.extent;
  return selects ? min64(2 * plan->wanted + SHORT_RUN, plan->along.extent) : plan->along.extent;
}

static const entry *sort_line(const sorting_plan *plan, tile line, entry *scratch) {
  int64_t room = room_for(plan), filled = 0;
  entry *entries = scratch, *spare = scratch + room;
  uint64_t keys[TILE_ELEMENTS], bar = 0;
  bool has_bar = false;
  for (int64_t first = 0; first < plan->along.extent; first += TILE_ELEMENTS) {
    int64_t count = read_keys(plan, line, first, keys);
    for (int64_t i = 0; i < count; i++) {
      if (has_bar && keys[i] >= bar) continue;
      if (filled == room) {
        if (sort_entries(entries, spare, filled) == spare) {
          memcpy(entries, spare, (size_t)plan->wanted * sizeof *entries);
        }
        filled = plan->wanted;
        bar = entries[filled - 1].key;
        has_bar = true;
      }
      entries[filled++] = (entry){keys[i], first + i};
    }
  }
  return sort_entries(entries, spare, filled);
}

#define PICK(Bits)                                                                          \
  for (int64_t i = 0; i < plan->wanted; i++) {                                              \
    *(Bits *)tile_from(out, 0, i).data = *(Bits *)tile_from(x, 0, sorted[i].position).data; \
  }                                                                                         \
  break

static void write_line(const sorting_plan *plan, tile out, tile x, const entry *sorted) {
  if (plan->op != SORT) {
    tile positions = {(char *)&sorted->position, 0, sizeof *sorted};
    plan->type.copy(&out, &positions, 1, plan->wanted, sizeof(int64_t));
    return;
  }
  switch (plan->type.size) {
    case 1: PICK(uint8_t);
    case 2: PICK(uint16_t);
    case 4: PICK(uint32_t);
    default: PICK(uint64_t);
  }
}

static void sort_lines(void *context, int64_t begin, int64_t end, int slot) {
  const kernel_job *job = context;
  const sorting_plan *plan = job->plan;
  entry *scratch = (entry *)(job->at->workspace + slot * plan->slot_bytes);
  cursor at;
  cursor_seek(&at, &plan->lines, begin);
  for (int64_t line = begin; line < end; line++, cursor_next(&at, &plan->lines)) {
    tile x = {job->at->data[X] + at.offsets[X], 0, plan->along.strides[X]};
    tile out = {job->at->data[OUT] + at.offsets[OUT], 0, plan->along.strides[OUT]};
    write_line(plan, out, x, sort_line(plan, x, scratch));
  }
}

static dsdk_status prepare_sorting(dsdk_device *device, const dsdk_call *call,
                                   dsdk_prepared *prepared, dsdk_sink *sink) {
  const dsdk_tensor *tensors[] = {[OUT] = call->outputs[0], [X] = call->inputs[0]};
  uint32_t axis = (uint32_t)find_attribute(call, "axis")->int_value;
  const dsdk_attribute *largest = find_attribute(call, "largest");
  sorting_plan plan = {.op = *(const sorting_op *)call->kernel_data,
                       .descends = largest && largest->int_value,
                       .lines = nest_over(tensors, 2, X, ~only_axis(axis)),
                       .along = loop_along(tensors, 2, X, axis),
                       .wanted = tensors[OUT]->shape[axis]};
  TRY(format_for_arithmetic(device->simd, tensors[X], &plan.type, sink));
  int64_t line_cost = plan.along.extent + room_for(&plan) * ELEMENT_COST;
  plan.slot_bytes = round_up(2 * room_for(&plan) * (int64_t)sizeof(entry), CACHE_LINE);
  plan.base = split_plan(sort_lines, nest_iterations(&plan.lines), line_cost);
  return kernel_publish(device, call, &plan.base, sizeof plan,
                        plan.slot_bytes * pool_slots(device->pool, plan.base.work), prepared, sink);
}

const dsdk_kernel sorting_kernels[] = {
    KERNEL("sort", prepare_sorting, &(const sorting_op){SORT}),
    KERNEL("argsort", prepare_sorting, &(const sorting_op){ARGSORT}),
    KERNEL("top_k", prepare_sorting, &(const sorting_op){TOP_K}),
    {0},
};
