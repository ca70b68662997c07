/* What the host's source files share with one another. */
#pragma once

#include <time.h>

#include "host.h"

static inline uint64_t host_now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

/* ---- tables.c: copies of a plugin's tables, checked ---------------------------------------- */

dsdk_status read_core(const dsdk_core_table *table, dsdk_core_table *core, host_error *error);
dsdk_status read_extensions(host_plugin *plugin, host_error *error);
dsdk_status check_device_info(dsdk_device_info *info, host_error *error);

/* ---- gate.c: every call into a plugin, under its threading rule ---------------------------- */

typedef enum {
  CALL_CREATE_PLUGIN,
  CALL_GET_EXTENSION,
  CALL_DESCRIBE_DEVICE,
  CALL_OPEN_DEVICE,
  CALL_ALLOCATE,
  CALL_UPLOAD,
  CALL_DOWNLOAD,
  CALL_COPY,
  CALL_COPY_PEER,
  CALL_FILL,
  CALL_ALLOCATE_PINNED,
  CALL_MAP,
  CALL_IMPORT,
  CALL_STATISTICS,
  CALL_CREATE_STREAM,
  CALL_WAIT_STREAM,
  CALL_RECORD_EVENT,
  CALL_WAIT_EVENT,
  CALL_ORDER_AFTER,
  CALL_NEXT_FAILURE,
  CALL_PREPARE,
  CALL_LAUNCH,
  CALL_CLAIM,
  CALL_COMPILE,
  CALL_LOAD,
  CALL_SPECIALIZE,
  CALL_START_PROFILER,
  CALL_STOP_PROFILER,
  CALL_COLLECT,
  CALL_READ_CLOCK,
  CALL_CREATE_UNIQUE_ID,
  CALL_CREATE_COMMUNICATOR,
  CALL_LAUNCH_COLLECTIVES,
  /* From here on, calls are made on a lost device too. */
  CALL_DEALLOCATE,
  CALL_DEALLOCATE_PINNED,
  CALL_DESTROY_EVENT,
  CALL_RELEASE,
  CALL_ABORT,
  CALL_DESTROY_COMMUNICATOR,
  CALL_DRAIN_STREAM,
  CALL_DESTROY_STREAM,
  CALL_CLOSE_DEVICE,
  CALL_DESTROY_PLUGIN,
} host_slot_name;

/* The arguments of any one call; gate.c shows which call reads which. */
struct host_request {
  host_slot_name name;
  dsdk_status status;
  host_device *device;
  dsdk_stream *stream;
  dsdk_memory memory, source;
  uint64_t offset, source_offset, amount;
  const void *in;
  void *out;
  union {
    const dsdk_kernel *kernel;
    host_device *peer;
    const dsdk_compilation *compilation;
    const void *binary;
    const int64_t *values;
    void (*release)(void *owner);
    uint32_t count;
  };
  dsdk_sink sink;
};

dsdk_status gate_open(host_plugin *plugin, host_error *error);
void gate_close(host_plugin *plugin);
/* `error` may be NULL where the text is of no use. */
dsdk_status gate_call(host_plugin *plugin, host_request *request, host_error *error);

/* For a lock that is held across calls into the plugin. Taking it fails, and does not hang, where
 * the plugin's own code has come back to use the device. */
void lock_init(pthread_mutex_t *lock);
dsdk_status lock_for_calls(const host_device *device, pthread_mutex_t *lock, host_error *error);

static inline dsdk_status device_call(host_device *device, host_request *request,
                                      host_error *error) {
  request->device = device;
  return gate_call(device->plugin, request, error);
}

/* ---- device.c ------------------------------------------------------------------------------ */

void device_mark_lost(host_device *device, const char *cause);
void device_lose(host_device *device, const char *cause); /* with its lock held */
dsdk_status device_check(host_device *device, host_error *error);
/* Its work has finished, and no other thread is using it. */
void device_close(host_device *device);

/* ---- resource.c ---------------------------------------------------------------------------- */

/* Gives `fields` one reference and a place in the device's books. If that fails, what it stands
 * for is destroyed. */
dsdk_status resource_adopt(host_device *device, host_resource fields, host_resource **resource,
                           host_error *error);
void resource_destroy(host_resource *resource);
/* With the lock held: sorts what was dropped into bins and queues. */
void resources_collect(host_device *device);
void resource_retire(host_resource *resource);
/* Records that `stream` has finished all that was queued before `epoch` was read. */
void resources_passed(host_stream *stream, uint64_t epoch);
uint64_t resources_epoch(host_device *device);
/* Destroys what is ready for it. */
void resources_sweep(host_device *device);
/* Finds out, without waiting, which retired resources are no longer in use; then sweeps. */
void resources_poll(host_device *device);

static inline void resource_used(host_resource *resource, const host_stream *stream) {
  if (resource && ~atomic_load_explicit(&resource->streams, memory_order_relaxed) & stream->bit) {
    atomic_fetch_or(&resource->streams, stream->bit);
  }
}

/* ---- allocator.c --------------------------------------------------------------------------- */

dsdk_status allocate_staging(host_device *device, uint64_t bytes, host_resource **staging,
                             host_error *error);
dsdk_status release_cache_to_retry(host_device *device, host_error *error);
/* Makes a call that needs device memory: if there is none, releases the cache and tries again. */
dsdk_status call_with_retry(host_device *device, host_request *request, host_error *error);

/* ---- collective.c. No other thread is using the device. ------------------------------------ */

/* How long a stream may take to drain before the device's communicators are aborted. It is twice
 * their longest time-out, so that a plugin's own account of a missing rank comes first. */
uint64_t communicators_patience(host_device *device);
void communicators_abort(host_device *device);

/* ---- profile.c ----------------------------------------------------------------------------- */

/* benchmarks/profiling.py sets this to 0, for a host to compare with that has no hooks at all. */
#ifndef HOST_PROFILER
#define HOST_PROFILER 1
#endif

static inline bool is_profiled(const host_device *device) {
  const atomic_bool *recording = &device->profile.recording;
  return HOST_PROFILER &&
         __builtin_expect(atomic_load_explicit(recording, memory_order_relaxed), 0);
}

/* Records a call that has been queued. */
dsdk_status profile_submitted(host_device *device, const host_request *request, uint64_t start,
                              host_error *error);
/* With the device's lock held, after its live bytes have changed. */
void profile_memory(host_device *device);
void profile_note_fork(void);

/* ---- stream.c ------------------------------------------------------------------------------ */

typedef enum { HOST_READ, HOST_WRITE /* some of the bytes */, HOST_OVERWRITE } host_use;

typedef struct host_access {
  host_resource *block;
  uint64_t low, high;
  host_use use;
} host_access;

/* What a call does to the device's memory. */
typedef struct host_work {
  const host_access *accesses;
  uint32_t count;
  uint16_t label;
  bool checks_indices, is_collective;

  /* Filled in as it is queued. */
  bool healed;           /* it was to overwrite damage */
  dsdk_status inherited; /* it was skipped for this failure of an operand, which `error` has */
  uint32_t thread;
  uint64_t call, waited; /* the second has a bit for each stream */
} host_work;

dsdk_status stream_create(host_device *device, host_stream **stream, host_error *error);
/* Queues work. It first waits if the stream is too far behind, or if failures_admit says so. */
dsdk_status stream_submit(host_stream *stream, host_request *request, host_work *work,
                          host_error *error);

/* ---- wait.c -------------------------------------------------------------------------------- */

/* Whether a wait that gave this status has seen the work end, well or badly. */
static inline bool has_finished(dsdk_status status) {
  return status != DSDK_TIMEOUT && status != HOST_INTERRUPTED && status != DSDK_CANCELLED &&
         status != DSDK_DEVICE_LOST;
}

static inline host_stream *event_stream(const host_resource *event) {
  return event->device->streams[event->written % HOST_MAX_STREAMS];
}

/* A fence is an event that only tells when memory is free: how the work ended is not asked. */
dsdk_status fence_record(host_stream *stream, host_resource **fence, host_error *error);
dsdk_status fence_wait(host_resource *fence, uint64_t timeout_ns, host_error *error);
/* Waits for a fence behind the stream's work. */
dsdk_status stream_settle(host_stream *stream, host_error *error);
/* As host_stream_finish. */
dsdk_status event_finish(host_resource *event, uint64_t timeout_ns, host_error *error);
/* Likewise, with the stream's lock held, where the plugin does not isolate failures. */
dsdk_status stream_drain(host_stream *stream, host_error *error);
/* The last wait, with no other thread left. It reports any thread's failure. */
dsdk_status stream_close(host_stream *stream, uint64_t timeout_ns, host_error *error);

/* ---- failures.c ---------------------------------------------------------------------------- */

/* Whether the plugin runs the work behind a failure, and lists every failure. */
static inline bool isolates_failures(const host_device *device) {
  return device->plugin->streams.next_failure || !device->plugin->streams.create_stream;
}

uint32_t thread_number(void); /* a number that no other thread has had */
/* A stream to wait for before asking again. With NULL, the work is either in the log and must be
 * given to the plugin, or has `inherited` a failure. */
host_stream *failures_admit(host_stream *stream, host_work *work, host_error *error);
/* The plugin did not take work that was admitted. */
void failures_refused(host_stream *stream, host_work *work, dsdk_status status,
                      const host_error *error);
void failures_follow(host_stream *stream, uint64_t call);
bool failures_names_call(const host_device *device, uint64_t correlation_id);
/* That call has failed. If the id names none, any unverified one may have. */
void failures_learn(host_device *device, uint64_t correlation_id, dsdk_status status,
                    const host_error *error);
/* The same, and nothing behind it on the stream need have run. False if there is no such work. */
bool failures_learn_halt(host_stream *stream, uint64_t correlation_id, dsdk_status status,
                         const host_error *error);
void failures_verified(host_stream *stream, uint64_t call);
/* Gives a new event the unreported failure of its thread that it follows. */
void failures_mark_event(host_resource *event);
/* Reports the damage in a range of bytes. An event has one byte. */
dsdk_status failures_check(host_resource *resource, uint64_t low, uint64_t high, host_error *error);
typedef enum {
  HOST_ANY_THREAD,
  HOST_THIS_THREAD,
  HOST_ORPHANS, /* of this thread, which no value was left to report */
} host_scope;
/* Reports the oldest unreported failure that the stream follows. */
dsdk_status failures_report(host_stream *stream, host_scope scope, host_error *error);
/* A bit for each stream that may have unverified writes to the block. */
uint64_t failures_writers(const host_resource *block);
void failures_forget(host_resource *resource); /* with the device's lock held */
