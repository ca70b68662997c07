/* A communicator, and the two ways in which its data move. Neither ever waits: each does what can
 * be done now, and returns the ranks that it needs to hear from, or none once it has finished. */
#ifndef COLLECTIVES_COMMUNICATOR_H
#define COLLECTIVES_COMMUNICATOR_H

#include "collectives/network.h"

/* The host orders a communicator's groups, so one thread at a time uses the counters. */
struct dsdk_communicator {
  segment shared;
  network *remote; /* NULL on one machine */
  uint64_t timeout_ns;
  uint64_t progress;          /* grows with every slot that is written or read */
  uint64_t offered, finished; /* the numbers of this rank's last rounds */
  uint64_t sent[MAX_RANKS];
  rank_set untold, unheard; /* between machines: who lacks this rank's offer, and whose it lacks */
};

/* For a collective in which all ranks take part. */
rank_set advance_rounds(dsdk_communicator *self, call *work);

/* For a send or a receive. */
rank_set advance_message(dsdk_communicator *self, call *work);

#endif
