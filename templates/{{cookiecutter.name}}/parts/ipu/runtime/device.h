/* The device, as the rest of the plugin sees it. */
#pragma once

#include "driver/ipu.h"
#include "runtime/plugin.h"

#define THREADING DSDK_THREADING_SERIALISED /* calls of the driver must not overlap */

struct dsdk_device {
  const dsdk_host *host;
  ipu_chip *chip;
  struct weight *weights; /* see weights.h */
};

extern const dsdk_option_spec *const options[1];
extern const dsdk_graph_table graph_table;
extern const dsdk_symbolic_table symbolic_table;

/* A driver's result as a status. */
dsdk_status checked(ipu_result result, dsdk_sink *sink);
