/* Streams, and the queuing of work on them. */
#include <stdlib.h>

#include "internal.h"

/* A stream is at most twice this many calls behind the host, which bounds a plugin's queue. */
#define THROTTLE_CALLS 1024

/* ---- Queuing ------------------------------------------------------------------------------- */

static dsdk_status throttle(host_stream *stream, host_error *error) {
  host_resource *event;
  HOST_TRY(host_event_record(stream, &event, error));
  event = atomic_exchange(&stream->throttle, event);
  dsdk_status status = event_finish(event, HOST_FOR_EVER, error);
  host_drop(event);
  if (status == DSDK_OK) resources_poll(stream->device);
  return status;
}

static dsdk_status call_plugin(host_stream *stream, host_request *request, host_work *work,
                               host_error *error) {
  request->stream = stream->handle;
  request->sink.correlation_id = work->call << HOST_LABEL_BITS | work->label;
  dsdk_status status = device_call(stream->device, request, error);
  if (status != DSDK_OK) failures_refused(stream, work, status, error);
  return status;
}

static dsdk_status perform(host_stream *stream, host_request *request, host_work *work,
                           host_error *error) {
  failures_admit(stream, work, error);
  if (work->inherited) return DSDK_OK;
  work->call = stream->verified += HOST_MAX_STREAMS;
  return call_plugin(stream, request, work, error);
}

static dsdk_status enqueue(host_stream *stream, host_request *request, host_work *work,
                           host_error *error) {
  HOST_TRY(lock_for_calls(stream->device, &stream->lock, error));
  dsdk_status status = DSDK_OK;
  while (status == DSDK_OK) {
    work->call = stream->queued + HOST_MAX_STREAMS;
    bool is_due = work->call >= stream->throttled + THROTTLE_CALLS * HOST_MAX_STREAMS;
    host_stream *obstacle =
        is_due || stream->draining ? stream : failures_admit(stream, work, error);
    if (!obstacle) {
      if (work->inherited) break;
      status = call_plugin(stream, request, work, error);
      atomic_store_explicit(&stream->queued, work->call, memory_order_release);
      break;
    }
    if (!is_due && obstacle == stream && !isolates_failures(stream->device)) {
      status = stream_drain(stream, error);
      continue;
    }
    if (is_due) {
      stream->throttled = work->call;
    } else {
      work->waited |= obstacle->bit;
    }
    pthread_mutex_unlock(&stream->lock);
    status = is_due ? throttle(stream, error) : host_stream_finish(obstacle, HOST_FOR_EVER, error);
    pthread_mutex_lock(&stream->lock);
  }
  pthread_mutex_unlock(&stream->lock);
  return status;
}

dsdk_status stream_submit(host_stream *stream, host_request *request, host_work *work,
                          host_error *error) {
  host_device *device = stream->device;
  uint64_t start = is_profiled(device) ? host_now() : 0;
  work->thread = thread_number();
  dsdk_status status;
  for (bool retried = false;; retried = true) {
    status = (stream->bit ? enqueue : perform)(stream, request, work, error);
    if (status != DSDK_OUT_OF_MEMORY || error->queued || retried) break;
    HOST_TRY(release_cache_to_retry(device, error));
  }
  if (status != DSDK_OK || !start || work->inherited) return status;
  return profile_submitted(device, request, start, error);
}

/* Whether an event may pass on a failure that would cost later work, and is not that work's own. */
static bool may_halt(const host_resource *event) {
  host_stream *source = event_stream(event);
  if (isolates_failures(event->device)) return false;
  pthread_mutex_lock(&event->device->lock);
  bool result = source->checking > source->verified || source->thread != thread_number();
  pthread_mutex_unlock(&event->device->lock);
  return result;
}

dsdk_status host_order_after(host_stream *stream, host_resource *event, host_error *error) {
  if (!event) return DSDK_OK;
  if (event->device != stream->device) return event_finish(event, HOST_FOR_EVER, error);
  host_stream *source = event_stream(event);
  if (event->written > source->verified && may_halt(event)) {
    HOST_TRY(event_finish(event, HOST_FOR_EVER, error));
  }
  if (event->written > source->verified) {
    host_request request = {.name = CALL_ORDER_AFTER, .out = event->pointer};
    HOST_TRY(stream_submit(stream, &request, &(host_work){0}, error));
  }
  failures_follow(stream, event->written);
  return device_check(stream->device, error);
}

/* ---- The pool ------------------------------------------------------------------------------ */

dsdk_status stream_create(host_device *device, host_stream **result, host_error *error) {
  host_stream *stream = calloc(1, sizeof *stream);
  if (!stream) return host_fail(error, DSDK_OUT_OF_MEMORY, "no host memory is left");
  bool asynchronous = device->plugin->streams.create_stream != NULL;
  host_request request = {.name = CALL_CREATE_STREAM};
  dsdk_status status = asynchronous ? device_call(device, &request, error) : DSDK_OK;
  if (status != DSDK_OK) {
    free(stream);
    return status;
  }
  stream->device = device;
  stream->handle = request.stream;
  stream->owners = 1;
  lock_init(&stream->lock);

  pthread_mutex_lock(&device->lock);
  stream->index = device->stream_count;
  bool fits = stream->index < HOST_MAX_STREAMS;
  if (fits) {
    stream->bit = (uint64_t)asynchronous << stream->index;
    stream->queued = stream->verified = stream->index;
    device->streams[stream->index] = stream;
    device->stream_count++;
  }
  pthread_mutex_unlock(&device->lock);
  *result = stream;
  if (fits) return DSDK_OK;

  /* Another thread took the last place. */
  request.name = CALL_DESTROY_STREAM;
  device_call(device, &request, NULL);
  free(stream);
  return host_stream_acquire(device, result, error);
}

dsdk_status host_stream_acquire(host_device *device, host_stream **result, host_error *error) {
  HOST_TRY(device_check(device, error));
  pthread_mutex_lock(&device->lock);
  uint32_t count = device->stream_count;
  host_stream *best = device->streams[count - 1];
  for (uint32_t i = 1; i < count; i++) {
    if (device->streams[i]->owners < best->owners) best = device->streams[i];
  }
  bool reuse = best->owners == 0 || count == HOST_MAX_STREAMS || !best->bit;
  if (reuse) best->owners++;
  pthread_mutex_unlock(&device->lock);
  *result = best;
  return reuse ? DSDK_OK : stream_create(device, result, error);
}

/* ---- The current stream -------------------------------------------------------------------- */

typedef struct selection {
  host_stream *stream;
  struct selection *outer;
} selection;

static _Thread_local selection *selected;

host_stream *host_current_stream(host_device *device) {
  for (selection *s = selected; s; s = s->outer) {
    if (s->stream->device == device) return s->stream;
  }
  return device->streams[0];
}

bool host_push_stream(host_stream *stream) {
  selection *s = malloc(sizeof *s);
  if (!s) return false;
  *s = (selection){.stream = stream, .outer = selected};
  selected = s;
  return true;
}

void host_pop_stream(host_stream *stream) {
  selection **link = &selected;
  while (*link && (*link)->stream != stream) link = &(*link)->outer;
  selection *s = *link;
  if (s) *link = s->outer;
  free(s);
}
