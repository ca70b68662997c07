/* The collectives extension, for ranks on one machine. */
#ifndef COLLECTIVES_COLLECTIVES_H
#define COLLECTIVES_COLLECTIVES_H

#include "device_sdk.h"

extern const dsdk_collective_table collective_table;

#endif
