/* Waits and events. Every wait that sees work finish also learns how that work ended, and raises
 * nothing for it: what the caller is told comes from failures.c. */
#include <time.h>

#include "internal.h"

#define MILLISECOND UINT64_C(1000000)

/* ---- Slices -------------------------------------------------------------------------------- */

static bool is_concurrent(const host_device *device) {
  return device->plugin->core.threading == DSDK_THREADING_CONCURRENT;
}

static uint64_t slice_of(const host_device *device) {
  return is_concurrent(device) ? 20 * MILLISECOND : MILLISECOND;
}

/* One wait of a caller, which may take several calls into the plugin. */
typedef struct {
  host_device *device;
  uint64_t timeout_ns, start, elapsed, asked;
  bool at_exit;
  host_error *error;
} waiting;

static waiting begin(host_device *device, uint64_t timeout_ns, host_error *error) {
  return (waiting){.device = device, .timeout_ns = timeout_ns, .start = host_now(), .error = error};
}

static dsdk_status end(const waiting *w, dsdk_status status) {
  if (is_profiled(w->device) && w->timeout_ns) {
    host_profile_span(w->device, HOST_RECORD_WAIT, HOST_LABEL_NONE, w->start);
  }
  return status;
}

static dsdk_status one_slice(const waiting *w, host_request *request) {
  uint64_t left = w->timeout_ns - w->elapsed, slice = slice_of(w->device);
  request->amount = left < slice ? left : slice;
  request->sink.correlation_id = 0;
  return device_call(w->device, request, w->error);
}

/* Between slices, with no lock held: a signal handler may use the device. DSDK_OK to go on. */
static dsdk_status pause_wait(waiting *w, bool others_wait) {
  uint64_t elapsed = host_now() - w->start;
  if (elapsed >= w->timeout_ns) return DSDK_TIMEOUT;
  w->elapsed = elapsed;
  if (!w->at_exit && w->device->plugin->closing) {
    host_fail(w->error, DSDK_FAILED, "the plugin has been shut down");
    return HOST_INTERRUPTED;
  }
  if (elapsed - w->asked >= 15 * MILLISECOND) {
    w->asked = elapsed;
    if (w->error->interrupted && w->error->interrupted(w->error)) return HOST_INTERRUPTED;
  }
  /* A mutex is not fair: without a pause, no other thread would get its turn. */
  if (others_wait) nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
  return DSDK_OK;
}

static dsdk_status in_slices(waiting *w, host_request *request) {
  for (;;) {
    dsdk_status status = one_slice(w, request);
    if (status != DSDK_TIMEOUT) return status;
    HOST_TRY(pause_wait(w, !is_concurrent(w->device)));
  }
}

/* ---- A plugin that lists its failures ------------------------------------------------------ */

static dsdk_status collect_failures(host_device *device, host_error *error) {
  host_ledger *ledger = &device->ledger;
  if (!ledger->clearing && ledger->collected == ledger->alarms) return DSDK_OK;
  HOST_TRY(lock_for_calls(device, &ledger->collecting, error));
  uint64_t alarms = ledger->alarms;
  dsdk_status status;
  for (;;) {
    host_request request = {.name = CALL_NEXT_FAILURE};
    status = device_call(device, &request, error);
    if (status == DSDK_OK || status == DSDK_DEVICE_LOST) break;
    uint64_t id = request.sink.correlation_id;
    /* If the call itself went wrong, it may have taken any failure with it. */
    failures_learn(device, id, has_finished(status) ? status : DSDK_FAILED, error);
    if (!failures_names_call(device, id)) break;
  }
  if (status == DSDK_OK) ledger->collected = alarms;
  pthread_mutex_unlock(&ledger->collecting);
  return status;
}

/* After a wait for the calls up to `call`. A failure that names no call is the wait's own. */
static dsdk_status conclude(host_stream *stream, uint64_t call, const host_request *request,
                            dsdk_status status, host_error *error) {
  host_device *device = stream->device;
  if (status != DSDK_OK &&
      !(has_finished(status) && failures_names_call(device, request->sink.correlation_id))) {
    return status;
  }
  HOST_TRY(collect_failures(device, error));
  failures_verified(stream, call);
  return DSDK_OK;
}

/* One slice of wait_stream. Until it has raised the alarm for a failure that it cleared, other
 * threads cannot rely on a wait that reports none. */
static dsdk_status try_stream(waiting *w, host_stream *stream) {
  host_ledger *ledger = &w->device->ledger;
  uint64_t call = stream->queued;
  host_request request = {.name = CALL_WAIT_STREAM, .stream = stream->handle};
  ledger->clearing++;
  dsdk_status status = one_slice(w, &request);
  if (status != DSDK_OK && status != DSDK_TIMEOUT) ledger->alarms++;
  ledger->clearing--;
  return conclude(stream, call, &request, status, w->error);
}

/* ---- A plugin that reports only a stream's first failure ----------------------------------- */

/* The stream's lock is held on entry and on return, and keeps work from being queued while
 * wait_stream may clear a failure. So the host knows exactly what stood behind that. */
static dsdk_status drain(waiting *w, host_stream *stream) {
  host_request request = {.name = CALL_WAIT_STREAM, .stream = stream->handle};
  dsdk_status status;
  while ((status = one_slice(w, &request)) == DSDK_TIMEOUT) {
    stream->draining |= w->timeout_ns == HOST_FOR_EVER;
    pthread_mutex_unlock(&stream->lock);
    status = pause_wait(w, true);
    pthread_mutex_lock(&stream->lock);
    HOST_TRY(status);
  }
  if (!has_finished(status)) return status;
  uint64_t id = request.sink.correlation_id;
  if (status != DSDK_OK) {
    stream->cleared = stream->queued;
    if (!failures_learn_halt(stream, id, status, w->error)) return status;
  }
  stream->draining = false;
  failures_verified(stream, stream->queued);
  /* A failure that names no call may be the wait's own, and is not kept for later. */
  if (status == DSDK_OK || failures_names_call(w->device, id)) return DSDK_OK;
  return failures_report(stream, HOST_THIS_THREAD, w->error);
}

dsdk_status stream_drain(host_stream *stream, host_error *error) {
  waiting w = begin(stream->device, HOST_FOR_EVER, error);
  return end(&w, drain(&w, stream));
}

static dsdk_status lock_and_drain(waiting *w, host_stream *stream) {
  HOST_TRY(lock_for_calls(w->device, &stream->lock, w->error));
  dsdk_status status = drain(w, stream);
  pthread_mutex_unlock(&stream->lock);
  return status;
}

/* ---- Events -------------------------------------------------------------------------------- */

dsdk_status fence_record(host_stream *stream, host_resource **event, host_error *error) {
  *event = NULL;
  if (!stream->bit) return device_check(stream->device, error);
  dsdk_event *handle = NULL;
  host_resource fields = {
      .kind = HOST_EVENT, .bin = -1, .written = stream->queued, .thread = thread_number()};
  host_request request = {.name = CALL_RECORD_EVENT, .stream = stream->handle, .out = &handle};
  HOST_TRY(device_call(stream->device, &request, error));
  fields.pointer = handle;
  return resource_adopt(stream->device, fields, event, error);
}

dsdk_status fence_wait(host_resource *event, uint64_t timeout_ns, host_error *error) {
  if (!event) return DSDK_OK;
  waiting w = begin(event->device, timeout_ns, error);
  host_request request = {.name = CALL_WAIT_EVENT, .out = event->pointer};
  dsdk_status status = end(&w, in_slices(&w, &request));
  return has_finished(status) ? DSDK_OK : status;
}

dsdk_status host_event_record(host_stream *stream, host_resource **event, host_error *error) {
  *event = NULL;
  if (!stream->bit) return device_check(stream->device, error);
  resources_sweep(stream->device);
  HOST_TRY(lock_for_calls(stream->device, &stream->lock, error));
  dsdk_status status = fence_record(stream, event, error);
  pthread_mutex_unlock(&stream->lock);
  if (status == DSDK_OK) failures_mark_event(*event);
  return status;
}

static dsdk_status finish_event(waiting *w, host_resource *event) {
  host_stream *stream = event_stream(event);
  host_request request = {.name = CALL_WAIT_EVENT, .out = event->pointer};
  dsdk_status status = in_slices(w, &request);
  if (isolates_failures(w->device)) {
    if (status != DSDK_OK && has_finished(status)) w->device->ledger.alarms++;
    HOST_TRY(conclude(stream, event->written, &request, status, w->error));
    if (status == DSDK_OK) return DSDK_OK;
    waiting query = begin(w->device, 0, w->error); /* which clears the stream, if it is idle */
    status = try_stream(&query, stream);
    return status == DSDK_TIMEOUT ? DSDK_OK : status;
  }
  if (status == DSDK_OK) failures_verified(stream, event->written);
  if (status == DSDK_OK || !has_finished(status)) return status;
  host_error own = *w->error;
  if (event->written > stream->verified) HOST_TRY(lock_and_drain(w, stream));
  if (stream->cleared >= event->written) return DSDK_OK;
  *w->error = own; /* the stream knows of no failure, so the wait itself went wrong */
  return status;
}

dsdk_status event_finish(host_resource *event, uint64_t timeout_ns, host_error *error) {
  if (!event) return DSDK_OK;
  waiting w = begin(event->device, timeout_ns, error);
  return end(&w, finish_event(&w, event));
}

dsdk_status host_event_wait(host_resource *event, uint64_t timeout_ns, host_error *error) {
  HOST_TRY(event_finish(event, timeout_ns, error));
  return event ? failures_check(event, 0, 1, error) : DSDK_OK;
}

/* ---- Streams ------------------------------------------------------------------------------- */

static dsdk_status finish_stream(waiting *w, host_stream *stream) {
  if (!isolates_failures(w->device)) return lock_and_drain(w, stream);
  dsdk_status status = try_stream(w, stream);
  if (status != DSDK_TIMEOUT) return status;
  HOST_TRY(pause_wait(w, !is_concurrent(w->device)));
  /* Each slice of wait_stream would also wait for what other threads have queued since. */
  host_resource *event;
  HOST_TRY(host_event_record(stream, &event, w->error));
  status = finish_event(w, event);
  host_drop(event);
  return status;
}

dsdk_status host_stream_finish(host_stream *stream, uint64_t timeout_ns, host_error *error) {
  host_device *device = stream->device;
  dsdk_status status;
  if (stream->bit) {
    uint64_t epoch = resources_epoch(device);
    waiting w = begin(device, timeout_ns, error);
    status = end(&w, finish_stream(&w, stream));
    if (status == DSDK_OK) resources_passed(stream, epoch);
  } else {
    status = device_check(device, error);
  }
  resources_sweep(device);
  return status;
}

dsdk_status host_stream_wait(host_stream *stream, uint64_t timeout_ns, host_error *error) {
  HOST_TRY(host_stream_finish(stream, timeout_ns, error));
  return failures_report(stream, HOST_THIS_THREAD, error);
}

dsdk_status stream_settle(host_stream *stream, host_error *error) {
  uint64_t epoch = resources_epoch(stream->device);
  host_resource *fence;
  HOST_TRY(fence_record(stream, &fence, error));
  dsdk_status status = fence_wait(fence, HOST_FOR_EVER, error);
  host_drop(fence);
  if (status == DSDK_OK) resources_passed(stream, epoch);
  return status;
}

dsdk_status stream_close(host_stream *stream, uint64_t timeout_ns, host_error *error) {
  host_device *device = stream->device;
  waiting w = begin(device, timeout_ns, error);
  w.at_exit = true;
  host_request request = {.name = CALL_DRAIN_STREAM, .stream = stream->handle};
  dsdk_status status = in_slices(&w, &request);
  if (isolates_failures(device)) {
    device->ledger.alarms += status != DSDK_OK;
    status = conclude(stream, stream->queued, &request, status, error);
  }
  return status == DSDK_OK ? failures_report(stream, HOST_ANY_THREAD, error) : status;
}

dsdk_status host_await(host_resource *block, uint64_t offset, uint64_t bytes, host_error *error) {
  for (uint64_t left = failures_writers(block); left; left &= left - 1) {
    host_stream *writer = block->device->streams[__builtin_ctzll(left)];
    HOST_TRY(host_stream_finish(writer, HOST_FOR_EVER, error));
  }
  if (failures_check(block, offset, offset + bytes, error) == DSDK_OK) return DSDK_OK;
  /* As after a download, the one error answers for all that the thread has queued. */
  HOST_TRY(host_stream_finish(host_current_stream(block->device), HOST_FOR_EVER, error));
  return failures_check(block, offset, offset + bytes, error);
}
