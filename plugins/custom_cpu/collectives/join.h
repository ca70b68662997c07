/* How the ranks find each other, and all come to hold the same segment. */
#ifndef COLLECTIVES_JOIN_H
#define COLLECTIVES_JOIN_H

#include <poll.h>

#include "collectives/segment.h"

/* Other users of a machine can see a socket's name, so the key that admits a rank is apart. */
typedef struct {
  uint8_t name[16], key[16];
} communicator_id;

dsdk_status join_create_id(dsdk_device *device, void *unique_id, dsdk_sink *sink);

/* Whether one of the sockets became ready, or was closed, before `limit`. */
bool await_any(struct pollfd *sockets, nfds_t count, deadline limit);

/* Attaches `shared`, and returns when every rank has. If one fails, all are told why. */
dsdk_status join(segment *shared, const communicator_id *id, uint64_t timeout_ns, dsdk_sink *sink);

#endif
