/* The table, and the life of a group: start reading here. */
#include "collectives/collectives.h"

#include "collectives/communicator.h"
#include "collectives/join.h"
#include "collectives/network_join.h"
#include "runtime/plugin.h"
#include "runtime/stream.h"

#define NAP_NS 50000000 /* how often a rank that waits looks for the dead */

typedef struct {
  const dsdk_host *host;
  dsdk_communicator *communicator;
  trace_ticket ticket;
  bool started;
  uint64_t start;
  rank_set awaited;
  uint32_t first, count; /* the calls before `first` have finished */
  call calls[];
} group;

/* ---- Progress ------------------------------------------------------------------------------ */

/* Does all that needs no wait, and returns whether that was anything. Calls keep their order
 * among the rounds and within each channel, and otherwise none holds another up. */
static bool advance(void *argument) {
  group *self = argument;
  dsdk_communicator *communicator = self->communicator;
  uint64_t before = communicator->progress;
  rank_set in_rounds = 0, to_send = 0, to_receive = 0;
  for (uint32_t i = self->first; i < self->count; i++) {
    call *work = &self->calls[i];
    if (work->finished) continue;
    if (is_message(work)) {
      rank_set *stalled = work->is.kind == DSDK_COLLECTIVE_SEND ? &to_send : &to_receive;
      if (*stalled & only(work->is.peer)) continue;
      rank_set awaited = advance_message(communicator, work);
      work->finished = !awaited;
      *stalled |= awaited;
    } else if (!in_rounds) {
      in_rounds = advance_rounds(communicator, work);
      work->finished = !in_rounds;
    }
  }
  while (self->first < self->count && self->calls[self->first].finished) self->first++;
  self->awaited = in_rounds | to_send | to_receive;
  return communicator->progress != before;
}

static description describe_wait(const group *self) {
  return describe(&self->calls[self->first].is, self->communicator->shared.names);
}

static void time_out(const group *self) {
  segment *shared = &self->communicator->shared;
  segment_fail(shared, "rank %u waited for rank %u past the time-out of %g s, in %s",
               shared->names[shared->rank], shared->names[first_of(self->awaited)],
               (double)self->communicator->timeout_ns / 1e9, describe_wait(self).text);
}

/* After a nap that nobody ended: fails the communicator if more waiting is in vain. Returns
 * whether the group moved after all. */
static bool investigate(group *self, deadline limit) {
  segment *shared = &self->communicator->shared;
  bool deadlocked = segment_is_deadlocked(shared);
  rank_set suspects = deadlocked ? all_of(shared->rank_count) : self->awaited;
  rank_set departed = segment_departed(shared, suspects);
  segment_disarm(shared);
  if (advance(self)) return true; /* a rank may do its share and then leave */
  if (!deadlocked) departed &= self->awaited;

  if (departed) {
    segment_miss(shared, &self->calls[self->first], first_of(departed));
  } else if (deadlocked) {
    segment_fail(shared, "the ranks disagree: all wait for each other, rank %u for rank %u in %s",
                 shared->names[shared->rank], shared->names[first_of(self->awaited)],
                 describe_wait(self).text);
  } else if (monotonic_ns() >= limit) {
    time_out(self);
  }
  return false;
}

/* Returns when the group has moved, or the communicator has failed. */
static void sleep_until_progress(group *self) {
  segment *shared = &self->communicator->shared;
  uint64_t timeout_ns = self->communicator->timeout_ns;
  deadline limit = deadline_after(timeout_ns);
  for (;;) {
    segment_arm(shared);
    if (advance(self) || segment_failure(shared)) break;
    if (segment_nap(shared, timeout_ns < NAP_NS ? timeout_ns : NAP_NS)) continue;
    if (investigate(self, limit)) break;
  }
  segment_disarm(shared);
}

/* The same between machines. */
static void poll_until_progress(group *self) {
  dsdk_communicator *communicator = self->communicator;
  deadline limit = deadline_after(communicator->timeout_ns);
  while (!advance(self) && !segment_failure(&communicator->shared)) {
    if (monotonic_ns() >= limit) time_out(self);
    deadline look = deadline_after(NAP_NS); /* for an abort by another thread */
    network_nap(communicator->remote, look < limit ? look : limit);
  }
}

/* ---- A group on its stream ----------------------------------------------------------------- */

/* False if the communicator had failed before the group's turn came. */
static bool start(group *self) {
  if (self->started) return true;
  self->start = trace_begin(&self->ticket);
  if (segment_failure(&self->communicator->shared)) return false;
  advance(self);
  return self->started = true;
}

static void end(group *self) {
  trace_end(&self->ticket, DSDK_TRACE_KERNEL, NULL, self->start);
  host_free(self->host, self);
}

static bool finishes(void *argument) {
  group *self = argument;
  advance(self);
  return !self->awaited;
}

/* On the caller's thread. When the ranks arrive together, no other thread has to wake. */
static bool attempt_group(void *arguments) {
  group *self = *(group **)arguments;
  if (!start(self) || (self->awaited && !spin_until(finishes, self))) return false;
  end(self);
  return true;
}

static dsdk_status run_group(void *arguments, dsdk_sink *sink) {
  group *self = *(group **)arguments;
  const segment *shared = &self->communicator->shared;
  network *remote = self->communicator->remote;
  bool going = start(self);
  while (going && self->awaited) {
    if (!spin_until(advance, self)) (remote ? poll_until_progress : sleep_until_progress)(self);
    if (self->awaited && segment_failure(shared)) {
      going = finishes(self); /* a rank may do its share and then fail */
    }
  }
  if (!going && remote) network_raise_alarm(remote);
  end(self);
  return going ? DSDK_OK : dsdk_fail(sink, DSDK_FAILED, "%s", segment_failure(shared));
}

/* ---- The extension ------------------------------------------------------------------------- */

static dsdk_status launch(dsdk_device *device, dsdk_stream *stream, dsdk_communicator *communicator,
                          const dsdk_collective *const *collectives, uint32_t count,
                          dsdk_sink *sink) {
  group *self = host_allocate(device->host, sizeof *self + count * sizeof(call));
  if (!self) return out_of_host_memory(sink);
  self->host = device->host;
  self->communicator = communicator;
  self->ticket = trace_ticket_for(&device->tracer, sink->correlation_id);
  self->count = count;

  const segment *shared = &communicator->shared;
  dsdk_status status = DSDK_OK;
  uint64_t cost = 0;
  for (uint32_t i = 0; i < count && status == DSDK_OK; i++) {
    status = call_prepare(&self->calls[i], collectives[i], device->simd, shared->rank,
                          shared->rank_count, sink);
    cost += collectives[i]->count * shared->rank_count;
  }
  if (status == DSDK_OK) {
    status = stream_submit_waiting(stream, cost <= SMALL_COST ? attempt_group : NULL, run_group,
                                   &self, sizeof self, sink);
  }
  if (status != DSDK_OK) host_free(device->host, self);
  return status;
}

static void destroy_communicator(dsdk_device *device, dsdk_communicator *communicator) {
  if (communicator->remote) network_close(communicator->remote);
  host_free(device->host, communicator->remote);
  segment_destroy(&communicator->shared);
  host_free(device->host, communicator);
}

static dsdk_status connect_ranks(dsdk_device *device, dsdk_communicator *self,
                                 const dsdk_membership *membership, dsdk_sink *sink) {
  if (membership->machine_count <= 1) {
    return join(&self->shared, membership->unique_id, self->timeout_ns, sink);
  }
  if (!(self->remote = host_allocate(device->host, sizeof(network)))) {
    return out_of_host_memory(sink);
  }
  network_init(self->remote, &self->shared, &self->progress);
  dsdk_status status = segment_map_privately(&self->shared, sink);
  return status == DSDK_OK ? network_join(self->remote, membership, sink) : status;
}

static dsdk_status create_communicator(dsdk_device *device, const dsdk_membership *given,
                                       dsdk_communicator **communicator, dsdk_sink *sink) {
  dsdk_membership membership;
  dsdk_read_struct(&membership, sizeof membership, given);
  uint32_t rank = membership.rank, rank_count = membership.rank_count;
  if (rank_count < 2 || rank >= rank_count) {
    return dsdk_fail(sink, DSDK_INVALID_ARGUMENT, "a communicator cannot have rank %u of %u", rank,
                     rank_count);
  }
  if (membership.machine_count > 1 && !(membership.address && membership.share)) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "ranks on %u machines need their addresses",
                     membership.machine_count);
  }
  if (rank_count > MAX_RANKS) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "a communicator has at most %d ranks, not %u",
                     MAX_RANKS, rank_count);
  }
  dsdk_communicator *self = host_allocate(device->host, sizeof *self);
  if (!self) return out_of_host_memory(sink);
  self->timeout_ns = membership.timeout_ns;
  segment_init(&self->shared, &membership);
  dsdk_status status = connect_ranks(device, self, &membership, sink);
  if (status != DSDK_OK) {
    destroy_communicator(device, self);
    return status;
  }
  *communicator = self;
  return DSDK_OK;
}

static void abort_communicator(dsdk_device *device, dsdk_communicator *communicator) {
  (void)device;
  segment *shared = &communicator->shared;
  segment_fail(shared, "rank %u aborted the communicator", shared->names[shared->rank]);
  if (communicator->remote) network_raise_alarm(communicator->remote);
}

const dsdk_collective_table collective_table = {
    .size = sizeof(dsdk_collective_table),
    .unique_id_bytes = sizeof(communicator_id),
    .create_unique_id = join_create_id,
    .create_communicator = create_communicator,
    .destroy_communicator = destroy_communicator,
    .launch = launch,
    .abort = abort_communicator,
};
