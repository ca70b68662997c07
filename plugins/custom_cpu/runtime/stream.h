/* Streams and events. Each stream is a queue with a thread of its own. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

#include "device_sdk.h"

extern const dsdk_stream_table stream_table;

/* The failures of a device's streams that next_failure has not yet reported. */
typedef struct {
  pthread_mutex_t lock;
  struct listed_failure *first, **end;
  bool incomplete; /* there was no memory to list one */
} failure_list;

void failures_init(failure_list *list);
void failures_destroy(dsdk_device *device);

/* A failure that it returns sticks to the stream. */
typedef dsdk_status task_function(void *arguments, dsdk_sink *sink);

/* Queues `run` with a copy of the `size` bytes at `arguments`. If the stream is idle and `cost`
 * is at most SMALL_COST, runs it at once instead; a failure is still left for the next wait. */
dsdk_status stream_submit(dsdk_stream *stream, task_function *run, void *arguments, size_t size,
                          int64_t cost, dsdk_sink *sink);

/* The same for work that waits for another process, which only the stream's thread may do for
 * long. If the stream is idle, `attempt` (which may be NULL) begins the work at once, and `run` is
 * queued only if that returns false. */
dsdk_status stream_submit_waiting(dsdk_stream *stream, bool (*attempt)(void *arguments),
                                  task_function *run, void *arguments, size_t size,
                                  dsdk_sink *sink);
