/* The profiler, on the card's tracing unit. Times stay in the card's ticks: the host calibrates. */
#include "runtime/device.h"

#define BATCH 64

static dsdk_status start(dsdk_device *device, uint64_t capacity, dsdk_sink *sink) {
  mlu_trace_enable(device->card, capacity);
  return DSDK_OK;
}

static dsdk_status stop(dsdk_device *device, dsdk_sink *sink) {
  mlu_trace_disable(device->card);
  return DSDK_OK;
}

static dsdk_trace_record record_of(const mlu_trace_entry *entry) {
  /* With no name, the host names a kernel or a copy by its correlation id. */
  dsdk_trace_record record = {
      .size = sizeof record,
      .kind = entry->kind == MLU_TRACE_KERNEL ? DSDK_TRACE_KERNEL : DSDK_TRACE_COPY,
      .correlation_id = entry->tag,
      .start = entry->start,
      .end = entry->end,
  };
  if (entry->kind == MLU_TRACE_MEMORY) {
    record.kind = DSDK_TRACE_COUNTER;
    record.name = "card memory in use";
    record.value = (double)entry->used_bytes;
  }
  return record;
}

static dsdk_status collect(dsdk_device *device, const dsdk_collector *collector, uint64_t *dropped,
                           dsdk_sink *sink) {
  mlu_trace_entry entries[BATCH];
  *dropped = 0;
  for (size_t count = BATCH; count == BATCH;) {
    count = mlu_trace_read(device->card, entries, BATCH, dropped);
    for (size_t i = 0; i < count; i++) {
      dsdk_trace_record record = record_of(&entries[i]);
      collector->record(collector->context, &record);
    }
  }
  return DSDK_OK;
}

static dsdk_status read_clock(dsdk_device *device, uint64_t *ticks, dsdk_sink *sink) {
  *ticks = mlu_clock(device->card);
  return DSDK_OK;
}

const dsdk_profiler_table profiler_table = {
    .size = sizeof profiler_table,
    .start = start,
    .stop = stop,
    .collect = collect,
    .read_clock = read_clock,
};
