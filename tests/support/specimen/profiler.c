/* The profiler. Its clock is not the host's: it runs at 19.2 MHz from a far origin. */
#include "specimen.h"

struct entry {
  struct entry *older;
  dsdk_trace_record record;
};

static pthread_mutex_t trace_lock = PTHREAD_MUTEX_INITIALIZER;

uint64_t ticks_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (5ull << 61) + (uint64_t)now.tv_sec * 19200000 + (uint64_t)now.tv_nsec * 12 / 625;
}

uint64_t trace_session(dsdk_device *device) {
  pthread_mutex_lock(&trace_lock);
  uint64_t session = device->trace.recording ? device->trace.session : 0;
  pthread_mutex_unlock(&trace_lock);
  return session;
}

static void keep(dsdk_device *device, dsdk_trace_record record) {
  trace *t = &device->trace;
  if (t->waiting >= t->room) {
    t->lost++;
    return;
  }
  struct entry *added = device->host->allocate(device->host->context, sizeof *added, 8);
  *added = (struct entry){t->entries, record};
  t->entries = added;
  t->waiting++;
}

void trace_work(dsdk_device *device, uint64_t session, work function, uint64_t id, uint64_t began) {
  dsdk_trace_record record = {.size = sizeof record, .correlation_id = id};
  record.kind = function == run_move ? DSDK_TRACE_COPY : DSDK_TRACE_KERNEL;
  record.start = began;
  record.end = ticks_now();
  pthread_mutex_lock(&trace_lock);
  if (session && session == device->trace.session) keep(device, record);
  pthread_mutex_unlock(&trace_lock);
}

static uint64_t drain(dsdk_device *device, const dsdk_collector *collector) {
  pthread_mutex_lock(&trace_lock);
  trace taken = device->trace;
  device->trace.entries = NULL;
  device->trace.waiting = 0;
  device->trace.lost = 0;
  pthread_mutex_unlock(&trace_lock);
  for (struct entry *e = taken.entries, *older; e; e = older) {
    if (collector) collector->record(collector->context, &e->record);
    older = e->older;
    device->host->deallocate(device->host->context, e);
  }
  return taken.lost;
}

void trace_forget(dsdk_device *device) { drain(device, NULL); }

static dsdk_status start_trace(dsdk_device *device, uint64_t capacity, dsdk_sink *sink) {
  trace_forget(device);
  pthread_mutex_lock(&trace_lock);
  device->trace.session++;
  device->trace.recording = true;
  device->trace.room = capacity;
  pthread_mutex_unlock(&trace_lock);
  return DSDK_OK;
}

static dsdk_status stop_trace(dsdk_device *device, dsdk_sink *sink) {
  pthread_mutex_lock(&trace_lock);
  device->trace.recording = false;
  pthread_mutex_unlock(&trace_lock);
  return DSDK_OK;
}

static dsdk_status collect(dsdk_device *device, const dsdk_collector *collector, uint64_t *dropped,
                           dsdk_sink *sink) {
  *dropped = drain(device, collector);
  return DSDK_OK;
}

static dsdk_status read_clock(dsdk_device *device, uint64_t *ticks, dsdk_sink *sink) {
  *ticks = ticks_now();
  return DSDK_OK;
}

const dsdk_profiler_table profiler_table = {
    .size = sizeof profiler_table,
    .start = start_trace,
    .stop = stop_trace,
    .collect = collect,
    .read_clock = read_clock,
};
