/* The device, as the rest of the plugin sees it. */
#pragma once

#include "driver/npu.h"
#include "runtime/plugin.h"

#define THREADING DSDK_THREADING_SERIALISED /* calls on a context must not overlap */

struct dsdk_device {
  const dsdk_host *host;
  npu_context *context;
};

extern const dsdk_option_spec *const options[1];
extern const dsdk_stream_table stream_table;

/* A driver's result as a status. */
dsdk_status checked(npu_result result, dsdk_sink *sink);
/* The same, for a command that was queued on behalf of `stream`. */
dsdk_status queued(dsdk_device *device, dsdk_stream *stream, npu_result result, dsdk_sink *sink);
