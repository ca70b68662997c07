/* How the ranks find each other, and all come to hold the same segment. */
#ifndef COLLECTIVES_JOIN_H
#define COLLECTIVES_JOIN_H

#include "collectives/segment.h"

#define UNIQUE_ID_BYTES 16

dsdk_status join_create_id(dsdk_device *device, void *unique_id, dsdk_sink *sink);

/* Attaches `shared`, and returns when every rank has. If one fails, all are told why. */
dsdk_status join(segment *shared, const void *unique_id, uint64_t timeout_ns, dsdk_sink *sink);

#endif
