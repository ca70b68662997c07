/* How ranks on several machines connect to each other. */
#ifndef COLLECTIVES_NETWORK_JOIN_H
#define COLLECTIVES_NETWORK_JOIN_H

#include "collectives/network.h"

/* Opens every connection of `self`. Nothing listens any more when it returns. */
dsdk_status network_join(network *self, const dsdk_membership *membership, dsdk_sink *sink);

#endif
