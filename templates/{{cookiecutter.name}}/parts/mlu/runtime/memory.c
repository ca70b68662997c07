/* Memory, and copies. Each command is tagged with the call's correlation id, which comes back in
 * the trace. */
#include "runtime/device.h"

dsdk_status allocate(dsdk_device *device, uint64_t bytes, dsdk_memory *memory, dsdk_sink *sink) {
  return checked(mlu_malloc(device->card, bytes, memory), sink);
}

void deallocate(dsdk_device *device, dsdk_memory memory) { mlu_free(device->card, memory); }

dsdk_status upload(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst, uint64_t dst_offset,
                   const void *src, uint64_t bytes, dsdk_sink *sink) {
  mlu_tag tag = sink->correlation_id;
  return checked(mlu_write(queue_of(stream), tag, dst + dst_offset, src, bytes), sink);
}

dsdk_status download(dsdk_device *device, dsdk_stream *stream, void *dst, dsdk_memory src,
                     uint64_t src_offset, uint64_t bytes, dsdk_sink *sink) {
  mlu_tag tag = sink->correlation_id;
  return checked(mlu_read(queue_of(stream), tag, dst, src + src_offset, bytes), sink);
}

static dsdk_status copy_peer(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                             uint64_t dst_offset, dsdk_device *src_device, dsdk_memory src,
                             uint64_t src_offset, uint64_t bytes, dsdk_sink *sink) {
  mlu_result result = mlu_copy(queue_of(stream), sink->correlation_id, dst + dst_offset,
                               src_device->card, src + src_offset, bytes);
  return checked(result, sink);
}

static dsdk_status copy(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                        uint64_t dst_offset, dsdk_memory src, uint64_t src_offset, uint64_t bytes,
                        dsdk_sink *sink) {
  return copy_peer(device, stream, dst, dst_offset, device, src, src_offset, bytes, sink);
}

static dsdk_status fill(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                        uint64_t dst_offset, uint8_t value, uint64_t bytes, dsdk_sink *sink) {
  mlu_tag tag = sink->correlation_id;
  return checked(mlu_set(queue_of(stream), tag, dst + dst_offset, value, bytes), sink);
}

static dsdk_status allocate_pinned(dsdk_device *device, uint64_t bytes, void **pointer,
                                   dsdk_sink *sink) {
  return checked(mlu_host_malloc(bytes, pointer), sink);
}

static void deallocate_pinned(dsdk_device *device, void *pointer) { mlu_host_free(pointer); }

static dsdk_status statistics(dsdk_device *device, uint64_t *free_bytes, uint64_t *total_bytes,
                              dsdk_sink *sink) {
  mlu_memory_info(device->card, free_bytes, total_bytes);
  return DSDK_OK;
}

const dsdk_memory_table memory_table = {
    .size = sizeof memory_table,
    .copy = copy,
    .copy_peer = copy_peer,
    .fill = fill,
    .allocate_pinned = allocate_pinned,
    .deallocate_pinned = deallocate_pinned,
    .statistics = statistics,
};
