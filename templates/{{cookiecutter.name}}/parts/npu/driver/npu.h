/* A SIMULATED driver, shaped like a vendor's SDK. Replace this folder with the real one.
 *
 * The chip has its own memory, which the host cannot dereference, and one in-order queue.
 * Calls on a context must not overlap. */
#pragma once

#include <stdint.h>

#define NPU_DRIVER_VERSION "1.0 (simulated)"
#define NPU_ALIGNMENT 64 /* of allocations, and of the op library's operands */
#define NPU_MAX_ALLOCATION (UINT64_C(1) << 31)
#define NPU_FOR_EVER UINT64_MAX /* as a time-out */

typedef enum {
  NPU_SUCCESS,
  NPU_NO_MEMORY,
  NPU_NO_RESOURCES,
  NPU_NOT_READY,
  NPU_INVALID
} npu_result;
typedef struct npu_context npu_context;
typedef uint64_t npu_address;
typedef uint64_t npu_ticket; /* the position of a command in the queue */

const char *npu_describe(npu_result result);

npu_result npu_open(uint64_t memory_bytes, npu_context **context);
void npu_close(npu_context *context);

npu_result npu_alloc(npu_context *context, uint64_t bytes, npu_address *address);
void npu_free(npu_context *context, npu_address address);
void npu_memory_info(npu_context *context, uint64_t *free_bytes, uint64_t *total_bytes);

/* The ticket of the command that was queued last. */
npu_ticket npu_last_ticket(npu_context *context);
npu_result npu_wait(npu_context *context, npu_ticket ticket, uint64_t timeout_ns);

/* ---- The DMA engine. Each call queues a command. ------------------------------------------- */

/* Host memory must stay valid until the command has run. */
npu_result npu_write(npu_context *context, npu_address dst, const void *src, uint64_t bytes);
npu_result npu_read(npu_context *context, void *dst, npu_address src, uint64_t bytes);

#define NPU_DMA_RANK 8
typedef struct {
  npu_address dst, src; /* with a src of 0, every element becomes `immediate` */
  unsigned char immediate[16];
  uint32_t element_bytes, rank;
  int64_t shape[NPU_DMA_RANK];
  int64_t dst_steps[NPU_DMA_RANK], src_steps[NPU_DMA_RANK]; /* in bytes */
} npu_transfer;
npu_result npu_dma(npu_context *context, const npu_transfer *transfer);

/* ---- The op library, for contiguous and aligned tensors. Each op queues a command. --------- */

/* Arithmetic is in float32. Stores round to the nearest float16, or truncate and wrap to int8. */
typedef enum { NPU_FLOAT32, NPU_FLOAT16, NPU_INT8 } npu_dtype;

/* The vector unit runs a formula of yours on each element. `out` may be exactly an input. */
typedef float (*npu_formula)(float a, float b);
typedef struct {
  npu_formula formula;
  npu_dtype input_dtype, output_dtype;
  npu_address a, b, out; /* with a b of 0, the formula gets `immediate` */
  float immediate;
  int64_t count;
} npu_map_task;
npu_result npu_map(npu_context *context, const npu_map_task *task);

/* a[batches, m, k] times b[batches, k, n], of a float dtype. */
typedef struct {
  npu_dtype dtype;
  int64_t batches, m, k, n;
  npu_address a, b, out, workspace;
} npu_matmul_task;
/* The scratch memory that such a task needs, in bytes. It does not depend on the addresses. */
uint64_t npu_matmul_workspace(const npu_matmul_task *task);
npu_result npu_matmul(npu_context *context, const npu_matmul_task *task);

/* The integer unit: (a[batches, m, k] - a_zero) times (b[batches, k, n] - b_zero[n]), as int32.
 * Each factor is int8 or uint8, and so is its zero point, which may be left out with an address
 * of 0. The sums are exact, and wrap. */
typedef struct {
  npu_address values, zero;
  int is_signed;
} npu_factor;
typedef struct {
  int64_t batches, m, k, n;
  npu_factor a, b;
  npu_address out;
} npu_integer_matmul_task;
npu_result npu_integer_matmul(npu_context *context, const npu_integer_matmul_task *task);

/* Along each row of x[rows, length], of a float dtype. `out` may be x. */
#define NPU_ROW_BUFFER 16384 /* the longest row, in elements */
typedef struct {
  npu_dtype dtype;
  int64_t rows, length;
  npu_address x, out;
} npu_softmax_task;
npu_result npu_softmax(npu_context *context, const npu_softmax_task *task);
