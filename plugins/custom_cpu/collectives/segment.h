/* The memory that the ranks of a communicator share, and how they wake and watch each other.
 *
 * It is a file without a name, so the kernel frees it with the last rank, however that ends.
 * Ranks on several machines each have a private one instead, with boards and no channels. */
#ifndef COLLECTIVES_SEGMENT_H
#define COLLECTIVES_SEGMENT_H

#include "collectives/call.h"
#include "runtime/host.h"
#include "runtime/thread.h"

#define MAX_RANKS 64
typedef uint64_t rank_set;

static inline rank_set only(uint32_t rank) { return (rank_set)1 << rank; }
static inline uint32_t first_of(rank_set ranks) { return (uint32_t)__builtin_ctzll(ranks); }
static inline rank_set all_of(uint32_t count) { return UINT64_MAX >> (MAX_RANKS - count); }

/* One rank writes a slot, and then its number. Numbers start at 1. */
typedef struct {
  _Atomic uint64_t number;
  signature is;
  _Alignas(CACHE_LINE) char data[];
} slot;

#define CHANNEL_SLOTS 4

/* One rank's view of the segment. */
typedef struct {
  uint32_t rank, rank_count;
  uint32_t names[MAX_RANKS];           /* the number by which the user knows each rank */
  uint64_t board_bytes, channel_bytes; /* of the data in one slot of each sort */
  uint64_t boards, channels, bytes;    /* where those start, and where the segment ends */
  int file;                            /* or -1 */
  struct header *header;               /* the mapping, or NULL */
  uint32_t naps;
  pthread_mutex_t failing;
} segment;

void segment_init(segment *self, const dsdk_membership *membership);
void segment_destroy(segment *self);
/* One rank makes the file. Each rank then attaches to it. */
dsdk_status segment_create_file(segment *self, dsdk_sink *sink);
dsdk_status segment_attach(segment *self, dsdk_sink *sink);
/* In place of both, between machines. */
dsdk_status segment_map_privately(segment *self, dsdk_sink *sink);

/* Each rank has a board of two slots, which it writes in turn and all others read. */
slot *board_slot(const segment *self, uint32_t rank, uint64_t number);

/* From each rank to each other runs a channel: a ring of slots, and the last number taken. */
slot *channel_slot(const segment *self, uint32_t from, uint32_t to, uint64_t number);
_Atomic uint64_t *channel_taken(const segment *self, uint32_t from, uint32_t to);

/* To sleep, a rank arms its bell, looks once more for what it needs, and naps. Whoever writes
 * something that others may need rings them afterwards. */
void segment_arm(segment *self);
void segment_disarm(segment *self);
/* False if `ns` passed and nobody rang. */
bool segment_nap(segment *self, uint64_t ns);
void segment_ring(const segment *self, rank_set ranks);

/* Those of `ranks` that have died or have destroyed their communicator. */
rank_set segment_departed(const segment *self, rank_set ranks);
/* Whether all ranks nap, so that none will ever be rung. */
bool segment_is_deadlocked(const segment *self);

#define FAILURE_BYTES 200

/* Fails the communicator for all ranks, unless it has failed already. Any thread may call. */
DSDK_PRINTF(2, 3) void segment_fail(segment *self, const char *format, ...);
/* The same, because the call of `rank` does not match this rank's. */
void segment_disagree(segment *self, const call *work, uint32_t rank, const signature *theirs);
/* The same, because `rank` is gone. */
void segment_miss(segment *self, const call *work, uint32_t rank);
/* The reason for the failure, or NULL. */
const char *segment_failure(const segment *self);

#endif
