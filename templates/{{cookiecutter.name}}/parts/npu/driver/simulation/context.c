/* The SIMULATED chip's memory, queue and DMA engine. */
#include "driver/simulation/context.h"

#include <stdlib.h>
#include <string.h>

const char *npu_describe(npu_result result) {
  static const char *const texts[] = {
      [NPU_SUCCESS] = "success",
      [NPU_NO_MEMORY] = "the chip's memory is full",
      [NPU_NO_RESOURCES] = "the driver is out of resources",
      [NPU_NOT_READY] = "not ready",
      [NPU_INVALID] = "an operand is misaligned, too large or of the wrong dtype",
  };
  return texts[result];
}

npu_result npu_open(uint64_t memory_bytes, npu_context **result) {
  npu_context *context = calloc(1, sizeof *context);
  if (!context || !sim_queue_start(&context->queue)) {
    free(context);
    return NPU_NO_RESOURCES;
  }
  context->memory.total_bytes = memory_bytes;
  *result = context;
  return NPU_SUCCESS;
}

void npu_close(npu_context *context) {
  sim_queue_stop(&context->queue);
  free(context);
}

npu_result npu_alloc(npu_context *context, uint64_t bytes, npu_address *address) {
  bool fits = bytes <= NPU_MAX_ALLOCATION && sim_allocate(&context->memory, bytes, address);
  return fits ? NPU_SUCCESS : NPU_NO_MEMORY;
}

void npu_free(npu_context *context, npu_address address) { sim_free(&context->memory, address); }

void npu_memory_info(npu_context *context, uint64_t *free_bytes, uint64_t *total_bytes) {
  *total_bytes = context->memory.total_bytes;
  *free_bytes = *total_bytes - context->memory.used_bytes;
}

npu_ticket npu_last_ticket(npu_context *context) { return context->queue.queued.value; }

npu_result npu_wait(npu_context *context, npu_ticket ticket, uint64_t timeout_ns) {
  bool done = sim_counter_wait(&context->queue.finished, ticket, timeout_ns);
  return done ? NPU_SUCCESS : NPU_NOT_READY;
}

typedef struct {
  void *dst;
  const void *src;
  uint64_t bytes;
} plain_copy;

static void run_plain_copy(const void *task) {
  const plain_copy *copy = task;
  memcpy(copy->dst, copy->src, copy->bytes);
}

npu_result npu_write(npu_context *context, npu_address dst, const void *src, uint64_t bytes) {
  plain_copy copy = {.dst = sim_pointer(dst), .src = src, .bytes = bytes};
  return submit(context, run_plain_copy, &copy, sizeof copy);
}

npu_result npu_read(npu_context *context, void *dst, npu_address src, uint64_t bytes) {
  plain_copy copy = {.dst = dst, .src = sim_pointer(src), .bytes = bytes};
  return submit(context, run_plain_copy, &copy, sizeof copy);
}

static void run_transfer(const void *task) {
  const npu_transfer *transfer = task;
  sim_loop loop = {
      .rank = transfer->rank,
      .shape = transfer->shape,
      .out = sim_pointer(transfer->dst),
      .out_steps = transfer->dst_steps,
      .a = transfer->src ? sim_pointer(transfer->src) : (void *)transfer->immediate,
      .a_steps = transfer->src_steps,
  };
  sim_copy(loop, transfer->element_bytes);
}

npu_result npu_dma(npu_context *context, const npu_transfer *transfer) {
  if (transfer->rank > NPU_DMA_RANK) return NPU_INVALID;
  return submit(context, run_transfer, transfer, sizeof *transfer);
}
