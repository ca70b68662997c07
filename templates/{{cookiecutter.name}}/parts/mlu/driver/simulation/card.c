/* A SIMULATED card's memory and tracing unit. */
#include "driver/simulation/card.h"

#include <stdlib.h>

#define MEMORY_BYTES (UINT64_C(4) << 30)

const char *mlu_describe(mlu_result result) {
  static const char *const texts[] = {
      [MLU_SUCCESS] = "success",
      [MLU_NO_MEMORY] = "the card's memory is full",
      [MLU_NO_RESOURCES] = "the driver is out of resources",
      [MLU_NOT_READY] = "not ready",
      [MLU_BAD_INDEX] = "an index is out of range",
      [MLU_PEER_LOST] = "another rank has died, failed or left",
      [MLU_PEER_TIMEOUT] = "another rank did not answer within the time-out",
      [MLU_MISMATCH] = "the ranks disagree",
      [MLU_ABORTED] = "the communicator was aborted",
  };
  return texts[result];
}

mlu_result mlu_open(uint32_t ordinal, mlu_card **result) {
  mlu_card *card = calloc(1, sizeof *card);
  if (!card) return MLU_NO_RESOURCES;
  card->opened_ns = sim_nanoseconds();
  card->memory.total_bytes = MEMORY_BYTES;
  pthread_mutex_init(&card->lock, NULL);
  *result = card;
  return MLU_SUCCESS;
}

void mlu_close(mlu_card *card) {
  pthread_mutex_destroy(&card->lock);
  free(card->entries);
  free(card);
}

/* ---- Memory -------------------------------------------------------------------------------- */

static void trace_memory(mlu_card *card, uint64_t used_bytes) {
  uint64_t now = mlu_clock(card);
  mlu_trace_entry entry = {
      .kind = MLU_TRACE_MEMORY, .start = now, .end = now, .used_bytes = used_bytes};
  trace(card, current_session(card), entry);
}

mlu_result mlu_malloc(mlu_card *card, uint64_t bytes, mlu_address *address) {
  pthread_mutex_lock(&card->lock);
  bool fits = sim_allocate(&card->memory, bytes, address);
  uint64_t used_bytes = card->memory.used_bytes;
  pthread_mutex_unlock(&card->lock);
  if (fits) trace_memory(card, used_bytes);
  return fits ? MLU_SUCCESS : MLU_NO_MEMORY;
}

void mlu_free(mlu_card *card, mlu_address address) {
  pthread_mutex_lock(&card->lock);
  sim_free(&card->memory, address);
  uint64_t used_bytes = card->memory.used_bytes;
  pthread_mutex_unlock(&card->lock);
  trace_memory(card, used_bytes);
}

void mlu_memory_info(mlu_card *card, uint64_t *free_bytes, uint64_t *total_bytes) {
  pthread_mutex_lock(&card->lock);
  *total_bytes = card->memory.total_bytes;
  *free_bytes = *total_bytes - card->memory.used_bytes;
  pthread_mutex_unlock(&card->lock);
}

mlu_result mlu_host_malloc(uint64_t bytes, void **pointer) {
  bool fits = bytes <= MEMORY_BYTES && posix_memalign(pointer, MLU_ALIGNMENT, bytes) == 0;
  return fits ? MLU_SUCCESS : MLU_NO_MEMORY;
}

void mlu_host_free(void *pointer) { free(pointer); }

void *mlu_pointer(mlu_address address) { return sim_pointer(address); }

/* ---- The tracing unit ---------------------------------------------------------------------- */

uint64_t mlu_clock(mlu_card *card) { return (sim_nanoseconds() - card->opened_ns) / 4; }

void mlu_trace_enable(mlu_card *card, uint64_t capacity) {
  pthread_mutex_lock(&card->lock);
  card->tracing = true;
  card->session++;
  card->capacity = capacity;
  card->count = card->lost = 0;
  pthread_mutex_unlock(&card->lock);
}

void mlu_trace_disable(mlu_card *card) {
  pthread_mutex_lock(&card->lock);
  card->tracing = false;
  pthread_mutex_unlock(&card->lock);
}

uint64_t current_session(mlu_card *card) {
  pthread_mutex_lock(&card->lock);
  uint64_t session = card->tracing ? card->session : 0;
  pthread_mutex_unlock(&card->lock);
  return session;
}

static bool make_room(mlu_card *card) {
  if (card->count >= card->capacity) return false;
  if (card->count < card->allocated) return true;
  uint64_t allocated = 2 * card->allocated + 256;
  mlu_trace_entry *entries = realloc(card->entries, allocated * sizeof *entries);
  if (!entries) return false;
  card->entries = entries;
  card->allocated = allocated;
  return true;
}

void trace(mlu_card *card, uint64_t session, mlu_trace_entry entry) {
  if (session == 0) return;
  pthread_mutex_lock(&card->lock);
  if (session == card->session) {
    if (make_room(card)) {
      card->entries[card->count++] = entry;
    } else {
      card->lost++;
    }
  }
  pthread_mutex_unlock(&card->lock);
}

size_t mlu_trace_read(mlu_card *card, mlu_trace_entry *entries, size_t most, uint64_t *lost) {
  pthread_mutex_lock(&card->lock);
  size_t taken = 0;
  while (taken < most && card->count > 0) entries[taken++] = card->entries[--card->count];
  *lost += card->lost;
  card->lost = 0;
  pthread_mutex_unlock(&card->lock);
  return taken;
}
