/* A communicator, and the two ways in which its data move. Neither ever waits: each does what can
 * be done now, and returns the ranks that it needs to hear from, or none once it has finished. */
#ifndef COLLECTIVES_COMMUNICATOR_H
#define COLLECTIVES_COMMUNICATOR_H

#include "collectives/segment.h"

/* The host orders a communicator's groups, so one thread at a time uses the counters. */
struct dsdk_communicator {
  segment shared;
  uint64_t timeout_ns;
  uint64_t progress;          /* grows with every slot that is written or read */
  uint64_t offered, finished; /* the numbers of this rank's last rounds */
  uint64_t sent[MAX_RANKS];
};

/* For a collective in which all ranks take part. */
rank_set advance_rounds(dsdk_communicator *self, call *work);

/* For a send or a receive. */
rank_set advance_message(dsdk_communicator *self, call *work);

/* Fails the communicator, because the call of `rank` does not match this rank's. */
static inline void disagree(dsdk_communicator *self, const call *work, uint32_t rank,
                            const signature *theirs) {
  segment_fail(&self->shared, "the ranks disagree: rank %u called %s, and rank %u %s",
               self->shared.rank, describe(&work->is).text, rank, describe(theirs).text);
}

#endif
