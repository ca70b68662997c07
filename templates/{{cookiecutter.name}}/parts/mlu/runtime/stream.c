/* Streams and events. A wait that meets a fault stores the faulty command's tag in the sink, and
 * the host then names the op. */
#include "runtime/device.h"

static dsdk_status create_stream(dsdk_device *device, dsdk_stream **stream, dsdk_sink *sink) {
  mlu_queue *queue = NULL;
  mlu_result result = mlu_queue_create(device->card, &queue);
  *stream = (dsdk_stream *)queue;
  return checked(result, sink);
}

static void destroy_stream(dsdk_device *device, dsdk_stream *stream) {
  mlu_queue_destroy(queue_of(stream));
}

static dsdk_status wait_stream(dsdk_device *device, dsdk_stream *stream, uint64_t timeout_ns,
                               dsdk_sink *sink) {
  return checked(mlu_queue_sync(queue_of(stream), timeout_ns, &sink->correlation_id), sink);
}

static dsdk_status record_event(dsdk_device *device, dsdk_stream *stream, dsdk_event **event,
                                dsdk_sink *sink) {
  mlu_notifier *notifier = NULL;
  mlu_result result = mlu_notifier_place(queue_of(stream), &notifier);
  *event = (dsdk_event *)notifier;
  return checked(result, sink);
}

static void destroy_event(dsdk_device *device, dsdk_event *event) {
  mlu_notifier_release(notifier_of(event));
}

static dsdk_status wait_event(dsdk_device *device, dsdk_event *event, uint64_t timeout_ns,
                              dsdk_sink *sink) {
  return checked(mlu_notifier_sync(notifier_of(event), timeout_ns, &sink->correlation_id), sink);
}

static dsdk_status order_after(dsdk_device *device, dsdk_stream *stream, dsdk_event *event,
                               dsdk_sink *sink) {
  return checked(mlu_queue_wait(queue_of(stream), notifier_of(event)), sink);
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
