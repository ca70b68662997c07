/* A SIMULATED card's queues, notifiers and commands. */
#include <stdlib.h>
#include <string.h>

#include "driver/simulation/card.h"

typedef struct {
  mlu_result result;
  mlu_tag tag;
} fault;

struct mlu_queue {
  mlu_card *card;
  sim_queue commands;
  fault first;
};

struct mlu_notifier {
  _Atomic int references;
  sim_counter fired;
  fault seen; /* written before it fires */
};

/* ---- Queues -------------------------------------------------------------------------------- */

mlu_result mlu_queue_create(mlu_card *card, mlu_queue **result) {
  mlu_queue *queue = calloc(1, sizeof *queue);
  if (!queue || !sim_queue_start(&queue->commands)) {
    free(queue);
    return MLU_NO_RESOURCES;
  }
  queue->card = card;
  *result = queue;
  return MLU_SUCCESS;
}

void mlu_queue_destroy(mlu_queue *queue) {
  sim_queue_stop(&queue->commands);
  free(queue);
}

/* Offers the queue a fault, which it keeps if it has none. Returns the one that it then has. */
static fault offer(mlu_queue *queue, fault offered) {
  pthread_mutex_lock(&queue->card->lock);
  if (queue->first.result == MLU_SUCCESS) queue->first = offered;
  fault first = queue->first;
  pthread_mutex_unlock(&queue->card->lock);
  return first;
}

static mlu_result report(fault found, mlu_tag *tag) {
  if (found.result != MLU_SUCCESS) *tag = found.tag;
  return found.result;
}

mlu_result mlu_queue_sync(mlu_queue *queue, uint64_t timeout_ns, mlu_tag *tag) {
  uint64_t queued = queue->commands.queued.value;
  if (!sim_counter_wait(&queue->commands.finished, queued, timeout_ns)) return MLU_NOT_READY;
  pthread_mutex_lock(&queue->card->lock);
  fault first = queue->first;
  queue->first.result = MLU_SUCCESS;
  pthread_mutex_unlock(&queue->card->lock);
  return report(first, tag);
}

/* ---- Notifiers ----------------------------------------------------------------------------- */

typedef struct {
  mlu_queue *queue;
  mlu_notifier *notifier;
} meeting;

static void run_fire(const void *arguments) {
  const meeting *at = arguments;
  at->notifier->seen = offer(at->queue, (fault){.result = MLU_SUCCESS});
  sim_counter_raise(&at->notifier->fired);
  mlu_notifier_release(at->notifier);
}

static void run_pause(const void *arguments) {
  const meeting *at = arguments;
  sim_counter_wait(&at->notifier->fired, 1, UINT64_MAX);
  offer(at->queue, at->notifier->seen);
  mlu_notifier_release(at->notifier);
}

static mlu_result meet(void (*run)(const void *), meeting at) {
  at.notifier->references++;
  if (sim_queue_submit(&at.queue->commands, run, &at, sizeof at)) return MLU_SUCCESS;
  at.notifier->references--;
  return MLU_NO_RESOURCES;
}

mlu_result mlu_notifier_place(mlu_queue *queue, mlu_notifier **notifier) {
  if (!(*notifier = calloc(1, sizeof **notifier))) return MLU_NO_RESOURCES;
  (*notifier)->references = 1;
  sim_counter_init(&(*notifier)->fired);
  mlu_result result = meet(run_fire, (meeting){queue, *notifier});
  if (result != MLU_SUCCESS) mlu_notifier_release(*notifier);
  return result;
}

void mlu_notifier_release(mlu_notifier *notifier) {
  if (--notifier->references > 0) return;
  sim_counter_destroy(&notifier->fired);
  free(notifier);
}

mlu_result mlu_notifier_sync(mlu_notifier *notifier, uint64_t timeout_ns, mlu_tag *tag) {
  if (!sim_counter_wait(&notifier->fired, 1, timeout_ns)) return MLU_NOT_READY;
  return report(notifier->seen, tag);
}

mlu_result mlu_queue_wait(mlu_queue *queue, mlu_notifier *notifier) {
  return meet(run_pause, (meeting){queue, notifier});
}

/* ---- Commands ------------------------------------------------------------------------------ */

typedef struct {
  mlu_queue *queue;
  mlu_kernel kernel;
  uint64_t session;
  mlu_trace_entry entry;
  _Alignas(max_align_t) unsigned char arguments[MLU_MAX_ARGUMENTS];
} command;

static void run_command(const void *opaque) {
  const command *next = opaque;
  mlu_card *card = next->queue->card;
  mlu_trace_entry entry = next->entry;
  entry.start = mlu_clock(card);
  mlu_result result = next->kernel(next->arguments);
  entry.end = mlu_clock(card);
  trace(card, next->session, entry);
  if (result != MLU_SUCCESS) offer(next->queue, (fault){result, entry.tag});
}

static mlu_result submit(mlu_queue *queue, mlu_trace_entry entry, mlu_kernel kernel,
                         const void *arguments, size_t size) {
  if (size > MLU_MAX_ARGUMENTS) return MLU_NO_RESOURCES;
  command next = {
      .queue = queue, .kernel = kernel, .session = current_session(queue->card), .entry = entry};
  memcpy(next.arguments, arguments, size);
  bool queued = sim_queue_submit(&queue->commands, run_command, &next, sizeof next);
  return queued ? MLU_SUCCESS : MLU_NO_RESOURCES;
}

mlu_result mlu_invoke(mlu_queue *queue, mlu_tag tag, mlu_kernel kernel, const void *arguments,
                      size_t size) {
  mlu_trace_entry entry = {.kind = MLU_TRACE_KERNEL, .tag = tag};
  return submit(queue, entry, kernel, arguments, size);
}

typedef struct {
  void *dst;
  const void *src; /* or NULL, to fill with `value` */
  uint64_t bytes;
  uint8_t value;
} transfer;

static mlu_result run_transfer(const void *arguments) {
  const transfer *t = arguments;
  if (t->src) {
    memcpy(t->dst, t->src, t->bytes);
  } else {
    memset(t->dst, t->value, t->bytes);
  }
  return MLU_SUCCESS;
}

static mlu_result submit_transfer(mlu_queue *queue, mlu_tag tag, transfer t) {
  mlu_trace_entry entry = {.kind = MLU_TRACE_TRANSFER, .tag = tag};
  return submit(queue, entry, run_transfer, &t, sizeof t);
}

mlu_result mlu_write(mlu_queue *queue, mlu_tag tag, mlu_address dst, const void *src,
                     uint64_t bytes) {
  return submit_transfer(queue, tag, (transfer){sim_pointer(dst), src, bytes, 0});
}

mlu_result mlu_read(mlu_queue *queue, mlu_tag tag, void *dst, mlu_address src, uint64_t bytes) {
  return submit_transfer(queue, tag, (transfer){dst, sim_pointer(src), bytes, 0});
}

mlu_result mlu_copy(mlu_queue *queue, mlu_tag tag, mlu_address dst, mlu_card *source,
                    mlu_address src, uint64_t bytes) {
  return mlu_write(queue, tag, dst, sim_pointer(src), bytes);
}

mlu_result mlu_set(mlu_queue *queue, mlu_tag tag, mlu_address dst, uint8_t value, uint64_t bytes) {
  return submit_transfer(queue, tag, (transfer){sim_pointer(dst), NULL, bytes, value});
}
