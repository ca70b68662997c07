/* SIMULATED device memory. Only the simulation includes this. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define SIM_ALIGNMENT 64

typedef struct {
  uint64_t total_bytes, used_bytes;
} sim_memory;

/* An address is never 0, and faults if the host dereferences it. */
bool sim_allocate(sim_memory *memory, uint64_t bytes, uint64_t *address);
void sim_free(sim_memory *memory, uint64_t address);
/* The chip's own view of an address. */
void *sim_pointer(uint64_t address);

/* A loop nest over three strided operands. Steps count bytes. */
typedef struct {
  uint32_t rank;
  const int64_t *shape;
  char *out, *a, *b;
  const int64_t *out_steps, *a_steps, *b_steps;
} sim_loop;

/* Calls `row` with a loop of rank 1 for each row of `loop`, in order. */
void sim_for_each_row(sim_loop loop, void (*row)(const sim_loop *, const void *), const void *data);
/* Copies a to out. */
void sim_copy(sim_loop loop, int64_t element_bytes);
