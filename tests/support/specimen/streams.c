/* A thread for each stream. One lock guards all queues and events. */
#include "specimen.h"

typedef struct {
  dsdk_status status;
  uint64_t id;
} failure;

typedef struct task {
  struct task *next;
  work function;
  uint64_t id, session;
  dsdk_event *signals, *awaits;
  max_align_t arguments[];
} task;

struct dsdk_stream {
  dsdk_device *device;
  pthread_t thread;
  task *first, **end;
  uint64_t queued, finished;
  failure failed;
  bool stop;
};

struct dsdk_event {
  int references;
  uint64_t complete;
  failure failed;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static void unreference(dsdk_event *event) {
  if (event && --event->references == 0) free(event);
}

static void *serve(void *argument) {
  dsdk_stream *stream = argument;
  pthread_mutex_lock(&lock);
  while (!stream->stop) {
    task *t = stream->first;
    if (!t || (t->awaits && !t->awaits->complete)) {
      pthread_cond_wait(&changed, &lock);
      continue;
    }
    if (!(stream->first = t->next)) stream->end = &stream->first;
    pthread_mutex_unlock(&lock);
    uint64_t began = ticks_now();
    failure outcome = {t->function ? t->function(t->arguments) : DSDK_OK, t->id};
    trace_work(stream->device, t->session, t->function, t->id, began);
    pthread_mutex_lock(&lock);
    if (t->awaits) outcome = t->awaits->failed;
    if (!stream->failed.status) stream->failed = outcome;
    if (t->signals) {
      t->signals->failed = stream->failed;
      t->signals->complete = 1;
    }
    unreference(t->signals);
    unreference(t->awaits);
    free(t);
    stream->finished++;
    pthread_cond_broadcast(&changed);
  }
  pthread_mutex_unlock(&lock);
  return NULL;
}

static dsdk_status push(dsdk_stream *stream, task head, const void *arguments, size_t size) {
  task *t = malloc(sizeof *t + size);
  *t = head;
  if (size) memcpy(t->arguments, arguments, size);
  pthread_mutex_lock(&lock);
  if (t->awaits) t->awaits->references++;
  *stream->end = t;
  stream->end = &t->next;
  stream->queued++;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
  return DSDK_OK;
}

dsdk_status enqueue(dsdk_stream *stream, work function, const void *arguments, size_t size,
                    dsdk_sink *sink) {
  task head = {.function = function, .id = sink->correlation_id};
  head.session = trace_session(stream->device);
  return push(stream, head, arguments, size);
}

/* With the lock held. */
static bool reach(const uint64_t *counter, uint64_t goal, uint64_t timeout_ns) {
  struct timespec end;
  clock_gettime(CLOCK_REALTIME, &end);
  end.tv_sec += (time_t)((end.tv_nsec + timeout_ns) / 1000000000);
  end.tv_nsec = (long)((end.tv_nsec + timeout_ns) % 1000000000);
  while (*counter < goal && timeout_ns && !pthread_cond_timedwait(&changed, &lock, &end)) continue;
  return *counter >= goal;
}

static dsdk_status report(bool done, failure failed, dsdk_sink *sink) {
  if (!done || !failed.status) return done ? DSDK_OK : DSDK_TIMEOUT;
  sink->correlation_id = failed.id;
  return dsdk_fail(sink, failed.status, "an index is out of range");
}

static dsdk_status create_stream(dsdk_device *device, dsdk_stream **stream, dsdk_sink *sink) {
  *stream = device->host->allocate(device->host->context, sizeof **stream, 8);
  **stream = (dsdk_stream){.device = device, .end = &(*stream)->first};
  pthread_create(&(*stream)->thread, NULL, serve, *stream);
  return DSDK_OK;
}

static void destroy_stream(dsdk_device *device, dsdk_stream *stream) {
  pthread_mutex_lock(&lock);
  stream->stop = true;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
  pthread_join(stream->thread, NULL);
  device->host->deallocate(device->host->context, stream);
}

static dsdk_status wait_stream(dsdk_device *device, dsdk_stream *stream, uint64_t timeout_ns,
                               dsdk_sink *sink) {
  pthread_mutex_lock(&lock);
  bool done = reach(&stream->finished, stream->queued, timeout_ns);
  failure failed = stream->failed;
  if (done) stream->failed.status = DSDK_OK;
  pthread_mutex_unlock(&lock);
  return report(done, failed, sink);
}

static dsdk_status record_event(dsdk_device *device, dsdk_stream *stream, dsdk_event **event,
                                dsdk_sink *sink) {
  *event = malloc(sizeof **event);
  **event = (dsdk_event){.references = 2};
  return push(stream, (task){.signals = *event}, NULL, 0);
}

static void destroy_event(dsdk_device *device, dsdk_event *event) {
  pthread_mutex_lock(&lock);
  unreference(event);
  pthread_mutex_unlock(&lock);
}

static dsdk_status wait_event(dsdk_device *device, dsdk_event *event, uint64_t timeout_ns,
                              dsdk_sink *sink) {
  pthread_mutex_lock(&lock);
  bool done = reach(&event->complete, 1, timeout_ns);
  failure failed = event->failed;
  pthread_mutex_unlock(&lock);
  return report(done, failed, sink);
}

static dsdk_status order_after(dsdk_device *device, dsdk_stream *stream, dsdk_event *event,
                               dsdk_sink *sink) {
  return push(stream, (task){.awaits = event}, NULL, 0);
}

const dsdk_stream_table stream_table = {
    .size = sizeof stream_table,
    .create_stream = create_stream,
    .destroy_stream = destroy_stream,
    .wait_stream = wait_stream,
    .record_event = record_event,
    .destroy_event = destroy_event,
    .wait_event = wait_event,
    .order_after = order_after,
};
