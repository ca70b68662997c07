/* The graph extension. It fuses elementwise nodes of one shape; program.h says how. */
#ifndef GRAPH_COMPILER_H
#define GRAPH_COMPILER_H

#include "device_sdk.h"

extern const dsdk_graph_table graph_table;
extern const dsdk_symbolic_table symbolic_table;

#endif
