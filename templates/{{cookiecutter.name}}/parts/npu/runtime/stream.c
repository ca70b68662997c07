/* Streams and events. The chip has one in-order queue, which all streams share, so a stream or
 * an event is only the ticket of its last command. No queued command can fail. */
#include "runtime/device.h"

struct dsdk_stream {
  npu_ticket last;
};

struct dsdk_event {
  npu_ticket last;
};

dsdk_status queued(dsdk_device *device, dsdk_stream *stream, npu_result result, dsdk_sink *sink) {
  npu_ticket ticket = npu_last_ticket(device->context);
  if (stream) {
    stream->last = ticket;
  } else { /* `extensions` offers no streams, so every call is synchronous */
    npu_wait(device->context, ticket, NPU_FOR_EVER);
  }
  return checked(result, sink);
}

static dsdk_status create_stream(dsdk_device *device, dsdk_stream **stream, dsdk_sink *sink) {
  *stream = host_new(device->host, sizeof **stream);
  return checked(*stream ? NPU_SUCCESS : NPU_NO_RESOURCES, sink);
}

static void destroy_stream(dsdk_device *device, dsdk_stream *stream) {
  host_delete(device->host, stream);
}

static dsdk_status wait_stream(dsdk_device *device, dsdk_stream *stream, uint64_t timeout_ns,
                               dsdk_sink *sink) {
  return checked(npu_wait(device->context, stream->last, timeout_ns), sink);
}

static dsdk_status record_event(dsdk_device *device, dsdk_stream *stream, dsdk_event **event,
                                dsdk_sink *sink) {
  *event = host_new(device->host, sizeof **event);
  if (!*event) return checked(NPU_NO_RESOURCES, sink);
  (*event)->last = stream->last;
  return DSDK_OK;
}

static void destroy_event(dsdk_device *device, dsdk_event *event) {
  host_delete(device->host, event);
}

static dsdk_status wait_event(dsdk_device *device, dsdk_event *event, uint64_t timeout_ns,
                              dsdk_sink *sink) {
  return checked(npu_wait(device->context, event->last, timeout_ns), sink);
}

static dsdk_status order_after(dsdk_device *device, dsdk_stream *stream, dsdk_event *event,
                               dsdk_sink *sink) {
  /* The queue already orders later commands. Waits on the stream must cover the event too. */
  if (event->last > stream->last) stream->last = event->last;
  return DSDK_OK;
}

const dsdk_stream_table stream_table = {
    .size = sizeof stream_table,
    .create_stream = create_stream,
    .destroy_stream = destroy_stream,
    .wait_stream = wait_stream,
    .record_event = record_event,
    .destroy_event = destroy_event,
    .wait_event = wait_event,
    .order_after = order_after,
};
