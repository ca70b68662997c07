/* The SIMULATED chip. Only the simulation includes this. */
#pragma once

#include "driver/npu.h"
#include "driver/simulation/memory.h"
#include "driver/simulation/queue.h"

struct npu_context {
  sim_memory memory;
  sim_queue queue;
};

static inline npu_result submit(npu_context *context, void (*run)(const void *), const void *task,
                                size_t size) {
  return sim_queue_submit(&context->queue, run, task, size) ? NPU_SUCCESS : NPU_NO_RESOURCES;
}
