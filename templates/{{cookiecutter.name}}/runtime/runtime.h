/* What the runtime shares with the kernels. */
#ifndef RUNTIME_H
#define RUNTIME_H

#include "device_sdk.h"
#include "driver/npu.h"

struct dsdk_device {
  const dsdk_host *host;
  npu_context *context;
};

extern const dsdk_stream_table stream_table;

/* A driver's result as a status. */
dsdk_status checked(npu_result result, dsdk_sink *sink);
/* The same, for a command that was queued on behalf of `stream`. */
dsdk_status queued(dsdk_device *device, dsdk_stream *stream, npu_result result, dsdk_sink *sink);

#endif
