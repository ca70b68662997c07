/* Collectives in which all ranks take part go in rounds. In each, every rank offers a slot on its
 * board, waits for those of the others, and takes what it needs from them.
 *
 * A rank offers round n + 1 only after it has taken from round n. So whoever has seen all offers
 * of round n + 1 may write over round n: two slots suffice, and nothing is acknowledged.
 *
 * Between machines each rank has a copy of the boards, and is sent what it will take from them. */
#include "collectives/communicator.h"

/* One round of one call. A slot holds a piece of `piece` bytes, or one for each rank. */
typedef struct {
  const segment *shared;
  const call *work;
  uint64_t number, piece;
} round_state;

static char *place(const round_state *now, uint32_t owner, uint32_t position) {
  return board_slot(now->shared, owner, now->number)->data + position * now->piece;
}

#define EACH_RANK(rank) for (uint32_t rank = 0; rank < now->shared->rank_count; rank++)

/* ---- Broadcast and all-gather: a slot is one piece of this rank's part ---------------------- */

static uint64_t begin_of(const round_state *now) { return now->work->steps * now->piece; }

static uint64_t length_of(const round_state *now) {
  return bytes_from(now->work, begin_of(now), now->piece);
}

static void offer_own(const round_state *now) {
  if (!now->work->src) return;
  memcpy(place(now, now->shared->rank, 0), now->work->src + begin_of(now), length_of(now));
}

static void take_from(const round_state *now, uint32_t owner, char *part) {
  if (owner == now->shared->rank && part == now->work->src) return;
  memcpy(part + begin_of(now), place(now, owner, 0), length_of(now));
}

static frame needed_of_own(const round_state *now, uint32_t owner, uint32_t reader) {
  (void)reader;
  bool offers = now->work->is.kind == DSDK_COLLECTIVE_ALL_GATHER || owner == now->work->is.peer;
  return (frame){{{place(now, owner, 0), offers ? length_of(now) : 0}}};
}

static void take_broadcast(const round_state *now) {
  take_from(now, now->work->is.peer, now->work->dst);
}

static void take_gathered(const round_state *now) {
  EACH_RANK(rank) take_from(now, rank, now->work->dst + rank * now->work->bytes);
}

/* ---- All-to-all and reduce-scatter: position i is a piece of part i ------------------------- */

static const char *source_for(const round_state *now, uint32_t rank) {
  return now->work->src + rank * now->work->bytes + begin_of(now);
}

static void offer_parts(const round_state *now) {
  uint32_t me = now->shared->rank;
  EACH_RANK(rank) {
    if (rank != me) memcpy(place(now, me, rank), source_for(now, rank), length_of(now));
  }
}

static frame needed_of_parts(const round_state *now, uint32_t owner, uint32_t reader) {
  return (frame){{{place(now, owner, reader), length_of(now)}}};
}

static void take_parts(const round_state *now) {
  uint32_t me = now->shared->rank;
  EACH_RANK(rank) {
    char *to = now->work->dst + rank * now->work->bytes + begin_of(now);
    memcpy(to, rank == me ? source_for(now, me) : place(now, rank, me), length_of(now));
  }
}

/* Reduces `own` with what the others offer to this rank. */
static void reduce_offers(const round_state *now, char *out, const char *own, uint64_t bytes) {
  uint32_t me = now->shared->rank;
  const char *inputs[MAX_RANKS];
  EACH_RANK(rank) inputs[rank] = rank == me ? own : place(now, rank, me);
  call_reduce(now->work, out, inputs, now->shared->rank_count, bytes);
}

static void take_reduced_part(const round_state *now) {
  reduce_offers(now, now->work->dst + begin_of(now), source_for(now, now->shared->rank),
                length_of(now));
}

/* ---- All-reduce and reduce ----------------------------------------------------------------- */

/* The ranks reduce the pieces of the part in turn, so each element is computed once and all get
 * the same bits. Position i is this rank's term for rank i. Its own position has the result that
 * it computed in the round before. */

static uint64_t turn_of(const round_state *now, uint64_t step, uint32_t rank) {
  return (step * now->shared->rank_count + rank) * now->piece;
}

static void offer_terms(const round_state *now) {
  uint32_t me = now->shared->rank;
  EACH_RANK(rank) {
    uint64_t begin = turn_of(now, now->work->steps, rank);
    uint64_t bytes = bytes_from(now->work, begin, now->piece);
    if (rank != me && bytes) memcpy(place(now, me, rank), now->work->src + begin, bytes);
  }
}

static frame needed_of_terms(const round_state *now, uint32_t owner, uint32_t reader) {
  const call *work = now->work;
  uint64_t term = bytes_from(work, turn_of(now, work->steps, reader), now->piece), result = 0;
  if (work->steps > 0 && (work->is.kind == DSDK_COLLECTIVE_ALL_REDUCE || reader == work->is.peer)) {
    result = bytes_from(work, turn_of(now, work->steps - 1, owner), now->piece);
  }
  return (frame){{{place(now, owner, reader), term}, {place(now, owner, owner), result}}};
}

static void take_terms_and_results(const round_state *now) {
  const call *work = now->work;
  uint32_t me = now->shared->rank;
  if (work->dst && work->steps > 0) {
    EACH_RANK(rank) {
      uint64_t begin = turn_of(now, work->steps - 1, rank);
      uint64_t bytes = bytes_from(work, begin, now->piece);
      if (rank != me && bytes) memcpy(work->dst + begin, place(now, rank, rank), bytes);
    }
  }
  uint64_t begin = turn_of(now, work->steps, me), bytes = bytes_from(work, begin, now->piece);
  if (!bytes) return;
  char *result = board_slot(now->shared, me, now->number + 1)->data + me * now->piece;
  reduce_offers(now, work->dst ? work->dst + begin : result, work->src + begin, bytes);
  if (work->dst && work->is.kind == DSDK_COLLECTIVE_ALL_REDUCE) {
    memcpy(result, work->dst + begin, bytes);
  }
}

/* ---- Rounds -------------------------------------------------------------------------------- */

typedef enum { ONE_PIECE, PIECE_OF_EACH_PART, PIECES_IN_TURN } slot_use;

static const struct {
  slot_use use;
  void (*offer)(const round_state *now), (*take)(const round_state *now);
  frame (*needed)(const round_state *now, uint32_t owner, uint32_t reader);
} algorithms[] = {
    [DSDK_COLLECTIVE_ALL_REDUCE] = {PIECES_IN_TURN, offer_terms, take_terms_and_results,
                                    needed_of_terms},
    [DSDK_COLLECTIVE_REDUCE] = {PIECES_IN_TURN, offer_terms, take_terms_and_results,
                                needed_of_terms},
    [DSDK_COLLECTIVE_BROADCAST] = {ONE_PIECE, offer_own, take_broadcast, needed_of_own},
    [DSDK_COLLECTIVE_ALL_GATHER] = {ONE_PIECE, offer_own, take_gathered, needed_of_own},
    [DSDK_COLLECTIVE_REDUCE_SCATTER] = {PIECE_OF_EACH_PART, offer_parts, take_reduced_part,
                                        needed_of_parts},
    [DSDK_COLLECTIVE_ALL_TO_ALL] = {PIECE_OF_EACH_PART, offer_parts, take_parts, needed_of_parts},
};

static uint64_t divide_up(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

/* Sets the size of a piece, in whole cache lines, and returns the number of rounds. An empty call
 * takes one too, in which the ranks only compare their calls. */
static uint64_t plan(round_state *now) {
  uint64_t bytes = now->work->bytes, ranks = now->shared->rank_count;
  if (bytes == 0) return 1;
  slot_use use = algorithms[now->work->is.kind].use;
  uint64_t most = now->shared->board_bytes / CACHE_LINE / (use == ONE_PIECE ? 1 : ranks);
  uint64_t lines = divide_up(bytes, CACHE_LINE * (use == PIECES_IN_TURN ? ranks : 1));
  now->piece = CACHE_LINE * (lines < most ? lines : most);
  return divide_up(lines, most) + (use == PIECES_IN_TURN);
}

/* The ranks that have not offered this round of the same call. */
static rank_set absentees(dsdk_communicator *self, const round_state *now) {
  rank_set absent = 0;
  EACH_RANK(rank) {
    const slot *theirs = board_slot(now->shared, rank, now->number);
    if (theirs->number != now->number) {
      absent |= only(rank);
    } else if (!call_matches(now->work, &theirs->is)) {
      segment_disagree(&self->shared, now->work, rank, &theirs->is);
      return only(rank);
    }
  }
  return absent;
}

/* The same between machines, where this rank's offer must also have left. */
static rank_set remote_absentees(dsdk_communicator *self, const round_state *now) {
  const call *work = now->work;
  uint32_t me = now->shared->rank;
  EACH_RANK(rank) {
    if (self->untold & only(rank) && network_put(self->remote, rank, LANE_ROUNDS, work,
                                                 algorithms[work->is.kind].needed(now, me, rank))) {
      self->untold &= ~only(rank);
    }
    if (self->unheard & only(rank) &&
        network_get(self->remote, rank, LANE_ROUNDS, work,
                    algorithms[work->is.kind].needed(now, rank, me))) {
      self->unheard &= ~only(rank);
    }
  }
  return self->unheard ? self->unheard : self->untold;
}

rank_set advance_rounds(dsdk_communicator *self, call *work) {
  segment *shared = &self->shared;
  round_state now = {.shared = shared, .work = work};
  for (uint64_t rounds = plan(&now); work->steps < rounds; work->steps++) {
    now.number = self->finished + 1;
    if (self->offered < now.number) {
      if (work->bytes) algorithms[work->is.kind].offer(&now);
      slot *mine = board_slot(shared, shared->rank, now.number);
      mine->is = work->is;
      mine->number = self->offered = now.number;
      self->untold = self->unheard = all_of(shared->rank_count) & ~only(shared->rank);
      segment_ring(shared, self->untold);
    }
    rank_set absent = (self->remote ? remote_absentees : absentees)(self, &now);
    if (absent) return absent;
    if (work->bytes) algorithms[work->is.kind].take(&now);
    self->finished++;
    self->progress++;
  }
  return 0;
}
