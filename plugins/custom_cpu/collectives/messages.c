/* Sends and receives. A message passes through its pair's channel in pieces, and an empty one is
 * one piece. A send has finished when its last piece is in the channel. */
#include "collectives/communicator.h"

static bool put(dsdk_communicator *self, const call *work, uint64_t begin, uint64_t bytes) {
  uint32_t me = self->shared.rank, peer = work->is.peer;
  uint64_t number = self->sent[peer] + 1;
  if (number > *channel_taken(&self->shared, me, peer) + CHANNEL_SLOTS) return false;
  slot *piece = channel_slot(&self->shared, me, peer, number);
  if (bytes) memcpy(piece->data, work->src + begin, bytes);
  piece->is = work->is;
  piece->number = self->sent[peer] = number;
  return true;
}

static bool get(dsdk_communicator *self, const call *work, uint64_t begin, uint64_t bytes) {
  uint32_t me = self->shared.rank, peer = work->is.peer;
  _Atomic uint64_t *taken = channel_taken(&self->shared, peer, me);
  uint64_t number = *taken + 1;
  const slot *piece = channel_slot(&self->shared, peer, me, number);
  if (piece->number != number) return false;
  if (!call_matches(work, &piece->is)) {
    segment_disagree(&self->shared, work, peer, &piece->is);
    return false;
  }
  if (bytes) memcpy(work->dst + begin, piece->data, bytes);
  *taken = number;
  return true;
}

/* Between machines it is one frame, which the sockets buffer. */
static bool move_frame(network *remote, const call *work) {
  bool sends = work->is.kind == DSDK_COLLECTIVE_SEND;
  frame whole = {{{sends ? (char *)work->src : work->dst, work->bytes}}};
  return (sends ? network_put : network_get)(remote, work->is.peer, LANE_MESSAGES, work, whole);
}

rank_set advance_message(dsdk_communicator *self, call *work) {
  uint64_t piece = self->shared.channel_bytes;
  rank_set peer = only(work->is.peer);
  if (self->remote) return move_frame(self->remote, work) ? 0 : peer;
  do {
    uint64_t begin = work->steps * piece, bytes = bytes_from(work, begin, piece);
    if (!(work->is.kind == DSDK_COLLECTIVE_SEND ? put : get)(self, work, begin, bytes)) return peer;
    segment_ring(&self->shared, peer);
    self->progress++;
  } while (++work->steps * piece < work->bytes);
  return 0;
}
