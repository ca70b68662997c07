/* A device's trace: the host's own records, the plugin's, and readings of the device's clock. */
#define _GNU_SOURCE /* syscall */
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "internal.h"

enum {
  PLUGIN_CAPACITY = 65536, /* records that may wait in the plugin, */
  COLLECT_CALLS = 4096,    /* which is emptied after this many calls */
  MAX_NAME = 255,
  CLOCK_READINGS = 5,
};

/* ---- Logs ---------------------------------------------------------------------------------- */

static _Thread_local uint32_t thread_id;

void profile_note_fork(void) { thread_id = 0; }

static uint32_t this_thread(void) {
  return thread_id ? thread_id : (thread_id = (uint32_t)syscall(SYS_gettid));
}

/* Room for `bytes` more, or NULL. */
static char *extend(host_log *log, size_t bytes) {
  if (log->used + bytes > log->room) {
    size_t room = log->room ? 2 * log->room : 65536;
    char *grown = realloc(log->bytes, room);
    if (!grown) return NULL;
    log->bytes = grown;
    log->room = room;
  }
  log->used += bytes;
  return log->bytes + log->used - bytes;
}

/* With the profile's lock held. `name` may be NULL. */
static void append(host_profile *profile, host_log *log, host_record record, const char *name) {
  host_trace *trace = &profile->trace;
  char *place = log->used / sizeof record < profile->capacity ? extend(log, sizeof record) : NULL;
  if (!place) {
    trace->dropped++;
    return;
  }
  size_t length = name ? strnlen(name, MAX_NAME) : 0;
  char *text = length ? extend(&trace->names, length) : NULL;
  if (text) {
    memcpy(text, name, length);
    record.name = trace->names.used - length;
    record.name_length = (uint8_t)length;
  }
  memcpy(place, &record, sizeof record);
}

/* A call that began before this trace did belongs to no trace. */
static bool admits(const host_profile *profile, uint64_t start) {
  return profile->recording && start >= profile->trace.began;
}

/* Answers whether it is time to collect from the plugin. */
static bool log_call(host_device *device, host_record record) {
  host_profile *profile = &device->profile;
  record.end = host_now();
  record.thread = this_thread();
  bool due = false;
  pthread_mutex_lock(&profile->lock);
  if (admits(profile, record.start)) {
    record.allocated = profile->allocated;
    append(profile, &profile->trace.calls, record, NULL);
    due = record.kind <= HOST_RECORD_COPY && ++profile->submitted % COLLECT_CALLS == 0;
  }
  pthread_mutex_unlock(&profile->lock);
  return due;
}

void host_profile_span(host_device *device, host_record_kind kind, uint16_t label, uint64_t start) {
  log_call(device, (host_record){.kind = kind, .correlation_id = label, .start = start});
}

void profile_memory(host_device *device) {
  host_profile *profile = &device->profile;
  host_record record = {.start = host_now(), .allocated = device->statistics.allocated};
  pthread_mutex_lock(&profile->lock);
  if (profile->recording &&
      (record.allocated != profile->allocated || !profile->trace.memory.used)) {
    profile->allocated = record.allocated;
    if (record.allocated > profile->trace.peak) profile->trace.peak = record.allocated;
    append(profile, &profile->trace.memory, record, NULL);
  }
  pthread_mutex_unlock(&profile->lock);
}

/* ---- The plugin's records. `control` is held. ---------------------------------------------- */

/* A profiler that fails costs the trace its device times, and the program nothing. */
static bool ask(host_device *device, const char *what, host_request *request) {
  host_error error;
  host_error_init(&error);
  dsdk_status status = device_call(device, request, &error);
  if (status == DSDK_OK) return true;
  device->profile.cancelled |= status == DSDK_CANCELLED;
  char *failure = device->profile.trace.failure;
  if (!failure[0]) snprintf(failure, HOST_FAILURE_TEXT, "%s failed: %.200s", what, error.text);
  return false;
}

/* Releases `control`. Only the user's interrupt is passed on. */
static dsdk_status relinquish(host_profile *profile, host_error *error) {
  bool cancelled = profile->cancelled;
  profile->cancelled = false;
  pthread_mutex_unlock(&profile->control);
  return cancelled ? host_fail(error, DSDK_CANCELLED, "its profiler was interrupted") : DSDK_OK;
}

static void receive(void *context, const dsdk_trace_record *given) {
  host_profile *profile = context;
  dsdk_trace_record theirs;
  if (!given) return;
  dsdk_read_struct(&theirs, sizeof theirs, given);
  if (theirs.size == 0 || theirs.kind > DSDK_TRACE_COUNTER) return; /* a newer header's */
  host_record record = {.kind = (uint8_t)theirs.kind,
                        .correlation_id = theirs.correlation_id,
                        .start = theirs.start,
                        .end = theirs.end,
                        .value = theirs.value};
  pthread_mutex_lock(&profile->lock);
  append(profile, &profile->trace.work, record, theirs.name);
  pthread_mutex_unlock(&profile->lock);
}

static void collect(host_device *device) {
  host_profile *profile = &device->profile;
  dsdk_collector collector = {.size = sizeof collector, .context = profile, .record = receive};
  host_request request = {.name = CALL_COLLECT, .in = &collector};
  if (!ask(device, "collect", &request)) return;
  pthread_mutex_lock(&profile->lock);
  profile->trace.dropped += request.amount;
  pthread_mutex_unlock(&profile->lock);
}

/* The reading that took least time is the one whose moment is known best. */
static bool read_clock(host_device *device, host_clock *clock) {
  uint64_t shortest = UINT64_MAX;
  for (int i = 0; i < CLOCK_READINGS; i++) {
    host_request request = {.name = CALL_READ_CLOCK};
    uint64_t before = host_now();
    if (!ask(device, "read_clock", &request)) return false;
    uint64_t taken = host_now() - before;
    if (taken < shortest) {
      shortest = taken;
      *clock = (host_clock){.host = before + taken / 2, .ticks = request.amount};
    }
  }
  return true;
}

/* ---- Queued calls -------------------------------------------------------------------------- */

/* An element that broadcasting repeats counts once. */
static uint64_t bytes_of(const dsdk_tensor *const *tensors, uint32_t count) {
  uint64_t total = 0;
  for (uint32_t i = 0; i < count; i++) {
    const dsdk_tensor *tensor = tensors[i];
    if (!tensor || tensor->flags & DSDK_TENSOR_SCALAR) continue;
    uint64_t bytes = tensor->dtype.bits / 8;
    for (uint32_t axis = 0; axis < tensor->rank; axis++) {
      if (tensor->strides[axis] || !tensor->shape[axis]) bytes *= (uint64_t)tensor->shape[axis];
    }
    total += bytes;
  }
  return total;
}

dsdk_status profile_submitted(host_device *device, const host_request *request, uint64_t start,
                              host_error *error) {
  if (request->name == CALL_ORDER_AFTER) return DSDK_OK;
  host_record record = {.kind = HOST_RECORD_COPY,
                        .correlation_id = request->sink.correlation_id,
                        .bytes = request->amount};
  if (request->name == CALL_LAUNCH_COLLECTIVES) record.kind = HOST_RECORD_LAUNCH;
  if (request->name == CALL_LAUNCH) {
    const dsdk_call *call = request->in;
    record.kind = HOST_RECORD_LAUNCH;
    record.bytes =
        bytes_of(call->inputs, call->input_count) + bytes_of(call->outputs, call->output_count);
  }
  record.start = start;
  host_profile *profile = &device->profile;
  if (!log_call(device, record) || pthread_mutex_trylock(&profile->control)) return DSDK_OK;
  if (profile->plugin_records) collect(device);
  return relinquish(profile, error);
}

/* ---- Start and stop ------------------------------------------------------------------------ */

void host_trace_free(host_trace *trace) {
  host_log *logs[] = {&trace->calls, &trace->work, &trace->memory, &trace->names};
  for (size_t i = 0; i < sizeof logs / sizeof *logs; i++) free(logs[i]->bytes);
  *trace = (host_trace){0};
}

static void sample_memory(host_device *device) {
  pthread_mutex_lock(&device->lock);
  resources_collect(device);
  profile_memory(device);
  pthread_mutex_unlock(&device->lock);
}

dsdk_status host_profile_start(host_device *device, uint64_t capacity, host_error *error) {
  host_profile *profile = &device->profile;
  host_trace *trace = &profile->trace;
  pthread_mutex_lock(&profile->control);
  if (!profile->recording) {
    pthread_mutex_lock(&profile->lock);
    host_trace_free(trace);
    profile->capacity = capacity;
    pthread_mutex_unlock(&profile->lock);

    host_request start = {.name = CALL_START_PROFILER,
                          .amount = capacity < PLUGIN_CAPACITY ? capacity : PLUGIN_CAPACITY};
    profile->plugin_records = device->plugin->profiler.start &&
                              read_clock(device, &trace->clocks[0]) && ask(device, "start", &start);
    host_memory_statistics(device); /* what was dropped earlier is no part of the peak */

    pthread_mutex_lock(&profile->lock);
    trace->began = host_now();
    profile->recording = true;
    pthread_mutex_unlock(&profile->lock);
    sample_memory(device);
  }
  return relinquish(profile, error);
}

dsdk_status host_profile_stop(host_device *device, bool wait, host_error *error) {
  host_profile *profile = &device->profile;
  if (!is_profiled(device)) return DSDK_OK;
  dsdk_status status = DSDK_OK;
  pthread_mutex_lock(&profile->control);
  sample_memory(device);
  pthread_mutex_lock(&profile->lock);
  profile->recording = false;
  pthread_mutex_unlock(&profile->lock);
  if (profile->plugin_records) {
    profile->plugin_records = false;
    ask(device, "stop", &(host_request){.name = CALL_STOP_PROFILER});
    for (uint32_t i = 0; wait && status == DSDK_OK && i < device->stream_count; i++) {
      status = stream_settle(device->streams[i], error);
    }
    collect(device);
    profile->trace.calibrated = read_clock(device, &profile->trace.clocks[1]);
  }
  HOST_TRY(relinquish(profile, error));
  /* The device's own trouble is for the program's next wait to report. */
  return status == HOST_INTERRUPTED || status == DSDK_CANCELLED ? status : DSDK_OK;
}

host_trace host_profile_take(host_device *device) {
  host_profile *profile = &device->profile;
  host_trace trace = {0};
  pthread_mutex_lock(&profile->control);
  pthread_mutex_lock(&profile->lock);
  if (!profile->recording) {
    trace = profile->trace;
    profile->trace = (host_trace){0};
  }
  pthread_mutex_unlock(&profile->lock);
  pthread_mutex_unlock(&profile->control);
  return trace;
}
