/* The simulation behind npu.h: a thread plays the chip. */
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "npu.h"

/* Added to a pointer, this gives an address that faults if the host dereferences it. */
#define ADDRESS_BIAS (UINT64_C(1) << 55)

typedef struct command {
  struct command *next;
  npu_program program;
  max_align_t arguments[];
} command;

struct npu_context {
  uint64_t free_bytes;
  pthread_t chip;
  pthread_mutex_t lock;
  pthread_cond_t changed;
  command *first, **end;
  npu_ticket queued, finished;
  bool closing;
};

const char *npu_describe(npu_result result) {
  static const char *const texts[] = {"success", "the chip's memory is full",
                                      "the driver is out of resources", "not ready"};
  return texts[result];
}

/* ---- The queue ----------------------------------------------------------------------------- */

static void *run_chip(void *argument) {
  npu_context *context = argument;
  pthread_mutex_lock(&context->lock);
  while (context->first || !context->closing) {
    command *next = context->first;
    if (!next) {
      pthread_cond_wait(&context->changed, &context->lock);
      continue;
    }
    if (!(context->first = next->next)) context->end = &context->first;
    pthread_mutex_unlock(&context->lock);
    next->program(next->arguments);
    free(next);
    pthread_mutex_lock(&context->lock);
    context->finished++;
    pthread_cond_broadcast(&context->changed);
  }
  pthread_mutex_unlock(&context->lock);
  return NULL;
}

npu_result npu_open(uint64_t memory_bytes, npu_context **result) {
  npu_context *context = calloc(1, sizeof *context);
  if (!context) return NPU_NO_RESOURCES;
  context->free_bytes = memory_bytes;
  context->end = &context->first;
  pthread_condattr_t monotonic;
  pthread_condattr_init(&monotonic);
  pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
  pthread_cond_init(&context->changed, &monotonic);
  pthread_mutex_init(&context->lock, NULL);
  if (pthread_create(&context->chip, NULL, run_chip, context) != 0) {
    free(context);
    return NPU_NO_RESOURCES;
  }
  *result = context;
  return NPU_SUCCESS;
}

void npu_close(npu_context *context) {
  pthread_mutex_lock(&context->lock);
  context->closing = true;
  pthread_cond_broadcast(&context->changed);
  pthread_mutex_unlock(&context->lock);
  pthread_join(context->chip, NULL);
  free(context);
}

npu_result npu_run(npu_context *context, npu_program program, const void *arguments, size_t size) {
  command *next = malloc(sizeof *next + size);
  if (!next) return NPU_NO_RESOURCES;
  next->next = NULL;
  next->program = program;
  memcpy(next->arguments, arguments, size);
  pthread_mutex_lock(&context->lock);
  *context->end = next;
  context->end = &next->next;
  context->queued++;
  pthread_cond_broadcast(&context->changed);
  pthread_mutex_unlock(&context->lock);
  return NPU_SUCCESS;
}

npu_ticket npu_last_ticket(npu_context *context) { return context->queued; }

npu_result npu_wait(npu_context *context, npu_ticket ticket, uint64_t timeout_ns) {
  const uint64_t second = 1000000000;
  struct timespec deadline;
  clock_gettime(CLOCK_MONOTONIC, &deadline);
  uint64_t nanoseconds = (uint64_t)deadline.tv_nsec + timeout_ns % second;
  deadline.tv_sec += (time_t)(timeout_ns / second + nanoseconds / second);
  deadline.tv_nsec = (long)(nanoseconds % second);

  pthread_mutex_lock(&context->lock);
  bool expired = timeout_ns == 0;
  while (context->finished < ticket && !expired) {
    expired = pthread_cond_timedwait(&context->changed, &context->lock, &deadline) != 0;
  }
  bool ready = context->finished >= ticket;
  pthread_mutex_unlock(&context->lock);
  return ready ? NPU_SUCCESS : NPU_NOT_READY;
}

/* ---- Memory. An allocation's size is kept just in front of it. ----------------------------- */

void *npu_pointer(npu_address address) { return (void *)(uintptr_t)(address - ADDRESS_BIAS); }

npu_result npu_alloc(npu_context *context, uint64_t bytes, npu_address *address) {
  void *start;
  if (bytes > context->free_bytes || posix_memalign(&start, NPU_ALIGNMENT, NPU_ALIGNMENT + bytes)) {
    return NPU_NO_MEMORY;
  }
  *(uint64_t *)start = bytes;
  context->free_bytes -= bytes;
  *address = (uintptr_t)start + NPU_ALIGNMENT + ADDRESS_BIAS;
  return NPU_SUCCESS;
}

void npu_free(npu_context *context, npu_address address) {
  uint64_t *start = npu_pointer(address - NPU_ALIGNMENT);
  context->free_bytes += *start;
  free(start);
}

/* ---- The DMA engine ------------------------------------------------------------------------ */

typedef struct {
  void *dst;
  const void *src;
  uint64_t bytes;
} plain_copy;

static void run_plain_copy(const void *arguments) {
  const plain_copy *copy = arguments;
  memcpy(copy->dst, copy->src, copy->bytes);
}

npu_result npu_write(npu_context *context, npu_address dst, const void *src, uint64_t bytes) {
  plain_copy copy = {.dst = npu_pointer(dst), .src = src, .bytes = bytes};
  return npu_run(context, run_plain_copy, &copy, sizeof copy);
}

npu_result npu_read(npu_context *context, void *dst, npu_address src, uint64_t bytes) {
  plain_copy copy = {.dst = dst, .src = npu_pointer(src), .bytes = bytes};
  return npu_run(context, run_plain_copy, &copy, sizeof copy);
}

static void walk(const npu_transfer *t, uint32_t axis, char *dst, const char *src) {
  int64_t element = t->element_bytes;
  if (axis == t->rank) {
    memcpy(dst, src, (size_t)element);
  } else if (axis + 1 == t->rank && t->dst_steps[axis] == element &&
             t->src_steps[axis] == element) {
    memcpy(dst, src, (size_t)(t->shape[axis] * element));
  } else {
    for (int64_t i = 0; i < t->shape[axis]; i++) {
      walk(t, axis + 1, dst + i * t->dst_steps[axis], src + i * t->src_steps[axis]);
    }
  }
}

static void run_transfer(const void *arguments) {
  const npu_transfer *t = arguments;
  walk(t, 0, npu_pointer(t->dst), t->src ? npu_pointer(t->src) : (const void *)t->immediate);
}

npu_result npu_dma(npu_context *context, const npu_transfer *transfer) {
  return npu_run(context, run_transfer, transfer, sizeof *transfer);
}
