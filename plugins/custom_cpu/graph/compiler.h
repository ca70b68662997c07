/* The graph extension. It fuses elementwise nodes of one shape; program.h says how. */
#pragma once

#include "device_sdk.h"

extern const dsdk_graph_table graph_table;
extern const dsdk_symbolic_table symbolic_table;
