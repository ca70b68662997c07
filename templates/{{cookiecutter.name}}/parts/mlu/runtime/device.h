/* A card, as the rest of the plugin sees it. */
#pragma once

#include "driver/mlu.h"
#include "runtime/plugin.h"

#define THREADING DSDK_THREADING_CONCURRENT /* the driver is thread-safe */

struct dsdk_device {
  const dsdk_host *host;
  mlu_card *card;
};

/* A stream is a queue, and an event is a notifier. */
static inline mlu_queue *queue_of(dsdk_stream *stream) { return (mlu_queue *)stream; }
static inline mlu_notifier *notifier_of(dsdk_event *event) { return (mlu_notifier *)event; }

extern const dsdk_option_spec *const options[1];
extern const dsdk_memory_table memory_table;
extern const dsdk_stream_table stream_table;
extern const dsdk_profiler_table profiler_table;
extern const dsdk_collective_table collective_table;

/* A driver's result as a status. */
dsdk_status checked(mlu_result result, dsdk_sink *sink);
