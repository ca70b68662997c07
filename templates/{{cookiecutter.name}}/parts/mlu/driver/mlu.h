/* A SIMULATED driver, shaped like a vendor's SDK. Replace this folder with the real one.
 *
 * Each card has its own memory, which the host cannot dereference, any number of in-order queues,
 * and a tracing unit. Any threads may call at once. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define MLU_DRIVER_VERSION "1.0 (simulated)"
#define MLU_ALIGNMENT 64 /* of allocations */
#define MLU_MAX_CARDS 16

typedef enum {
  MLU_SUCCESS,
  MLU_NO_MEMORY,
  MLU_NO_RESOURCES,
  MLU_NOT_READY,
  MLU_BAD_INDEX, /* for a kernel to return */
  MLU_PEER_LOST, /* this and the rest come from mcl.h */
  MLU_PEER_TIMEOUT,
  MLU_MISMATCH,
  MLU_ABORTED,
} mlu_result;

typedef struct mlu_card mlu_card;
typedef struct mlu_queue mlu_queue;
typedef struct mlu_notifier mlu_notifier;
typedef uint64_t mlu_address;
typedef uint64_t mlu_tag; /* the caller's number for a command: faults and traces carry it */

const char *mlu_describe(mlu_result result);

/* ---- Cards and memory ---------------------------------------------------------------------- */

mlu_result mlu_open(uint32_t ordinal, mlu_card **card);
void mlu_close(mlu_card *card);

mlu_result mlu_malloc(mlu_card *card, uint64_t bytes, mlu_address *address);
void mlu_free(mlu_card *card, mlu_address address);
void mlu_memory_info(mlu_card *card, uint64_t *free_bytes, uint64_t *total_bytes);
/* Page-locked host memory. */
mlu_result mlu_host_malloc(uint64_t bytes, void **pointer);
void mlu_host_free(void *pointer);

/* ---- Queues and notifiers ------------------------------------------------------------------ */

mlu_result mlu_queue_create(mlu_card *card, mlu_queue **queue);
void mlu_queue_destroy(mlu_queue *queue);
/* Waits. Returns and clears the queue's first fault, and sets `*tag` if there is one. */
mlu_result mlu_queue_sync(mlu_queue *queue, uint64_t timeout_ns, mlu_tag *tag);

/* A notifier fires when the queue reaches it, and keeps the fault that the queue has by then. */
mlu_result mlu_notifier_place(mlu_queue *queue, mlu_notifier **notifier);
/* The driver keeps it for as long as a queue needs it. */
void mlu_notifier_release(mlu_notifier *notifier);
mlu_result mlu_notifier_sync(mlu_notifier *notifier, uint64_t timeout_ns, mlu_tag *tag);
/* The queue pauses until the notifier fires, and takes on its fault. */
mlu_result mlu_queue_wait(mlu_queue *queue, mlu_notifier *notifier);

/* ---- Commands. Host memory must stay valid until the command has run. ---------------------- */

mlu_result mlu_write(mlu_queue *queue, mlu_tag tag, mlu_address dst, const void *src,
                     uint64_t bytes);
mlu_result mlu_read(mlu_queue *queue, mlu_tag tag, void *dst, mlu_address src, uint64_t bytes);
/* `src` is on `source`, which may be the queue's own card. */
mlu_result mlu_copy(mlu_queue *queue, mlu_tag tag, mlu_address dst, mlu_card *source,
                    mlu_address src, uint64_t bytes);
mlu_result mlu_set(mlu_queue *queue, mlu_tag tag, mlu_address dst, uint8_t value, uint64_t bytes);

/* A kernel runs on the card, with a copy of its arguments. Any result but success is a fault. */
typedef mlu_result (*mlu_kernel)(const void *arguments);
#define MLU_MAX_ARGUMENTS 512 /* bytes */
mlu_result mlu_invoke(mlu_queue *queue, mlu_tag tag, mlu_kernel kernel, const void *arguments,
                      size_t size);
/* For kernels only: the card's own view of an address. */
void *mlu_pointer(mlu_address address);

/* ---- The tracing unit. Its clock counts at 250 MHz, from when the card was opened. --------- */

typedef enum { MLU_TRACE_KERNEL, MLU_TRACE_TRANSFER, MLU_TRACE_MEMORY } mlu_trace_kind;
typedef struct {
  mlu_trace_kind kind;
  mlu_tag tag;
  uint64_t start, end;
  uint64_t used_bytes; /* for MLU_TRACE_MEMORY */
} mlu_trace_entry;

uint64_t mlu_clock(mlu_card *card);
/* Empties the buffer, and traces the commands that are queued until mlu_trace_disable. */
void mlu_trace_enable(mlu_card *card, uint64_t capacity);
void mlu_trace_disable(mlu_card *card);
/* Takes up to `most` entries out of the buffer. Adds those that did not fit it to `*lost`. */
size_t mlu_trace_read(mlu_card *card, mlu_trace_entry *entries, size_t most, uint64_t *lost);
