/* The profiler extension. Work carries a ticket from the call that queued it, and records itself
 * when it runs. */
#pragma once

#include "runtime/thread.h"

extern const dsdk_profiler_table profiler_table;

/* One device's records. A session lasts from one start to the next, and is never 0. */
typedef struct {
  const dsdk_host *host;
  _Atomic uint64_t open_session; /* that new work joins, or 0 after stop */
  pthread_mutex_t lock;          /* of the rest */
  uint64_t session;
  dsdk_trace_record *records;
  uint64_t count, room, capacity, dropped; /* `room` grows on demand, up to `capacity` */
} tracer;

void tracer_init(tracer *self, const dsdk_host *host);
void tracer_destroy(tracer *self);

typedef struct {
  tracer *tracer;
  uint64_t session; /* 0 if the work is not recorded */
  uint64_t correlation_id;
} trace_ticket;

static inline trace_ticket trace_ticket_for(tracer *self, uint64_t correlation_id) {
  return (trace_ticket){self, self->open_session, correlation_id};
}

/* Keeps a record that ends now. `name` is NULL or a literal. */
void trace_keep(const trace_ticket *ticket, uint32_t kind, const char *name, uint64_t start,
                double value);

/* These stand around a span of work. */
static inline uint64_t trace_begin(const trace_ticket *ticket) {
  return ticket->session ? monotonic_ns() : 0;
}

static inline void trace_end(const trace_ticket *ticket, uint32_t kind, const char *name,
                             uint64_t start) {
  if (ticket->session) trace_keep(ticket, kind, name, start, 0);
}

static inline void trace_counter(const trace_ticket *ticket, const char *name, double value) {
  if (ticket->session) trace_keep(ticket, DSDK_TRACE_COUNTER, name, monotonic_ns(), value);
}
