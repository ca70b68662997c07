/* A stream's lock may be held while an event's or the failure list's is taken, never the reverse.
 */
#include "runtime/stream.h"

#include "runtime/host.h"
#include "runtime/plugin.h"
#include "runtime/thread.h"

typedef struct {
  dsdk_status status;
  uint64_t correlation_id;
  char text[200];
} outcome;

typedef struct task {
  struct task *next;
  dsdk_event *event; /* the event to complete; else `run` is called */
  task_function *run;
  uint64_t correlation_id;
  max_align_t arguments[];
} task;

typedef struct listed_failure {
  struct listed_failure *next;
  outcome result;
} listed_failure;

struct dsdk_stream {
  const dsdk_host *host;
  failure_list *failures;
  pthread_t worker;
  monitor monitor;
  task *first, *last;
  _Atomic uint64_t queued; /* tasks ever queued; atomic so that the idle worker can poll it */
  uint64_t finished;
  uint64_t wake_at; /* the lowest value of `finished` that a sleeping caller waits for */
  bool stopping;
  outcome failure; /* the first since wait_stream last reported one */
};

struct dsdk_event {
  const dsdk_host *host;
  monitor monitor;
  int references; /* the host's, and one for each queued task that names the event */
  bool complete;
  outcome failure;
};

/* ---- Failures ------------------------------------------------------------------------------ */

static void run_task(task_function *run, void *arguments, uint64_t id, outcome *result) {
  dsdk_sink sink = {.size = sizeof sink,
                    .capacity = sizeof result->text,
                    .text = result->text,
                    .correlation_id = id};
  result->status = run(arguments, &sink);
  result->correlation_id = sink.correlation_id;
}

static task_function follow_event;

/* The stream is locked. A failure that came through an event is listed where it happened. */
static void keep_failure(dsdk_stream *stream, task_function *run, const outcome *result) {
  if (result->status == DSDK_OK) return;
  if (stream->failure.status == DSDK_OK) stream->failure = *result;
  if (run == follow_event) return;
  failure_list *list = stream->failures;
  listed_failure *entry = host_allocate(stream->host, sizeof *entry);
  pthread_mutex_lock(&list->lock);
  if (entry) {
    entry->result = *result;
    *list->end = entry;
    list->end = &entry->next;
  }
  list->incomplete |= !entry;
  pthread_mutex_unlock(&list->lock);
}

static dsdk_status report(const outcome *result, dsdk_sink *sink) {
  if (result->status == DSDK_OK) return DSDK_OK;
  sink->correlation_id = result->correlation_id;
  return dsdk_fail(sink, result->status, "%s", result->text);
}

static dsdk_status next_failure(dsdk_device *device, dsdk_sink *sink) {
  failure_list *list = &device->failures;
  pthread_mutex_lock(&list->lock);
  listed_failure *entry = list->first;
  if (entry && !(list->first = entry->next)) list->end = &list->first;
  bool incomplete = list->incomplete;
  list->incomplete &= entry != NULL;
  pthread_mutex_unlock(&list->lock);
  if (!entry) return incomplete ? out_of_host_memory(sink) : DSDK_OK;
  dsdk_status status = report(&entry->result, sink);
  host_free(device->host, entry);
  return status;
}

void failures_init(failure_list *list) {
  *list = (failure_list){.lock = PTHREAD_MUTEX_INITIALIZER, .end = &list->first};
}

void failures_destroy(dsdk_device *device) {
  for (listed_failure *next, *entry = device->failures.first; entry; entry = next) {
    next = entry->next;
    host_free(device->host, entry);
  }
  pthread_mutex_destroy(&device->failures.lock);
}

/* ---- The life of an event ------------------------------------------------------------------ */

static void unlock_and_release(dsdk_event *event) {
  bool last = --event->references == 0;
  monitor_unlock(&event->monitor);
  if (!last) return;
  monitor_destroy(&event->monitor);
  host_free(event->host, event);
}

static void complete_and_release(dsdk_event *event, const outcome *failure) {
  monitor_lock(&event->monitor);
  event->complete = true;
  event->failure = *failure;
  monitor_wake_all(&event->monitor);
  unlock_and_release(event);
}

/* The event is locked. */
static dsdk_status await_event(dsdk_event *event, deadline limit, dsdk_sink *sink) {
  while (!event->complete && monitor_wait(&event->monitor, limit)) continue;
  return event->complete ? report(&event->failure, sink) : DSDK_TIMEOUT;
}

/* ---- The queue ----------------------------------------------------------------------------- */

/* The stream is locked. */
static bool is_idle(const dsdk_stream *stream) { return stream->finished == stream->queued; }

/* The stream is locked on entry, and unlocked on return. */
static void enqueue_and_unlock(dsdk_stream *stream, task *entry) {
  bool was_idle = is_idle(stream);
  *(stream->first ? &stream->last->next : &stream->first) = entry;
  stream->last = entry;
  stream->queued++;
  monitor_unlock(&stream->monitor);
  if (was_idle) monitor_wake_all(&stream->monitor);
}

/* The stream is locked on entry and on return. NULL once the stream is being destroyed. */
static task *dequeue(dsdk_stream *stream) {
  if (!stream->first && !stream->stopping) {
    uint64_t queued = stream->queued;
    monitor_unlock(&stream->monitor);
    spin_until_changed(&stream->queued, queued);
    monitor_lock(&stream->monitor);
  }
  while (!stream->first && !stream->stopping) monitor_wait(&stream->monitor, NEVER);
  task *entry = stream->first;
  if (entry) stream->first = entry->next;
  return entry;
}

static void *worker_main(void *argument) {
  dsdk_stream *stream = argument;
  monitor_lock(&stream->monitor);
  for (task *entry; (entry = dequeue(stream));) {
    if (entry->event) {
      complete_and_release(entry->event, &stream->failure);
    } else {
      outcome result;
      monitor_unlock(&stream->monitor);
      run_task(entry->run, entry->arguments, entry->correlation_id, &result);
      monitor_lock(&stream->monitor);
      keep_failure(stream, entry->run, &result);
    }
    host_free(stream->host, entry);
    if (++stream->finished >= stream->wake_at) {
      stream->wake_at = UINT64_MAX;
      monitor_wake_all(&stream->monitor);
    }
  }
  monitor_unlock(&stream->monitor);
  return NULL;
}

/* NULL if the host is out of memory. */
static task *create_task(dsdk_stream *stream, task_function *run, const void *arguments,
                         size_t size, uint64_t correlation_id) {
  task *entry = host_allocate(stream->host, sizeof *entry + size);
  if (!entry) return NULL;
  entry->run = run;
  entry->correlation_id = correlation_id;
  memcpy(entry->arguments, arguments, size);
  return entry;
}

dsdk_status stream_submit(dsdk_stream *stream, task_function *run, void *arguments, size_t size,
                          int64_t cost, dsdk_sink *sink) {
  monitor_lock(&stream->monitor);
  if (cost <= SMALL_COST && is_idle(stream)) {
    /* Under the lock, so that another thread's work on this stream cannot overlap it. */
    outcome result;
    run_task(run, arguments, sink->correlation_id, &result);
    keep_failure(stream, run, &result);
    monitor_unlock(&stream->monitor);
    return DSDK_OK;
  }
  task *entry = create_task(stream, run, arguments, size, sink->correlation_id);
  if (!entry) {
    monitor_unlock(&stream->monitor);
    return out_of_host_memory(sink);
  }
  enqueue_and_unlock(stream, entry);
  return DSDK_OK;
}

dsdk_status stream_submit_waiting(dsdk_stream *stream, bool (*attempt)(void *arguments),
                                  task_function *run, void *arguments, size_t size,
                                  dsdk_sink *sink) {
  /* Made first, because work that has begun cannot be refused. */
  task *entry = create_task(stream, run, arguments, size, sink->correlation_id);
  if (!entry) return out_of_host_memory(sink);
  monitor_lock(&stream->monitor);
  if (attempt && is_idle(stream) && attempt(entry->arguments)) {
    monitor_unlock(&stream->monitor);
    host_free(stream->host, entry);
  } else {
    enqueue_and_unlock(stream, entry);
  }
  return DSDK_OK;
}

/* ---- The extension ------------------------------------------------------------------------- */

static dsdk_status create_stream(dsdk_device *device, dsdk_stream **stream, dsdk_sink *sink) {
  dsdk_stream *self = host_allocate(device->host, sizeof *self);
  if (!self) return out_of_host_memory(sink);
  self->host = device->host;
  self->failures = &device->failures;
  self->wake_at = UINT64_MAX;
  monitor_init(&self->monitor);
  dsdk_status status = thread_start(&self->worker, "cpu-stream", worker_main, self, sink);
  if (status != DSDK_OK) {
    monitor_destroy(&self->monitor);
    host_free(device->host, self);
    return status;
  }
  *stream = self;
  return DSDK_OK;
}

static void destroy_stream(dsdk_device *device, dsdk_stream *stream) {
  monitor_lock(&stream->monitor);
  stream->stopping = true;
  monitor_wake_all(&stream->monitor);
  monitor_unlock(&stream->monitor);
  pthread_join(stream->worker, NULL);
  monitor_destroy(&stream->monitor);
  host_free(device->host, stream);
}

/* Waits sleep without spinning, because the work needs every CPU. */
static dsdk_status wait_stream(dsdk_device *device, dsdk_stream *stream, uint64_t timeout_ns,
                               dsdk_sink *sink) {
  monitor_lock(&stream->monitor);
  uint64_t target = stream->queued;
  deadline limit = is_idle(stream) ? 0 : deadline_after(timeout_ns);
  while (stream->finished < target) {
    if (target < stream->wake_at) stream->wake_at = target;
    if (!monitor_wait(&stream->monitor, limit)) break;
  }
  dsdk_status status = DSDK_TIMEOUT;
  if (stream->finished >= target) {
    status = report(&stream->failure, sink);
    stream->failure.status = DSDK_OK;
  }
  monitor_unlock(&stream->monitor);
  return status;
}

static dsdk_status record_event(dsdk_device *device, dsdk_stream *stream, dsdk_event **event,
                                dsdk_sink *sink) {
  dsdk_event *self = host_allocate(device->host, sizeof *self);
  task *entry = host_allocate(device->host, sizeof *entry);
  if (!self || !entry) {
    host_free(device->host, self);
    host_free(device->host, entry);
    return out_of_host_memory(sink);
  }
  self->host = device->host;
  self->references = 2;
  monitor_init(&self->monitor);
  entry->event = *event = self;

  monitor_lock(&stream->monitor);
  if (is_idle(stream)) {
    complete_and_release(self, &stream->failure);
    monitor_unlock(&stream->monitor);
    host_free(device->host, entry);
  } else {
    enqueue_and_unlock(stream, entry);
  }
  return DSDK_OK;
}

static void destroy_event(dsdk_device *device, dsdk_event *event) {
  monitor_lock(&event->monitor);
  unlock_and_release(event);
}

static dsdk_status wait_event(dsdk_device *device, dsdk_event *event, uint64_t timeout_ns,
                              dsdk_sink *sink) {
  monitor_lock(&event->monitor);
  dsdk_status status = await_event(event, deadline_after(timeout_ns), sink);
  monitor_unlock(&event->monitor);
  return status;
}

static dsdk_status follow_event(void *arguments, dsdk_sink *sink) {
  dsdk_event *event = *(dsdk_event **)arguments;
  monitor_lock(&event->monitor);
  dsdk_status status = await_event(event, NEVER, sink);
  unlock_and_release(event);
  return status;
}

static dsdk_status order_after(dsdk_device *device, dsdk_stream *stream, dsdk_event *event,
                               dsdk_sink *sink) {
  monitor_lock(&event->monitor);
  event->references++;
  int64_t cost = event->complete ? 0 : INT64_MAX; /* only the worker may block */
  monitor_unlock(&event->monitor);
  dsdk_status status = stream_submit(stream, follow_event, &event, sizeof event, cost, sink);
  if (status != DSDK_OK) destroy_event(device, event);
  return status;
}

const dsdk_stream_table stream_table = {
    .size = sizeof(dsdk_stream_table),
    .create_stream = create_stream,
    .destroy_stream = destroy_stream,
    .wait_stream = wait_stream,
    .record_event = record_event,
    .destroy_event = destroy_event,
    .wait_event = wait_event,
    .order_after = order_after,
    .next_failure = next_failure,
};
