/* Collectives, on the communication library. What is declined here goes through host memory. */
#include <stdbool.h>

#include "driver/mcl.h"
#include "runtime/device.h"

static mcl_comm *comm_of(dsdk_communicator *communicator) { return (mcl_comm *)communicator; }

static dsdk_status create_unique_id(dsdk_device *device, void *unique_id, dsdk_sink *sink) {
  return checked(mcl_get_unique_id(unique_id), sink);
}

static dsdk_status create_communicator(dsdk_device *device, const dsdk_membership *member,
                                       dsdk_communicator **communicator, dsdk_sink *sink) {
  if (member->machine_count > 1 || member->rank_count > MCL_MAX_RANKS) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "at most %d ranks, on one machine", MCL_MAX_RANKS);
  }
  mcl_comm *comm = NULL;
  mlu_result result =
      mcl_comm_init(&comm, member->unique_id, member->rank, member->rank_count, member->timeout_ns);
  *communicator = (dsdk_communicator *)comm;
  return checked(result, sink);
}

static void destroy_communicator(dsdk_device *device, dsdk_communicator *communicator) {
  mcl_comm_destroy(comm_of(communicator));
}

static void abort_communicator(dsdk_device *device, dsdk_communicator *communicator) {
  mcl_comm_abort(comm_of(communicator));
}

/* The dtypes that the library reduces, with its op for a sum, a product, a minimum and a maximum.
 * It has no bools, but on bytes that hold 0 or 1 a maximum is an or. */
typedef struct {
  uint8_t code, bits;
  mcl_type type;
  mcl_op ops[4];
} reducible;

static const reducible reducibles[] = {
    {DSDK_BOOL, 8, MCL_UINT8, {MCL_MAX, MCL_MIN, MCL_MIN, MCL_MAX}},
    {DSDK_UINT, 8, MCL_UINT8, {MCL_SUM, MCL_PROD, MCL_MIN, MCL_MAX}},
    {DSDK_INT, 32, MCL_INT32, {MCL_SUM, MCL_PROD, MCL_MIN, MCL_MAX}},
    {DSDK_INT, 64, MCL_INT64, {MCL_SUM, MCL_PROD, MCL_MIN, MCL_MAX}},
    {DSDK_FLOAT, 32, MCL_FLOAT32, {MCL_SUM, MCL_PROD, MCL_MIN, MCL_MAX}},
    {DSDK_FLOAT, 64, MCL_FLOAT64, {MCL_SUM, MCL_PROD, MCL_MIN, MCL_MAX}},
};

static const reducible *find_reducible(dsdk_dtype dtype) {
  for (size_t i = 0; i < sizeof reducibles / sizeof *reducibles; i++) {
    if (reducibles[i].code == dtype.code && reducibles[i].bits == dtype.bits) return &reducibles[i];
  }
  return NULL;
}

static dsdk_status check(const dsdk_collective *c, dsdk_sink *sink) {
  if (c->kind > DSDK_COLLECTIVE_RECEIVE || c->reduction > DSDK_REDUCTION_MAX) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "the kind or the reduction is unknown");
  }
  bool reduces = c->kind == DSDK_COLLECTIVE_ALL_REDUCE || c->kind == DSDK_COLLECTIVE_REDUCE ||
                 c->kind == DSDK_COLLECTIVE_REDUCE_SCATTER;
  if (!reduces || find_reducible(c->dtype)) return DSDK_OK;
  return dsdk_fail(sink, DSDK_UNSUPPORTED,
                   "only bool, uint8, int32, int64, float32 and float64 are reduced");
}

static void record(mcl_comm *comm, const dsdk_collective *c) {
  mlu_address src = c->src + c->src_offset, dst = c->dst + c->dst_offset;
  uint64_t bytes = c->count * (c->dtype.bits / 8);
  const reducible *as = find_reducible(c->dtype);
  switch (c->kind) {
    case DSDK_COLLECTIVE_ALL_REDUCE:
      mcl_all_reduce(comm, src, dst, c->count, as->type, as->ops[c->reduction]);
      break;
    case DSDK_COLLECTIVE_REDUCE:
      mcl_reduce(comm, src, dst, c->count, as->type, as->ops[c->reduction], c->peer);
      break;
    case DSDK_COLLECTIVE_REDUCE_SCATTER:
      mcl_reduce_scatter(comm, src, dst, c->count, as->type, as->ops[c->reduction]);
      break;
    case DSDK_COLLECTIVE_BROADCAST: mcl_broadcast(comm, src, dst, bytes, c->peer); break;
    case DSDK_COLLECTIVE_ALL_GATHER: mcl_all_gather(comm, src, dst, bytes); break;
    case DSDK_COLLECTIVE_ALL_TO_ALL: mcl_all_to_all(comm, src, dst, bytes); break;
    case DSDK_COLLECTIVE_SEND: mcl_send(comm, src, bytes, c->peer); break;
    case DSDK_COLLECTIVE_RECEIVE: mcl_recv(comm, dst, bytes, c->peer); break;
  }
}

/* The whole group is checked first, because a call that fails must have queued nothing. */
static dsdk_status launch(dsdk_device *device, dsdk_stream *stream, dsdk_communicator *communicator,
                          const dsdk_collective *const *collectives, uint32_t count,
                          dsdk_sink *sink) {
  for (uint32_t i = 0; i < count; i++) {
    dsdk_status status = check(collectives[i], sink);
    if (status != DSDK_OK) return status;
  }
  mcl_comm *comm = comm_of(communicator);
  mcl_group_start(comm);
  for (uint32_t i = 0; i < count; i++) record(comm, collectives[i]);
  return checked(mcl_group_end(comm, queue_of(stream), sink->correlation_id), sink);
}

const dsdk_collective_table collective_table = {
    .size = sizeof collective_table,
    .unique_id_bytes = sizeof(mcl_unique_id),
    .create_unique_id = create_unique_id,
    .create_communicator = create_communicator,
    .destroy_communicator = destroy_communicator,
    .launch = launch,
    .abort = abort_communicator,
};
