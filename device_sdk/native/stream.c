/* Streams, events and waits. */
#include <stdlib.h>
#include <time.h>

#include "internal.h"

/* A stream is at most twice this many calls behind the host, which bounds a plugin's queue. */
#define THROTTLE_CALLS 1024
#define MILLISECOND UINT64_C(1000000)

/* ---- Waiting ------------------------------------------------------------------------------- */

static dsdk_status wait_from(uint64_t start, host_device *device, host_request *request,
                             uint64_t timeout_ns, host_error *error) {
  bool concurrent = device->plugin->core.threading == DSDK_THREADING_CONCURRENT;
  uint64_t slice = concurrent ? 20 * MILLISECOND : MILLISECOND;
  uint64_t elapsed = 0, asked = 0;
  for (;;) {
    request->amount = timeout_ns - elapsed < slice ? timeout_ns - elapsed : slice;
    dsdk_status status = device_call(device, request, error);
    if (status != DSDK_TIMEOUT || (elapsed = host_now() - start) >= timeout_ns) return status;
    if (request->name != CALL_DRAIN_STREAM && device->plugin->closing) {
      host_fail(error, DSDK_FAILED, "the plugin has been shut down");
      return HOST_INTERRUPTED;
    }
    if (elapsed - asked >= 15 * MILLISECOND) {
      asked = elapsed;
      if (error->interrupted && error->interrupted(error)) return HOST_INTERRUPTED;
    }
    /* A mutex is not fair: without a pause, no other thread would get its turn. */
    if (!concurrent) nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
  }
}

dsdk_status wait_in_slices(host_device *device, host_request *request, uint64_t timeout_ns,
                           host_error *error) {
  uint64_t start = host_now();
  dsdk_status status = wait_from(start, device, request, timeout_ns, error);
  if (is_profiled(device) && timeout_ns) {
    host_profile_span(device, HOST_RECORD_WAIT, HOST_LABEL_NONE, start);
  }
  return status;
}

dsdk_status host_stream_wait(host_stream *stream, uint64_t timeout_ns, host_error *error) {
  host_device *device = stream->device;
  dsdk_status status;
  if (stream->bit) {
    uint64_t epoch = resources_epoch(device);
    host_request request = {.name = CALL_WAIT_STREAM, .stream = stream->handle};
    status = wait_in_slices(device, &request, timeout_ns, error);
    if (has_finished(status)) resources_passed(stream, epoch);
  } else {
    status = device_check(device, error);
  }
  resources_sweep(device);
  return status;
}

dsdk_status host_event_record(host_stream *stream, host_resource **event, host_error *error) {
  *event = NULL;
  if (!stream->bit) return device_check(stream->device, error);
  resources_sweep(stream->device);
  dsdk_event *handle = NULL;
  host_request request = {.name = CALL_RECORD_EVENT, .stream = stream->handle, .out = &handle};
  HOST_TRY(device_call(stream->device, &request, error));
  host_resource fields = {.kind = HOST_EVENT, .pointer = handle, .bin = -1};
  return resource_adopt(stream->device, fields, event, error);
}

dsdk_status host_event_wait(host_resource *event, uint64_t timeout_ns, host_error *error) {
  if (!event) return DSDK_OK;
  host_request request = {.name = CALL_WAIT_EVENT, .out = event->pointer};
  return wait_in_slices(event->device, &request, timeout_ns, error);
}

/* Waits for an event of the host's own, and drops it. A failure of the work is not its concern. */
static dsdk_status outwait(host_resource *event, host_error *error) {
  dsdk_status status = host_event_wait(event, HOST_FOR_EVER, error);
  host_drop(event);
  return has_finished(status) ? DSDK_OK : status;
}

dsdk_status stream_settle(host_stream *stream, host_error *error) {
  uint64_t epoch = resources_epoch(stream->device);
  host_resource *event;
  HOST_TRY(host_event_record(stream, &event, error));
  HOST_TRY(outwait(event, error));
  resources_passed(stream, epoch);
  return DSDK_OK;
}

dsdk_status host_order_after(host_stream *stream, host_resource *event, host_error *error) {
  if (!event) return DSDK_OK;
  if (event->device != stream->device) return host_event_wait(event, HOST_FOR_EVER, error);
  host_request request = {.name = CALL_ORDER_AFTER, .out = event->pointer};
  return stream_submit(stream, &request, HOST_LABEL_NONE, error);
}

/* ---- Queuing ------------------------------------------------------------------------------- */

static dsdk_status throttle(host_stream *stream, host_error *error) {
  host_resource *event;
  HOST_TRY(host_event_record(stream, &event, error));
  HOST_TRY(outwait(atomic_exchange(&stream->throttle, event), error));
  resources_poll(stream->device);
  return DSDK_OK;
}

dsdk_status stream_submit(host_stream *stream, host_request *request, uint16_t label,
                          host_error *error) {
  uint64_t sequence = atomic_fetch_add_explicit(&stream->queued, 1, memory_order_relaxed) + 1;
  if (sequence % THROTTLE_CALLS == 0) HOST_TRY(throttle(stream, error));
  request->stream = stream->handle;
  request->sink.correlation_id = (sequence * HOST_MAX_STREAMS + stream->index) << 16 | label;
  if (is_profiled(stream->device)) return profile_submit(stream->device, request, error);
  return call_with_retry(stream->device, request, error);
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

  pthread_mutex_lock(&device->lock);
  stream->index = device->stream_count;
  bool fits = stream->index < HOST_MAX_STREAMS;
  if (fits) {
    stream->bit = (uint64_t)asynchronous << stream->index;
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
