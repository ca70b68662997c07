/* A SIMULATED card. Only the simulation includes this. */
#pragma once

#include "driver/mlu.h"
#include "driver/simulation/memory.h"
#include "driver/simulation/queue.h"

struct mlu_card {
  uint64_t opened_ns;
  pthread_mutex_t lock; /* for all below, and for its queues' faults */
  sim_memory memory;
  bool tracing;
  uint64_t session; /* counts the calls of mlu_trace_enable */
  mlu_trace_entry *entries;
  uint64_t count, allocated, capacity, lost;
};

/* The session that traces what is queued now, or 0. */
uint64_t current_session(mlu_card *card);
/* Keeps an entry, unless a newer session has begun. */
void trace(mlu_card *card, uint64_t session, mlu_trace_entry entry);
