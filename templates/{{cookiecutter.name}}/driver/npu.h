/* A SIMULATED driver, shaped like a vendor's SDK. Replace this folder with the real one.
 *
 * The chip has its own memory, which the host cannot dereference, and one in-order queue.
 * Calls on a context must not overlap. */
#ifndef NPU_H
#define NPU_H

#include <stddef.h>
#include <stdint.h>

#define NPU_DRIVER_VERSION "1.0 (simulated)"
#define NPU_ALIGNMENT 64 /* of allocations, and of the operands of programs */
#define NPU_DMA_RANK 8
#define NPU_FOR_EVER UINT64_MAX /* as a time-out */

typedef enum { NPU_SUCCESS, NPU_NO_MEMORY, NPU_NO_RESOURCES, NPU_NOT_READY } npu_result;
typedef struct npu_context npu_context;
typedef uint64_t npu_address;
typedef uint64_t npu_ticket; /* the position of a command in the queue */

const char *npu_describe(npu_result result);

npu_result npu_open(uint64_t memory_bytes, npu_context **context);
void npu_close(npu_context *context);

npu_result npu_alloc(npu_context *context, uint64_t bytes, npu_address *address);
void npu_free(npu_context *context, npu_address address);

/* These queue a command. Host memory must stay valid until it has run. */
npu_result npu_write(npu_context *context, npu_address dst, const void *src, uint64_t bytes);
npu_result npu_read(npu_context *context, void *dst, npu_address src, uint64_t bytes);

typedef struct {
  npu_address dst, src; /* with a src of 0, every element becomes `immediate` */
  unsigned char immediate[16];
  uint32_t element_bytes, rank;
  int64_t shape[NPU_DMA_RANK];
  int64_t dst_steps[NPU_DMA_RANK], src_steps[NPU_DMA_RANK]; /* in bytes */
} npu_transfer;
npu_result npu_dma(npu_context *context, const npu_transfer *transfer);

/* Queues a program, which runs on the chip with a copy of `arguments`. */
typedef void (*npu_program)(const void *arguments);
npu_result npu_run(npu_context *context, npu_program program, const void *arguments, size_t size);
/* For programs only: the chip's own view of an address. */
void *npu_pointer(npu_address address);

/* The ticket of the command that was queued last. */
npu_ticket npu_last_ticket(npu_context *context);
npu_result npu_wait(npu_context *context, npu_ticket ticket, uint64_t timeout_ns);

#endif
