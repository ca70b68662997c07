#include "runtime/trace.h"

#include "runtime/host.h"
#include "runtime/plugin.h"

#define FIRST_ROOM 256

void tracer_init(tracer *self, const dsdk_host *host) {
  self->host = host;
  pthread_mutex_init(&self->lock, NULL);
}

void tracer_destroy(tracer *self) {
  host_free(self->host, self->records);
  pthread_mutex_destroy(&self->lock);
}

/* Whether one more record fits. The tracer is locked. */
static bool make_room(tracer *self) {
  if (self->count >= self->capacity) return false;
  if (self->count < self->room) return true;
  uint64_t room = self->room ? 2 * self->room : FIRST_ROOM;
  if (room > self->capacity) room = self->capacity;
  dsdk_trace_record *records = host_allocate(self->host, room * sizeof *records);
  if (!records) return false;
  if (self->count > 0) memcpy(records, self->records, self->count * sizeof *records);
  host_free(self->host, self->records);
  self->records = records;
  self->room = room;
  return true;
}

void trace_keep(const trace_ticket *ticket, uint32_t kind, const char *name, uint64_t start,
                double value) {
  dsdk_trace_record record = {.size = sizeof record,
                              .kind = kind,
                              .name = name,
                              .correlation_id = ticket->correlation_id,
                              .start = start,
                              .end = kind == DSDK_TRACE_COUNTER ? start : monotonic_ns(),
                              .value = value};
  tracer *self = ticket->tracer;
  pthread_mutex_lock(&self->lock);
  if (ticket->session == self->session) { /* else a later start has forgotten this work */
    if (make_room(self)) {
      self->records[self->count++] = record;
    } else {
      self->dropped++;
    }
  }
  pthread_mutex_unlock(&self->lock);
}

/* ---- The extension ------------------------------------------------------------------------- */

static dsdk_status start(dsdk_device *device, uint64_t capacity, dsdk_sink *sink) {
  tracer *self = &device->tracer;
  pthread_mutex_lock(&self->lock);
  self->capacity = capacity;
  self->count = self->dropped = 0;
  self->open_session = ++self->session;
  pthread_mutex_unlock(&self->lock);
  return DSDK_OK;
}

static dsdk_status stop(dsdk_device *device, dsdk_sink *sink) {
  device->tracer.open_session = 0;
  return DSDK_OK;
}

/* Takes the records away first, so that running work never waits for the collector. */
static dsdk_status collect(dsdk_device *device, const dsdk_collector *collector, uint64_t *dropped,
                           dsdk_sink *sink) {
  tracer *self = &device->tracer;
  pthread_mutex_lock(&self->lock);
  dsdk_trace_record *records = self->records;
  uint64_t count = self->count;
  *dropped = self->dropped;
  self->records = NULL;
  self->count = self->room = self->dropped = 0;
  pthread_mutex_unlock(&self->lock);

  for (uint64_t i = 0; i < count; i++) collector->record(collector->context, &records[i]);
  host_free(self->host, records);
  return DSDK_OK;
}

static dsdk_status read_clock(dsdk_device *device, uint64_t *ticks, dsdk_sink *sink) {
  *ticks = monotonic_ns();
  return DSDK_OK;
}

const dsdk_profiler_table profiler_table = {
    .size = sizeof(dsdk_profiler_table),
    .start = start,
    .stop = stop,
    .collect = collect,
    .read_clock = read_clock,
};
