/* The TCP connections between ranks on several machines. Nothing here waits but network_nap. */
#ifndef COLLECTIVES_NETWORK_H
#define COLLECTIVES_NETWORK_H

#include <sys/uio.h>

#include "collectives/segment.h"

/* Each pair of ranks has a connection for each lane, so that none holds another up. */
typedef enum { LANE_ROUNDS, LANE_MESSAGES, LANE_ALARM, LANE_COUNT } lane;

/* The bytes that follow a call's signature on a connection. Both ends know their number. */
typedef struct {
  struct iovec spans[2];
} frame;

typedef struct {
  int socket;              /* or -1 */
  short stalled;           /* the poll events that a frame is waiting for */
  uint64_t sent, received; /* of the frames that are under way */
  signature theirs;
  bool has_ended; /* of an alarm lane: nothing more will come */
} connection;

typedef struct {
  segment *shared;
  uint64_t *progress; /* grows whenever bytes move */
  atomic_bool alarmed;
  connection to[MAX_RANKS][LANE_COUNT];
} network;

void network_init(network *self, segment *shared, uint64_t *progress);
void network_close(network *self);

/* Each moves as much of a frame as it can, and returns whether that was the rest of it. A lost
 * connection fails the segment, and so does the frame of another call than `work`. */
bool network_put(network *self, uint32_t rank, lane which, const call *work, frame bytes);
bool network_get(network *self, uint32_t rank, lane which, const call *work, frame bytes);

/* Sleeps until a frame can move on, another rank reports a failure, or `limit` has passed. */
void network_nap(network *self, deadline limit);

/* Tells the other ranks why the segment has failed. Any thread may call. */
void network_raise_alarm(network *self);

#endif
