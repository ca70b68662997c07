/* The SIMULATED communication library. Each rank sends every other what that one needs, and when
 * all of a group has arrived, puts its own results together. */
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "driver/simulation/links.h"
#include "driver/simulation/memory.h"

enum { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, ALL_TO_ALL, SEND, RECV };

typedef struct {
  sim_label is;
  mlu_address src, dst;
  uint32_t peer; /* of a send or a receive */
  char *parts;   /* what has arrived from each rank */
} call;

typedef struct {
  mcl_comm *comm;
  call *calls;
  size_t count;
  bool incomplete;
} group;

struct mcl_comm {
  uint32_t rank, rank_count;
  sim_links links;
  _Atomic mlu_result broken;
  group recording;
};

/* ---- Reductions ---------------------------------------------------------------------------- */

/* Sums and products are computed in `Wrapping`, and a NaN wins every comparison. */
#define REDUCTION(name, T, Wrapping)                                           \
  static void name(void *total, const void *term, uint64_t bytes, mcl_op op) { \
    for (uint64_t i = 0; i < bytes / sizeof(T); i++) {                         \
      T a = ((T *)total)[i], b = ((const T *)term)[i];                         \
      bool keeps = a != a || (op == MCL_MIN ? a <= b : a >= b);                \
      ((T *)total)[i] = op == MCL_SUM    ? (T)((Wrapping)a + (Wrapping)b)      \
                        : op == MCL_PROD ? (T)((Wrapping)a * (Wrapping)b)      \
                                         : (keeps ? a : b);                    \
    }                                                                          \
  }

REDUCTION(reduce_uint8, uint8_t, uint8_t)
REDUCTION(reduce_int32, int32_t, uint32_t)
REDUCTION(reduce_int64, int64_t, uint64_t)
REDUCTION(reduce_float32, float, float)
REDUCTION(reduce_float64, double, double)

static const struct {
  uint64_t size;
  void (*reduce)(void *total, const void *term, uint64_t bytes, mcl_op op);
} types[] = {
    [MCL_UINT8] = {1, reduce_uint8},     [MCL_INT32] = {4, reduce_int32},
    [MCL_INT64] = {8, reduce_int64},     [MCL_FLOAT32] = {4, reduce_float32},
    [MCL_FLOAT64] = {8, reduce_float64},
};

/* ---- Running a group ----------------------------------------------------------------------- */

static uint64_t bytes_between(const sim_label *is, uint32_t from, uint32_t to) {
  if (is->kind == BROADCAST) return from == is->root ? is->bytes : 0;
  return is->kind != REDUCE || to == is->root ? is->bytes : 0;
}

/* Writes the call's transfers at `next`, and returns their end. */
static sim_transfer *plan(const mcl_comm *comm, const call *c, sim_transfer *next) {
  const sim_links *links = &comm->links;
  if (c->is.kind >= SEND) {
    bool sending = c->is.kind == SEND;
    int link = (sending ? links->out : links->in)[c->peer][SIM_MESSAGE_LANE];
    *next = (sim_transfer){.link = link,
                           .sending = sending,
                           .data = sim_pointer(sending ? c->src : c->dst),
                           .bytes = c->is.bytes,
                           .label = {.bytes = c->is.bytes}};
    return next + 1;
  }
  uint64_t stride = c->is.kind == REDUCE_SCATTER || c->is.kind == ALL_TO_ALL ? c->is.bytes : 0;
  for (uint32_t peer = 0; peer < comm->rank_count; peer++) {
    *next++ = (sim_transfer){.link = links->out[peer][SIM_COLLECTIVE_LANE],
                             .sending = true,
                             .data = sim_pointer(c->src + peer * stride),
                             .bytes = bytes_between(&c->is, comm->rank, peer),
                             .label = c->is};
    *next++ = (sim_transfer){.link = links->in[peer][SIM_COLLECTIVE_LANE],
                             .data = c->parts + peer * c->is.bytes,
                             .bytes = bytes_between(&c->is, peer, comm->rank),
                             .label = c->is};
  }
  return next;
}

static void deliver(const mcl_comm *comm, const call *c) {
  uint64_t bytes = c->is.bytes;
  if (c->is.kind >= SEND || bytes_between(&c->is, c->is.root, comm->rank) == 0) return;
  if (c->is.kind == ALL_GATHER || c->is.kind == ALL_TO_ALL) {
    memcpy(sim_pointer(c->dst), c->parts, comm->rank_count * bytes);
  } else if (c->is.kind == BROADCAST) {
    memcpy(sim_pointer(c->dst), c->parts + c->is.root * bytes, bytes);
  } else {
    for (uint32_t peer = 1; peer < comm->rank_count; peer++) {
      types[c->is.type].reduce(c->parts, c->parts + peer * bytes, bytes, c->is.op);
    }
    memcpy(sim_pointer(c->dst), c->parts, bytes);
  }
}

static mlu_result exchange(const group *g) {
  sim_transfer *transfers = calloc(2 * g->comm->rank_count * g->count, sizeof *transfers);
  if (!transfers) return MLU_NO_RESOURCES;
  sim_transfer *end = transfers;
  for (size_t i = 0; i < g->count; i++) end = plan(g->comm, &g->calls[i], end);
  mlu_result result = sim_links_transfer(&g->comm->links, transfers, (size_t)(end - transfers));
  for (size_t i = 0; i < g->count && result == MLU_SUCCESS; i++) deliver(g->comm, &g->calls[i]);
  free(transfers);
  return result;
}

static void release(const group *g) {
  for (size_t i = 0; i < g->count; i++) free(g->calls[i].parts);
  free(g->calls);
}

/* Keeps the first reason. Cutting the links tells the other ranks. */
static void break_comm(mcl_comm *comm, mlu_result reason) {
  if (comm->broken == MLU_SUCCESS) comm->broken = reason;
  sim_links_cut(&comm->links);
}

static mlu_result run_group(const void *arguments) {
  const group *g = arguments;
  bool works = g->comm->broken == MLU_SUCCESS;
  mlu_result result = works ? exchange(g) : MLU_PEER_LOST;
  release(g);
  if (result == MLU_SUCCESS) return MLU_SUCCESS;
  break_comm(g->comm, result);
  return g->comm->broken;
}

/* ---- Recording a group --------------------------------------------------------------------- */

void mcl_group_start(mcl_comm *comm) { comm->recording = (group){.comm = comm}; }

mlu_result mcl_group_end(mcl_comm *comm, mlu_queue *queue, mlu_tag tag) {
  const group *g = &comm->recording;
  mlu_result result =
      g->incomplete ? MLU_NO_RESOURCES : mlu_invoke(queue, tag, run_group, g, sizeof *g);
  if (result != MLU_SUCCESS) release(g);
  return result;
}

static void record(mcl_comm *comm, sim_label is, mlu_address src, mlu_address dst, uint32_t peer) {
  group *g = &comm->recording;
  call *calls = realloc(g->calls, (g->count + 1) * sizeof *calls);
  if (calls) g->calls = calls;
  char *parts = calls ? malloc((is.kind >= SEND ? 0 : comm->rank_count * is.bytes) + 1) : NULL;
  if (parts) calls[g->count++] = (call){is, src, dst, peer, parts};
  g->incomplete |= !parts;
}

void mcl_all_reduce(mcl_comm *comm, mlu_address src, mlu_address dst, uint64_t count, mcl_type type,
                    mcl_op op) {
  record(comm, (sim_label){ALL_REDUCE, type, op, 0, count * types[type].size}, src, dst, 0);
}

void mcl_reduce(mcl_comm *comm, mlu_address src, mlu_address dst, uint64_t count, mcl_type type,
                mcl_op op, uint32_t root) {
  record(comm, (sim_label){REDUCE, type, op, root, count * types[type].size}, src, dst, 0);
}

void mcl_reduce_scatter(mcl_comm *comm, mlu_address src, mlu_address dst, uint64_t count,
                        mcl_type type, mcl_op op) {
  record(comm, (sim_label){REDUCE_SCATTER, type, op, 0, count * types[type].size}, src, dst, 0);
}

void mcl_broadcast(mcl_comm *comm, mlu_address src, mlu_address dst, uint64_t bytes,
                   uint32_t root) {
  record(comm, (sim_label){.kind = BROADCAST, .root = root, .bytes = bytes}, src, dst, 0);
}

void mcl_all_gather(mcl_comm *comm, mlu_address src, mlu_address dst, uint64_t bytes) {
  record(comm, (sim_label){.kind = ALL_GATHER, .bytes = bytes}, src, dst, 0);
}

void mcl_all_to_all(mcl_comm *comm, mlu_address src, mlu_address dst, uint64_t bytes) {
  record(comm, (sim_label){.kind = ALL_TO_ALL, .bytes = bytes}, src, dst, 0);
}

void mcl_send(mcl_comm *comm, mlu_address src, uint64_t bytes, uint32_t peer) {
  record(comm, (sim_label){.kind = SEND, .bytes = bytes}, src, 0, peer);
}

void mcl_recv(mcl_comm *comm, mlu_address dst, uint64_t bytes, uint32_t peer) {
  record(comm, (sim_label){.kind = RECV, .bytes = bytes}, 0, dst, peer);
}

/* ---- Communicators ------------------------------------------------------------------------- */

mlu_result mcl_get_unique_id(mcl_unique_id *id) {
  return getrandom(id, sizeof *id, 0) == sizeof *id ? MLU_SUCCESS : MLU_NO_RESOURCES;
}

mlu_result mcl_comm_init(mcl_comm **result, const mcl_unique_id *id, uint32_t rank,
                         uint32_t rank_count, uint64_t timeout_ns) {
  mcl_comm *comm = calloc(1, sizeof *comm);
  if (!comm) return MLU_NO_RESOURCES;
  comm->rank = rank;
  comm->rank_count = rank_count;
  mlu_result opened = sim_links_open(&comm->links, id, rank, rank_count, timeout_ns);
  if (opened == MLU_SUCCESS) {
    *result = comm;
  } else {
    mcl_comm_destroy(comm);
  }
  return opened;
}

void mcl_comm_abort(mcl_comm *comm) { break_comm(comm, MLU_ABORTED); }

void mcl_comm_destroy(mcl_comm *comm) {
  sim_links_close(&comm->links);
  free(comm);
}
