/* The collectives extension, over shared memory on one machine and over TCP between several. */
#ifndef COLLECTIVES_COLLECTIVES_H
#define COLLECTIVES_COLLECTIVES_H

#include "device_sdk.h"

extern const dsdk_collective_table collective_table;

#endif
