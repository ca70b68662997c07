#include "driver/simulation/memory.h"

#include <stdlib.h>
#include <string.h>

/* No processor maps a pointer to which this was added. */
#define ADDRESS_BIAS (UINT64_C(1) << 55)

void *sim_pointer(uint64_t address) { return (void *)(uintptr_t)(address - ADDRESS_BIAS); }

/* An allocation's size is kept just in front of it. */
bool sim_allocate(sim_memory *memory, uint64_t bytes, uint64_t *address) {
  void *start;
  if (bytes > memory->total_bytes - memory->used_bytes) return false;
  if (posix_memalign(&start, SIM_ALIGNMENT, SIM_ALIGNMENT + bytes) != 0) return false;
  *(uint64_t *)start = bytes;
  memory->used_bytes += bytes;
  *address = (uintptr_t)start + SIM_ALIGNMENT + ADDRESS_BIAS;
  return true;
}

void sim_free(sim_memory *memory, uint64_t address) {
  uint64_t *start = sim_pointer(address - SIM_ALIGNMENT);
  memory->used_bytes -= *start;
  free(start);
}

void sim_for_each_row(sim_loop loop, void (*row)(const sim_loop *, const void *),
                      const void *data) {
  static const int64_t one = 1;
  if (loop.rank == 0) loop = (sim_loop){1, &one, loop.out, loop.a, loop.b, &one, &one, &one};
  if (loop.rank == 1) {
    row(&loop, data);
    return;
  }
  sim_loop inner = {.rank = loop.rank - 1,
                    .shape = loop.shape + 1,
                    .out_steps = loop.out_steps + 1,
                    .a_steps = loop.a_steps + 1,
                    .b_steps = loop.b_steps + 1};
  for (int64_t i = 0; i < *loop.shape; i++) {
    inner.out = loop.out + i * *loop.out_steps;
    inner.a = loop.a + i * *loop.a_steps;
    inner.b = loop.b + i * *loop.b_steps;
    sim_for_each_row(inner, row, data);
  }
}

static void copy_row(const sim_loop *row, const void *element_bytes) {
  int64_t bytes = *(const int64_t *)element_bytes, count = *row->shape;
  if (*row->out_steps == bytes && *row->a_steps == bytes) {
    bytes *= count;
    count = 1;
  }
  for (int64_t i = 0; i < count; i++) {
    memcpy(row->out + i * *row->out_steps, row->a + i * *row->a_steps, (size_t)bytes);
  }
}

void sim_copy(sim_loop loop, int64_t element_bytes) {
  loop.b = loop.a;
  loop.b_steps = loop.a_steps;
  sim_for_each_row(loop, copy_row, &element_bytes);
}
