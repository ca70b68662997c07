/* Finds the values that depend on failed work.
 *
 * Queuing a call appends the byte ranges that it reads and writes to the device's log. They leave
 * it once the call is *verified*: it has finished, and the host knows of every failure before it.
 * When a plugin reports a failure, the log is replayed from that call, and each range that it
 * reached is noted on its block as *damage*. From then on the damage itself passes from operands
 * to results, whose calls are skipped, until the bytes are overwritten or freed.
 *
 * All of this is under the device's lock. The log names an allocation by its identity, which is
 * never used twice, so it keeps nothing alive. */
#include <stdlib.h>

#include "internal.h"

enum { FIRST_ROOM = 256, MAX_UNREPORTED = 1024 };

struct host_failure {
  int references;
  dsdk_status status;
  uint16_t label;
  bool reached; /* a live value depended on it when it became known */
  uint32_t thread;
  uint64_t call;
  host_failure *next; /* among the unreported */
  char text[];
};

struct host_damage {
  host_damage *next;
  host_failure *failure;
  uint64_t identity, low, high;
};

struct host_entry {
  uint64_t call, identity, low, high;
  uint32_t thread;
  uint8_t use;
  bool failed;
  bool healed;   /* it overwrote damage */
  bool absorbed; /* what it wrote went into a call that was skipped for another failure */
};

uint32_t thread_number(void) {
  static _Atomic uint32_t count;
  static _Thread_local uint32_t number;
  return number ? number : (number = ++count);
}

static host_stream *stream_of(const host_device *device, uint64_t call) {
  return device->streams[call % HOST_MAX_STREAMS];
}

static bool is_verified(const host_device *device, uint64_t call) {
  return call <= stream_of(device, call)->verified;
}

/* Whether what is queued on `stream` from now on starts after `call`. */
static bool follows(const host_stream *stream, uint64_t call) {
  uint64_t index = call % HOST_MAX_STREAMS;
  return index == stream->index || call <= stream->followed[index];
}

/* Without the memory to note a failure, no value of the device can be trusted. */
static void *note(host_device *device, void *old, size_t bytes) {
  void *memory = realloc(old, bytes);
  if (!memory) device_lose(device, "no host memory is left to keep track of failures");
  return memory;
}

/* ---- Failures and damage ------------------------------------------------------------------- */

static host_failure *failure_new(host_device *device, dsdk_status status, const host_error *error) {
  size_t length = strlen(error->text) + 1;
  host_failure *failure = note(device, NULL, sizeof *failure + length);
  if (!failure) return NULL;
  *failure = (host_failure){.references = 1, .status = status, .label = error->label};
  memcpy(failure->text, error->text, length);
  return failure;
}

static void failure_drop(host_failure *failure) {
  if (--failure->references == 0) free(failure);
}

static dsdk_status describe(const host_failure *failure, host_error *error) {
  host_fail(error, failure->status, "%s", failure->text);
  error->label = failure->label;
  error->queued = true;
  return failure->status;
}

static host_failure *damage_in(const host_damage *list, uint64_t identity, uint64_t low,
                               uint64_t high) {
  for (; list; list = list->next) {
    if (list->identity == identity && list->low < high && low < list->high) return list->failure;
  }
  return NULL;
}

static void prepend(host_device *device, host_damage **list, host_damage fields) {
  host_damage *damage = note(device, NULL, sizeof *damage);
  if (!damage) return;
  fields.next = *list;
  fields.failure->references++;
  *damage = fields;
  *list = damage;
}

static void unlink_damage(host_damage **link) {
  host_damage *damage = *link;
  *link = damage->next;
  failure_drop(damage->failure);
  free(damage);
}

/* Takes a range out of the list, and says whether any of it was there. */
static bool heal(host_device *device, host_damage **link, uint64_t identity, uint64_t low,
                 uint64_t high) {
  bool healed = false;
  for (host_damage *d; (d = *link);) {
    if (d->identity != identity || high <= d->low || d->high <= low) {
      link = &d->next;
      continue;
    }
    healed = true;
    if (d->low < low)
      prepend(device, &d->next, (host_damage){0, d->failure, identity, d->low, low});
    if (high < d->high) {
      prepend(device, &d->next, (host_damage){0, d->failure, identity, high, d->high});
    }
    unlink_damage(link);
  }
  return healed;
}

static void spoil(host_device *device, host_damage **list, host_damage fields) {
  heal(device, list, fields.identity, fields.low, fields.high);
  prepend(device, list, fields);
}

static void spoil_results(host_device *device, const host_work *work, host_failure *failure) {
  failure->references++; /* its only damage may be among what is replaced */
  for (const host_access *a = work->accesses; a < work->accesses + work->count; a++) {
    if (a->use == HOST_READ) continue;
    spoil(device, &a->block->damage,
          (host_damage){0, failure, a->block->identity, a->low, a->high});
  }
  failure_drop(failure);
}

void failures_forget(host_resource *resource) {
  while (resource->damage) unlink_damage(&resource->damage);
}

void host_salvage(host_resource *block, uint64_t offset, uint64_t bytes) {
  pthread_mutex_lock(&block->device->lock);
  heal(block->device, &block->damage, block->identity, offset, offset + bytes);
  pthread_mutex_unlock(&block->device->lock);
}

/* ---- Queuing ------------------------------------------------------------------------------- */

static bool make_room(host_device *device, size_t count) {
  host_ledger *ledger = &device->ledger;
  if (ledger->used + count <= ledger->room) return true;
  size_t kept = 0;
  for (size_t i = 0; i < ledger->used; i++) {
    if (!is_verified(device, ledger->log[i].call)) ledger->log[kept++] = ledger->log[i];
  }
  ledger->used = kept;
  size_t wanted = FIRST_ROOM + 2 * (kept + count);
  if (wanted <= ledger->room) return true;
  host_entry *log = note(device, ledger->log, wanted * sizeof *log);
  if (!log) return false;
  ledger->log = log;
  ledger->room = wanted;
  return true;
}

static bool overlaps(const host_entry *e, const host_access *access) {
  return e->identity == access->block->identity && e->low < access->high && access->low < e->high;
}

/* A stream that may still be writing these bytes, and that `stream` was not ordered after. */
static host_stream *unordered_writer(const host_stream *stream, const host_access *access) {
  const host_device *device = stream->device;
  host_resource *block = access->block;
  if (!block->several_writers &&
      (follows(stream, block->written) || is_verified(device, block->written))) {
    return NULL;
  }
  bool several = false;
  for (size_t i = 0; i < device->ledger.used; i++) {
    const host_entry *e = &device->ledger.log[i];
    if (e->identity != block->identity || e->use == HOST_READ || is_verified(device, e->call)) {
      continue;
    }
    if (overlaps(e, access) && !follows(stream, e->call)) {
      return stream_of(device, e->call);
    }
    several |= stream_of(device, e->call) != stream_of(device, block->written);
  }
  block->several_writers = several;
  return NULL;
}

static bool is_in_doubt(const host_resource *block) {
  return block->several_writers || !is_verified(block->device, block->written);
}

/* Whether the last call that checks indices, or one behind it, has written any of these bytes. */
static bool follows_check(const host_stream *stream, const host_access *access) {
  const host_ledger *ledger = &stream->device->ledger;
  if (access->use != HOST_READ || !is_in_doubt(access->block)) return false;
  for (size_t i = ledger->used; i--;) {
    const host_entry *e = &ledger->log[i];
    if (e->call % HOST_MAX_STREAMS != stream->index) continue;
    if (e->call < stream->checking) break;
    if (e->use != HOST_READ && overlaps(e, access)) return true;
  }
  return false;
}

/* Whether the work could be lost through a failure that is not its own. Behind a call that checks
 * indices only what depends on it is queued, so reading any later result is such a dependence. */
static bool is_at_risk(const host_stream *stream, const host_work *work) {
  if (stream->verified >= stream->queued) return false;
  if (stream->thread != work->thread) return true;
  if (stream->checking <= stream->verified) return false;
  for (uint32_t i = 0; i < work->count; i++) {
    if (follows_check(stream, &work->accesses[i])) return false;
  }
  return true;
}

/* Other ranks cannot see this host's damage, so what they get must not await an index check. */
static host_stream *checker_of(const host_device *device, const host_work *work) {
  bool doubt = false;
  for (const host_access *a = work->accesses; a < work->accesses + work->count; a++) {
    doubt |= a->use == HOST_READ && is_in_doubt(a->block);
  }
  for (uint32_t i = 0; doubt && i < device->stream_count; i++) {
    host_stream *stream = device->streams[i];
    if (stream->checking > stream->verified && !(work->waited & stream->bit)) return stream;
  }
  return NULL;
}

static void log_call(host_stream *stream, host_work *work) {
  host_device *device = stream->device;
  if (!make_room(device, work->count + 1)) return;
  host_entry *first = device->ledger.log + device->ledger.used, *entry = first;
  for (const host_access *a = work->accesses; a < work->accesses + work->count; a++) {
    host_resource *block = a->block;
    if (a->use == HOST_READ) {
      if (!is_in_doubt(block)) continue;
    } else {
      if (block->written % HOST_MAX_STREAMS != stream->index) {
        block->several_writers = is_in_doubt(block);
      }
      block->written = work->call;
    }
    *entry++ =
        (host_entry){work->call, block->identity, a->low, a->high, work->thread, a->use, 0, 0, 0};
  }
  if (entry == first) *entry++ = (host_entry){.call = work->call, .thread = work->thread};
  device->ledger.used += (size_t)(entry - first);
  stream->thread = work->thread;
  if (work->checks_indices) stream->checking = work->call;
}

/* The skipped call's results will be refused anyway, so they answer for all its operands. */
static void absorb(host_ledger *ledger, const host_work *work) {
  for (const host_access *a = work->accesses; a < work->accesses + work->count; a++) {
    if (a->use != HOST_READ || !is_in_doubt(a->block)) continue;
    for (size_t i = 0; i < ledger->used; i++) {
      ledger->log[i].absorbed |= ledger->log[i].use != HOST_READ && overlaps(&ledger->log[i], a);
    }
  }
}

static host_stream *admit(host_stream *stream, host_work *work, host_error *error) {
  host_device *device = stream->device;
  host_failure *inherited = NULL;
  bool damaged = false;
  for (const host_access *a = work->accesses; a < work->accesses + work->count; a++) {
    host_stream *writer = unordered_writer(stream, a);
    if (writer) return writer;
    if (!a->block->damage) continue;
    damaged = true;
    if (a->use != HOST_READ || inherited) continue;
    inherited = damage_in(a->block->damage, a->block->identity, a->low, a->high);
  }
  if (inherited) {
    absorb(&device->ledger, work);
    spoil_results(device, work, inherited);
    work->inherited = describe(inherited, error);
    return NULL;
  }
  if (!isolates_failures(device) && is_at_risk(stream, work)) return stream;
  host_stream *checker = work->is_collective ? checker_of(device, work) : NULL;
  if (checker) return checker;

  for (const host_access *a = work->accesses; damaged && a < work->accesses + work->count; a++) {
    if (a->use != HOST_OVERWRITE) continue;
    work->healed |= heal(device, &a->block->damage, a->block->identity, a->low, a->high);
  }
  if (stream->bit) log_call(stream, work);
  return NULL;
}

host_stream *failures_admit(host_stream *stream, host_work *work, host_error *error) {
  pthread_mutex_lock(&stream->device->lock);
  host_stream *obstacle = admit(stream, work, error);
  pthread_mutex_unlock(&stream->device->lock);
  return obstacle;
}

void failures_refused(host_stream *stream, host_work *work, dsdk_status status,
                      const host_error *error) {
  host_device *device = stream->device;
  pthread_mutex_lock(&device->lock);
  for (size_t i = 0; stream->bit && i < device->ledger.used; i++) {
    host_entry *e = &device->ledger.log[i];
    if (e->call != work->call) continue;
    work->healed |= e->healed;
    if (e->use == HOST_OVERWRITE) e->use = HOST_WRITE;
  }
  bool began = status == DSDK_INDEX_ERROR || (status == DSDK_FAILED && !stream->bit);
  host_failure *failure =
      began || work->healed ? failure_new(device, began ? status : DSDK_FAILED, error) : NULL;
  if (failure) {
    spoil_results(device, work, failure);
    failure_drop(failure);
  }
  pthread_mutex_unlock(&device->lock);
}

static void follow(host_stream *stream, uint64_t call) {
  if (follows(stream, call)) return;
  stream->followed[call % HOST_MAX_STREAMS] = call;
  stream->followed_since[call % HOST_MAX_STREAMS] = stream->queued;
}

/* And with it whatever that call has waited for. */
void failures_follow(host_stream *stream, uint64_t call) {
  host_device *device = stream->device;
  pthread_mutex_lock(&device->lock);
  const host_stream *source = stream_of(device, call);
  follow(stream, call);
  for (uint32_t i = 0; i < device->stream_count; i++) {
    if (source->followed_since[i] <= call) follow(stream, source->followed[i]);
  }
  pthread_mutex_unlock(&device->lock);
}

/* ---- Learning of a failure ----------------------------------------------------------------- */

static void mark_event(host_resource *event, host_failure *failure) {
  if (!event->damage && event->thread == failure->thread && event->written >= failure->call &&
      event->written % HOST_MAX_STREAMS == failure->call % HOST_MAX_STREAMS) {
    prepend(event->device, &event->damage, (host_damage){0, failure, event->identity, 0, 1});
  }
}

void failures_mark_event(host_resource *event) {
  pthread_mutex_lock(&event->device->lock);
  for (host_failure *f = event->device->ledger.unreported; f; f = f->next) mark_event(event, f);
  pthread_mutex_unlock(&event->device->lock);
}

/* The calls from `first` to `last` on the streams of a mask have failed. Gives the damage that they
 * and their dependants leave. */
static host_damage *replay(host_device *device, host_failure *failure, uint64_t streams,
                           uint64_t first, uint64_t last) {
  host_damage *found = NULL;
  host_entry *start = device->ledger.log, *stop = start + device->ledger.used;
  for (host_entry *end = start; start < stop; start = end) {
    uint64_t call = start->call;
    while (end < stop && end->call == call) end++;
    if (is_verified(device, call)) continue;
    bool failed = streams & stream_of(device, call)->bit && first <= call && call <= last;
    for (host_entry *e = start; e < end && !failed; e++) {
      failed = e->use == HOST_READ && damage_in(found, e->identity, e->low, e->high);
    }
    for (host_entry *e = start; e < end; e++) {
      e->failed |= failed;
      failure->reached |= failed && e->absorbed;
      if (e->use == HOST_READ || !e->identity) continue;
      if (failed) {
        spoil(device, &found, (host_damage){0, failure, e->identity, e->low, e->high});
      } else if (e->use == HOST_OVERWRITE) {
        e->healed |= heal(device, &found, e->identity, e->low, e->high);
      }
    }
  }
  return found;
}

static void keep_unreported(host_ledger *ledger, host_failure *failure) {
  host_failure **link = &ledger->unreported;
  int count = 0;
  for (; *link; link = &(*link)->next) count++;
  failure->references++;
  *link = failure;
  if (count < MAX_UNREPORTED) return;
  host_failure *oldest = ledger->unreported;
  ledger->unreported = oldest->next;
  failure_drop(oldest);
}

static void spread(host_device *device, const host_entry *cause, uint64_t streams, uint64_t first,
                   uint64_t last, dsdk_status status, const host_error *error) {
  host_failure *failure = failure_new(device, status, error);
  if (!failure) return;
  failure->call = cause->call;
  failure->thread = cause->thread;
  /* A call that was fed by an earlier failure has nothing of its own to report. */
  bool is_news = !cause->failed;
  if (is_news) keep_unreported(&device->ledger, failure);
  host_damage *found = replay(device, failure, streams, first, last);
  for (host_resource *r = device->newest; r; r = r->older) {
    if (r->kind == HOST_EVENT) {
      if (is_news && r->identity) mark_event(r, failure);
    } else if (r->identity && is_in_doubt(r)) {
      for (const host_damage *d = found; d; d = d->next) {
        if (d->identity != r->identity) continue;
        spoil(device, &r->damage, *d);
        failure->reached = true;
      }
    }
  }
  while (found) unlink_damage(&found);
  failure_drop(failure);
}

/* The first entry of an unverified call: of this very one, or with 0 of any on the streams. */
static const host_entry *find(const host_device *device, uint64_t streams, uint64_t call) {
  for (size_t i = 0; i < device->ledger.used; i++) {
    const host_entry *e = &device->ledger.log[i];
    if ((!call || e->call == call) && streams & stream_of(device, e->call)->bit &&
        !is_verified(device, e->call)) {
      return e;
    }
  }
  return NULL;
}

bool failures_names_call(const host_device *device, uint64_t correlation_id) {
  uint64_t call = correlation_id >> HOST_LABEL_BITS;
  return call >= HOST_MAX_STREAMS && call % HOST_MAX_STREAMS < device->stream_count &&
         call <= stream_of(device, call)->queued + HOST_MAX_STREAMS;
}

void failures_learn(host_device *device, uint64_t correlation_id, dsdk_status status,
                    const host_error *error) {
  pthread_mutex_lock(&device->lock);
  uint64_t call =
      failures_names_call(device, correlation_id) ? correlation_id >> HOST_LABEL_BITS : 0;
  const host_entry *cause = find(device, UINT64_MAX, call);
  if (cause && !(call && cause->failed)) {
    spread(device, cause, UINT64_MAX, call, call ? call : UINT64_MAX, status, error);
  }
  pthread_mutex_unlock(&device->lock);
}

bool failures_learn_halt(host_stream *stream, uint64_t correlation_id, dsdk_status status,
                         const host_error *error) {
  host_device *device = stream->device;
  pthread_mutex_lock(&device->lock);
  const host_entry *cause = find(device, stream->bit, correlation_id >> HOST_LABEL_BITS);
  if (!cause) cause = find(device, stream->bit, 0);
  if (cause) spread(device, cause, stream->bit, cause->call, UINT64_MAX, status, error);
  pthread_mutex_unlock(&device->lock);
  return cause != NULL;
}

void failures_verified(host_stream *stream, uint64_t call) {
  host_device *device = stream->device;
  host_ledger *ledger = &device->ledger;
  if (call <= stream->verified) return;
  pthread_mutex_lock(&device->lock);
  if (call > stream->verified) stream->verified = call;
  while (ledger->used && is_verified(device, ledger->log[ledger->used - 1].call)) ledger->used--;
  pthread_mutex_unlock(&device->lock);
}

/* ---- Reporting ----------------------------------------------------------------------------- */

/* One exception answers for all that its thread had queued, as far as later waits go. */
static dsdk_status report(host_device *device, host_failure *failure, host_error *error) {
  dsdk_status status = describe(failure, error);
  uint32_t thread = thread_number();
  for (host_failure **link = &device->ledger.unreported, *f; (f = *link);) {
    if (f == failure || f->thread == thread) {
      *link = f->next;
      failure_drop(f);
    } else {
      link = &f->next;
    }
  }
  return status;
}

dsdk_status failures_check(host_resource *resource, uint64_t low, uint64_t high,
                           host_error *error) {
  host_device *device = resource->device;
  pthread_mutex_lock(&device->lock);
  host_failure *failure = damage_in(resource->damage, resource->identity, low, high);
  dsdk_status status = !failure                       ? DSDK_OK
                       : resource->kind == HOST_EVENT ? describe(failure, error)
                                                      : report(device, failure, error);
  pthread_mutex_unlock(&device->lock);
  return status;
}

static bool is_in_scope(const host_failure *failure, host_scope scope) {
  return scope == HOST_ANY_THREAD ||
         (failure->thread == thread_number() && (scope == HOST_THIS_THREAD || !failure->reached));
}

dsdk_status failures_report(host_stream *stream, host_scope scope, host_error *error) {
  host_device *device = stream->device;
  pthread_mutex_lock(&device->lock);
  host_failure *f = device->ledger.unreported;
  while (f && !(follows(stream, f->call) && is_in_scope(f, scope))) f = f->next;
  dsdk_status status = f ? report(device, f, error) : DSDK_OK;
  pthread_mutex_unlock(&device->lock);
  return status;
}

uint64_t failures_writers(const host_resource *block) {
  host_device *device = block->device;
  pthread_mutex_lock(&device->lock);
  uint64_t streams = block->several_writers ? block->streams
                     : is_in_doubt(block)   ? stream_of(device, block->written)->bit
                                            : 0;
  pthread_mutex_unlock(&device->lock);
  return streams;
}
