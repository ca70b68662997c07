/* The host: plugins, devices, the caching allocator, streams, copies and programs.
 *
 * Nothing here needs Python, and any thread may call. Locking has two rules:
 *  - A device's lock is never held across a call into a plugin. A stream's is, but not while a
 *    wait asks whether it was interrupted.
 *  - host_drop takes no lock and calls no plugin, so it is safe in a destructor: inside a Python
 *    plugin's callback, under the GIL, or in a forked child.
 * Plugin, device and stream structs are never freed, so pointers to them stay valid. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "device_sdk.h"

enum {
  HOST_MAX_DEVICES = 1024, /* of one plugin */
  HOST_MAX_STREAMS = 64,   /* of one device: a resource has one bit for each */
  HOST_MAX_OPERANDS = 32,  /* of one op; a compiled graph may have more */
  HOST_MAX_GROUP = 4096,   /* collectives that are launched together */
  HOST_BINS = 8 * 64,      /* size classes: eight for each power of two */
  HOST_TEXT = 4096,
  HOST_INTERRUPTED = -1, /* a status: the caller's `interrupted` or a callback step said stop */
};

/* A call's number is its position on its stream, from 1, times HOST_MAX_STREAMS, plus the stream's
 * index. A correlation id is that number, above a label that says what was queued. Ops have the
 * labels from HOST_LABELS on. */
enum { HOST_LABEL_BITS = 16 };
enum {
  HOST_LABEL_NONE,
  HOST_LABEL_UPLOAD,
  HOST_LABEL_DOWNLOAD,
  HOST_LABEL_COPY,
  HOST_LABEL_COLLECTIVE,                                                  /* plus the kind */
  HOST_LABEL_GROUP = HOST_LABEL_COLLECTIVE + DSDK_COLLECTIVE_RECEIVE + 1, /* of several kinds */
  HOST_LABELS,
};

/* Accompanies one operation, and describes its failure. */
typedef struct host_error {
  bool (*interrupted)(struct host_error *error); /* optional; asked now and then during waits */
  void *caller;
  uint16_t label;
  bool queued; /* the failure is that of earlier work, and a wait reported it */
  char text[HOST_TEXT];
} host_error;

static inline void host_error_init(host_error *error) {
  error->interrupted = NULL;
  error->label = HOST_LABEL_NONE;
  error->queued = false;
  error->text[0] = '\0';
}

DSDK_PRINTF(3, 4)
dsdk_status host_fail(host_error *error, dsdk_status status, const char *format, ...);

#define HOST_TRY(call)                      \
  do {                                      \
    dsdk_status status_ = (call);           \
    if (status_ != DSDK_OK) return status_; \
  } while (0)

typedef struct host_device host_device;
typedef struct host_request host_request;
typedef struct host_failure host_failure;
typedef struct host_damage host_damage;
typedef struct host_entry host_entry;

/* ---- Plugins (plugin.c, gate.c) ------------------------------------------------------------ */

typedef struct host_gate {
  pthread_mutex_t turn; /* held for the length of a call, unless the plugin is concurrent */
  pthread_mutex_t mailbox;
  pthread_cond_t changed;
  host_request *request; /* for the dedicated thread */
  pthread_t thread;
  bool stop;
} host_gate;

typedef struct host_plugin {
  /* Copies of the plugin's tables at the host's size, in which absent fields are zero. */
  dsdk_core_table core;
  dsdk_memory_table memory;
  dsdk_stream_table streams;
  dsdk_kernel *kernels;
  uint32_t kernel_count;
  dsdk_profiler_table profiler;
  dsdk_collective_table collectives;
  dsdk_graph_table graph;
  dsdk_symbolic_table symbolic;
  dsdk_kernel graph_kernel; /* launches and releases what the graph table compiled */

  dsdk_host services;
  dsdk_plugin *handle;
  uint32_t device_count;
  _Atomic(host_device *) *devices; /* NULL until opened */
  host_gate gate;
  unsigned fork_generation;
  bool created;
  atomic_bool closing;
  atomic_int users;             /* threads between host_enter and host_leave */
  atomic_long host_allocations; /* made through `services` and not yet returned */
  struct host_plugin *older;    /* every plugin of the process */
} host_plugin;

dsdk_status host_open_library(const char *path, const dsdk_core_table **table, host_error *error);
/* Checks the table, and calls nothing. */
dsdk_status host_plugin_new(const dsdk_core_table *table, host_plugin **plugin, host_error *error);
dsdk_status host_plugin_create(host_plugin *plugin, const dsdk_config *config, host_error *error);
/* Waits for all work, then destroys everything. Reports a failure that no wait has reported. */
dsdk_status host_plugin_close(host_plugin *plugin, host_error *error);
/* The address of an extension's table, or NULL. */
const void *host_extension(host_plugin *plugin, const char *name, uint32_t version);
dsdk_status host_describe(host_plugin *plugin, uint32_t index, dsdk_device_info *info,
                          host_error *error);

/* Every operation on a plugin or its devices runs between these two. Entering fails in a forked
 * child and after host_plugin_close. */
dsdk_status host_enter(host_plugin *plugin, host_error *error);
static inline void host_leave(host_plugin *plugin) { atomic_fetch_sub(&plugin->users, 1); }

/* ---- Resources (resource.c) ---------------------------------------------------------------- */

typedef enum { HOST_BLOCK, HOST_STAGING, HOST_EXECUTABLE, HOST_EVENT, HOST_COMMUNICATOR } host_kind;

/* Something of the plugin's that queued work may use. When its last reference is dropped it waits
 * until each stream that used it has passed, and is then cached or destroyed. */
typedef struct host_resource {
  host_kind kind;
  atomic_int references;
  _Atomic uint64_t streams; /* a bit for each stream that has used it */
  host_device *device;
  struct host_resource *next;          /* in a bin, or one of the device's queues */
  struct host_resource *older, *newer; /* every resource of the device */
  uint64_t epoch;                      /* of its retirement */

  dsdk_memory memory;       /* of a block */
  void *pointer;            /* staging memory, or an object of the plugin's */
  char *shared_at;          /* the host address of a block that is imported or mapped */
  uint64_t bytes, capacity; /* asked for, and reserved */
  int bin;                  /* its size class, or -1 if it is not to be cached */
  bool constant, imported, mapped, pinned;
  bool fake;                     /* a block that stands for a traced value, and has no memory */
  _Atomic uint64_t writes;       /* to a block, counted by the binding */
  const dsdk_kernel *kernel;     /* of an executable */
  struct host_resource *generic; /* the compiled graph that an executable specialises */
  uint64_t timeout_ns;           /* of a communicator */

  /* For failures.c, under the device's lock. */
  uint64_t identity;    /* of this use of it; 0 once it is dropped */
  uint64_t written;     /* the last call that writes a block, or that an event follows */
  bool several_writers; /* other streams than that call's may be writing the block too */
  uint32_t thread;      /* that recorded an event */
  host_damage *damage;
} host_resource;

static inline host_resource *host_retain(host_resource *resource) {
  if (resource) atomic_fetch_add_explicit(&resource->references, 1, memory_order_relaxed);
  return resource;
}
void host_drop(host_resource *resource); /* NULL is allowed */

/* ---- Profiling (profile.c) ----------------------------------------------------------------- */

typedef enum {
  HOST_RECORD_LAUNCH,
  HOST_RECORD_COPY,
  HOST_RECORD_WAIT,
  HOST_RECORD_PREPARE,
  HOST_RECORD_FALLBACK,
} host_record_kind;

/* device_sdk/profiler/records.py reads these, and has the same fields. */
typedef struct host_record {
  uint64_t start, end;     /* the host's nanoseconds; ticks in a plugin's record */
  uint64_t correlation_id; /* or only the label */
  union {
    uint64_t bytes; /* that a call reads and writes */
    double value;   /* of a plugin's counter */
  };
  union {
    uint64_t allocated; /* in live tensors */
    uint64_t name;      /* where a plugin's record has its name among the trace's */
  };
  uint32_t thread;
  uint8_t kind; /* a host_record_kind; DSDK_TRACE_KERNEL and so on in a plugin's record */
  uint8_t name_length;
} host_record;

typedef struct host_log {
  char *bytes;
  size_t used, room;
} host_log;

typedef struct host_clock {
  uint64_t host, ticks; /* one moment on both clocks */
} host_clock;

enum { HOST_FAILURE_TEXT = 256 };

typedef struct host_trace {
  host_log calls, work, memory; /* records: the host's, the plugin's and the allocator's */
  host_log names;
  uint64_t began, dropped, peak;
  host_clock clocks[2]; /* at the start and the end, if `calibrated` */
  bool calibrated;
  char failure[HOST_FAILURE_TEXT]; /* the first of the plugin's profiler, or empty */
} host_trace;

typedef struct host_profile {
  atomic_bool recording;   /* changes under both locks */
  pthread_mutex_t control; /* held across calls into the plugin's profiler */
  bool plugin_records, cancelled;
  pthread_mutex_t lock; /* the innermost of all */
  uint64_t capacity, allocated, submitted;
  host_trace trace;
} host_profile;

/* Each log keeps at most `capacity` records. A trace that was not taken is forgotten.
 * Fails only if it is interrupted, and has started even then. */
dsdk_status host_profile_start(host_device *device, uint64_t capacity, host_error *error);
/* With `wait`, queued work finishes first, and its failure stays for the user's own wait. Fails
 * only if that is interrupted, and has stopped even then. */
dsdk_status host_profile_stop(host_device *device, bool wait, host_error *error);
/* Hands over what was recorded before the last stop. It also works once the plugin is closed. */
host_trace host_profile_take(host_device *device);
void host_trace_free(host_trace *trace);
/* Records that this thread was busy from `start`, on CLOCK_MONOTONIC, until now. */
void host_profile_span(host_device *device, host_record_kind kind, uint16_t label, uint64_t start);

/* ---- Devices (device.c) -------------------------------------------------------------------- */

typedef struct host_stream {
  host_device *device;
  dsdk_stream *handle;
  uint64_t bit; /* 0 on a synchronous plugin, whose work is never outstanding */
  uint32_t index;
  atomic_int owners;
  _Atomic(host_resource *) throttle;

  /* Held while a call is queued, so that calls reach the plugin in the order of their numbers. */
  pthread_mutex_t lock;
  _Atomic uint64_t queued;  /* the last call */
  _Atomic uint64_t cleared; /* what `queued` was when wait_stream last cleared a failure */
  uint64_t throttled;       /* the call before which `throttle` was last recorded */
  bool draining;            /* nothing is queued until the work so far has finished */

  /* Under the device's lock. */
  _Atomic uint64_t verified;           /* the last call of which the outcome is known */
  uint64_t checking;                   /* the last call that may report a bad index */
  uint64_t followed[HOST_MAX_STREAMS]; /* the last call of each stream that this one waits for */
  uint64_t followed_since[HOST_MAX_STREAMS]; /* this one's own last call when it began to */
  uint32_t thread;                           /* that queued the last call */
  uint64_t passed; /* what was retired up to this epoch is no longer in use here */
  host_resource *fence;
  uint64_t fence_epoch;
  host_resource *bins[HOST_BINS]; /* free blocks that only this stream may still be using */
} host_stream;

typedef struct host_statistics {
  uint64_t allocated, peak_allocated; /* in live tensors */
  uint64_t reserved;                  /* taken from the plugin */
  uint64_t allocations, cache_hits, retries;
} host_statistics;

/* What failures.c and wait.c know of a device's work. */
typedef struct host_ledger {
  host_entry *log; /* these five are under the device's lock */
  size_t used, room;
  host_failure *unreported;
  uint64_t identities;

  pthread_mutex_t collecting;         /* held while the plugin hands over its failures */
  atomic_int clearing;                /* threads in wait_stream */
  _Atomic uint64_t alarms, collected; /* waits that met a failure, and those that were acted on */
} host_ledger;

struct host_device {
  host_plugin *plugin;
  dsdk_device *handle;
  uint32_t index;
  dsdk_device_info info;
  atomic_bool lost;
  _Atomic(host_resource *) dropped; /* pushed to without a lock */
  host_stream *streams[HOST_MAX_STREAMS];
  atomic_uint stream_count;
  host_profile profile;
  host_ledger ledger;

  pthread_mutex_t lock;
  uint64_t epoch;
  host_resource *retired, *doomed, *newest;
  host_resource *idle[HOST_BINS]; /* free blocks that no stream is using */
  host_resource *staging[HOST_BINS];
  uint64_t cached, staging_retired; /* bytes */
  host_statistics statistics;
  char loss[256];
};

dsdk_status host_device_open(host_plugin *plugin, uint32_t index, const dsdk_config *config,
                             host_device **device, host_error *error);
dsdk_status host_device_synchronize(host_device *device, host_error *error);

/* ---- Memory (allocator.c, transfer.c) ------------------------------------------------------ */

/* The block is ready for work on `stream`. Zero bytes give NULL. */
dsdk_status host_allocate(host_stream *stream, uint64_t bytes, host_resource **block,
                          host_error *error);
dsdk_status host_fake(host_device *device, uint64_t bytes, host_resource **block,
                      host_error *error);
dsdk_status host_empty_cache(host_device *device, host_error *error);
host_statistics host_memory_statistics(host_device *device);
dsdk_status host_memory_capacity(host_device *device, uint64_t *free_bytes, uint64_t *total_bytes,
                                 host_error *error);
dsdk_status host_map(host_resource *block, void **pointer, host_error *error);
/* `release(owner)` is called once, even if this fails. */
dsdk_status host_import(host_device *device, void *pointer, uint64_t bytes, void (*release)(void *),
                        void *owner, host_resource **block, host_error *error);

/* `src` is read before this returns. */
dsdk_status host_upload(host_stream *stream, host_resource *dst, uint64_t offset, const void *src,
                        uint64_t bytes, host_error *error);
/* Waits, and fails if the bytes depend on work that failed. It also reports a failure of this
 * thread's work that no value was left to report. */
dsdk_status host_download(host_stream *stream, void *dst, host_resource *src, uint64_t offset,
                          uint64_t bytes, host_error *error);
/* Copies within a device or from a peer, or answers DSDK_UNSUPPORTED. The stream belongs to the
 * target's device. */
dsdk_status host_copy(host_stream *stream, host_resource *dst, uint64_t dst_offset,
                      host_resource *src, uint64_t src_offset, uint64_t bytes, host_error *error);
dsdk_status host_fill(host_stream *stream, host_resource *dst, uint64_t offset, uint8_t value,
                      uint64_t bytes, host_error *error);

/* ---- Addresses (addresses.c) --------------------------------------------------------------- */

/* A range of addresses for a block, which it keeps alive. They cannot be dereferenced. */
dsdk_status host_give_address(host_resource *block, void **address, host_error *error);
/* Ends the range that starts at `address`. Any other is ignored. */
void host_take_address(void *address);
/* A new reference to the block with this address, which may be its very end; or NULL. */
host_resource *host_block_at(const void *address, uint64_t *offset);

/* ---- Streams and events (stream.c, wait.c) ------------------------------------------------- */

#define HOST_FOR_EVER UINT64_MAX

/* Streams are pooled. Past HOST_MAX_STREAMS, owners share one, which only adds ordering. */
dsdk_status host_stream_acquire(host_device *device, host_stream **stream, host_error *error);
static inline void host_stream_release(host_stream *stream) {
  atomic_fetch_sub(&stream->owners, 1);
}
/* Waits, and leaves the failures of the work with the values that depend on it. */
dsdk_status host_stream_finish(host_stream *stream, uint64_t timeout_ns, host_error *error);
/* The same, and then reports a failure of this thread's work that nothing has yet reported. */
dsdk_status host_stream_wait(host_stream *stream, uint64_t timeout_ns, host_error *error);
/* On a synchronous plugin the event is NULL, which counts as complete. */
dsdk_status host_event_record(host_stream *stream, host_resource **event, host_error *error);
dsdk_status host_event_wait(host_resource *event, uint64_t timeout_ns, host_error *error);
dsdk_status host_order_after(host_stream *stream, host_resource *event, host_error *error);

/* Waits for the work that writes a block, and fails if these bytes depend on work that failed. */
dsdk_status host_await(host_resource *block, uint64_t offset, uint64_t bytes, host_error *error);
/* Lets these bytes be read as failed work has left them. */
void host_salvage(host_resource *block, uint64_t offset, uint64_t bytes);

/* The calling thread's stream for each device. */
host_stream *host_current_stream(host_device *device);
bool host_push_stream(host_stream *stream);
void host_pop_stream(host_stream *stream);

/* ---- Collectives (collective.c) ------------------------------------------------------------ */

/* Its owner drops `resource` in the end. */
typedef struct host_communicator {
  host_device *device;
  pthread_mutex_t order;   /* held while a group is queued */
  pthread_mutex_t life;    /* held while it is aborted, which must not wait for `order` */
  host_resource *resource; /* NULL once it is left; changes under both locks */
  host_stream *last;       /* where the latest group went */
  /* Of the collectives so far but sends and receives: ranks that agreed have the same. */
  _Atomic uint64_t digest;
} host_communicator;

typedef struct host_collective {
  dsdk_collective call;     /* its handles are filled in at launch */
  host_resource *src, *dst; /* either may be NULL */
  uint64_t src_bytes, dst_bytes;
} host_collective;

/* `unique_id` has room for the table's unique_id_bytes. */
dsdk_status host_unique_id(host_device *device, void *unique_id, host_error *error);
dsdk_status host_join(host_device *device, const dsdk_membership *membership,
                      host_communicator *communicator, host_error *error);
/* Queues at least one collective, after the communicator's earlier groups on any stream. */
dsdk_status host_launch_group(host_communicator *communicator, host_stream *stream,
                              host_collective *group, uint32_t count, host_error *error);
void host_abort(host_communicator *communicator);
/* Waits for its groups and destroys it. Their failure stays for the user's own wait. */
dsdk_status host_leave_communicator(host_communicator *communicator, host_error *error);

/* ---- Programs (program.c) ------------------------------------------------------------------ */

/* Where an operand of a step is: in a slot, in a scalar cell, or (neither) absent. */
typedef struct host_place {
  int32_t slot, cell;
  int64_t offset;    /* from the slot's first element */
  int64_t low, high; /* the bytes that it spans, from there */
  bool dense;        /* it has every one of them */
} host_place;

typedef struct host_slot {
  host_resource *block;
  uint64_t offset;
} host_slot;

typedef struct host_cell {
  _Alignas(16) unsigned char bytes[16];
} host_cell;

/* A prepared call. Its owner fills in `call` and keeps what that points to alive. */
typedef struct host_executable {
  dsdk_call call;
  const dsdk_kernel *kernel;
  host_resource *resource; /* NULL if the plugin keeps no state for it */
  uint64_t workspace_bytes;
  host_slot lent_workspace; /* with a block, what every launch gets instead of a new workspace */
  uint16_t label;
  bool checks_indices; /* it may fail for the values that it is given */
} host_executable;

typedef struct host_step {
  const host_executable *executable; /* or NULL, and the program's callback runs the step */
  uint32_t place_count;
  const host_place *places; /* inputs, then outputs */
} host_step;

/* A straight line of steps. The first slots are the caller's. The others are allocated at their
 * first use and dropped after `last_step`; those that outlive every step are the results. */
typedef struct host_program {
  uint32_t step_count, slot_count, argument_count;
  const host_step *steps;
  const uint64_t *slot_bytes;
  const uint32_t *last_step;
  /* It may set `skipped` to a number of following steps that are not to run. */
  dsdk_status (*callback)(const struct host_program *program, uint32_t step, const host_slot *slots,
                          const host_cell *cells, uint32_t *skipped, host_error *error);
} host_program;

dsdk_status host_prepare(host_device *device, host_executable *executable, host_error *error);
dsdk_status host_claim(host_device *device, const dsdk_node *node, uint64_t *group,
                       host_error *error);
/* Prepares the executable whose call is the graph's: from `binary` if there is one. */
dsdk_status host_compile(host_device *device, host_executable *executable, const dsdk_graph *graph,
                         const dsdk_compilation *compilation, const void *binary, uint64_t bytes,
                         host_error *error);
/* Prepares the executable whose call is that of a symbolic graph at these values. */
dsdk_status host_specialize(host_device *device, host_executable *executable,
                            const host_executable *generic, const int64_t *values,
                            host_error *error);
/* Whatever the status, the caller drops the blocks left in slots past its own. */
dsdk_status host_run(const host_program *program, host_stream *stream, host_slot *slots,
                     const host_cell *cells, host_error *error);
