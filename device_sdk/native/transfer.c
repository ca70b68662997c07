/* Copies. A plugin with streams only ever sees the host's own staging memory, so that a caller
 * may change or free its buffer as soon as a copy returns, even an interrupted one. */
#include "internal.h"

#define CHUNK (UINT64_C(4) << 20)
#define IN_FLIGHT (UINT64_C(64) << 20) /* staged bytes beyond which an upload waits */

static uint64_t chunk_of(const host_stream *stream, uint64_t bytes) {
  return stream->bit && bytes > CHUNK ? CHUNK : bytes;
}

/* Marks come first: should the call fail half way, the memory is still treated as in use. */
static dsdk_status submit(host_stream *stream, host_request *request, uint16_t label,
                          host_resource *block, host_resource *other, host_error *error) {
  resource_used(block, stream);
  resource_used(other, stream);
  request->memory = block->memory;
  return stream_submit(stream, request, label, error);
}

static dsdk_status check_writable(const host_resource *block, host_error *error) {
  if (!block->constant) return DSDK_OK;
  return host_fail(error, DSDK_INVALID_ARGUMENT, "the tensor is constant");
}

static dsdk_status stage(host_stream *stream, uint64_t bytes, host_resource **staging,
                         host_error *error) {
  host_device *device = stream->device;
  *staging = NULL;
  if (!stream->bit) return DSDK_OK;
  pthread_mutex_lock(&device->lock);
  bool crowded = device->staging_retired > IN_FLIGHT;
  pthread_mutex_unlock(&device->lock);
  if (crowded) HOST_TRY(stream_settle(stream, error));
  return allocate_staging(device, bytes, staging, error);
}

dsdk_status host_upload(host_stream *stream, host_resource *dst, uint64_t offset, const void *src,
                        uint64_t bytes, host_error *error) {
  for (uint64_t done = 0, chunk; done < bytes; done += chunk) {
    HOST_TRY(check_writable(dst, error));
    chunk = chunk_of(stream, bytes - done);
    const char *from = (const char *)src + done;
    host_resource *staging;
    HOST_TRY(stage(stream, chunk, &staging, error));
    if (staging) from = memcpy(staging->pointer, from, chunk);
    host_request request = {
        .name = CALL_UPLOAD, .offset = offset + done, .in = from, .amount = chunk};
    dsdk_status status = submit(stream, &request, HOST_LABEL_UPLOAD, dst, staging, error);
    host_drop(staging);
    HOST_TRY(status);
  }
  return DSDK_OK;
}

dsdk_status host_download(host_stream *stream, void *dst, host_resource *src, uint64_t offset,
                          uint64_t bytes, host_error *error) {
  for (uint64_t done = 0, chunk; done < bytes; done += chunk) {
    chunk = chunk_of(stream, bytes - done);
    char *to = (char *)dst + done;
    host_resource *staging;
    HOST_TRY(stage(stream, chunk, &staging, error));
    host_request request = {.name = CALL_DOWNLOAD,
                            .offset = offset + done,
                            .out = staging ? staging->pointer : to,
                            .amount = chunk};
    dsdk_status status = submit(stream, &request, HOST_LABEL_DOWNLOAD, src, staging, error);
    if (status == DSDK_OK) status = host_stream_wait(stream, HOST_FOR_EVER, error);
    if (status == DSDK_OK && staging) {
      memcpy(to, staging->pointer, chunk);
      staging->streams = 0;
    }
    host_drop(staging);
    HOST_TRY(status);
  }
  return DSDK_OK;
}

dsdk_status host_copy(host_stream *stream, host_resource *dst, uint64_t dst_offset,
                      host_stream *src_stream, host_resource *src, uint64_t src_offset,
                      uint64_t bytes, host_error *error) {
  host_plugin *plugin = stream->device->plugin;
  bool local = src->device == dst->device;
  if (src->device->plugin != plugin ||
      !(local ? !!plugin->memory.copy : !!plugin->memory.copy_peer)) {
    return host_fail(error, DSDK_UNSUPPORTED, "the plugin cannot make this copy itself");
  }
  HOST_TRY(check_writable(dst, error));
  host_request request = {.name = local ? CALL_COPY : CALL_COPY_PEER,
                          .offset = dst_offset,
                          .peer = src->device,
                          .source = src->memory,
                          .source_offset = src_offset,
                          .amount = bytes};
  if (local) return submit(stream, &request, HOST_LABEL_COPY, dst, src, error);

  /* The source's device knows nothing of this stream, so the copy is finished here, before the
   * source can be written or reused. If the wait is cut short, the source is kept for good. */
  HOST_TRY(host_stream_wait(src_stream, HOST_FOR_EVER, error));
  HOST_TRY(submit(stream, &request, HOST_LABEL_COPY, dst, NULL, error));
  dsdk_status status = host_stream_wait(stream, HOST_FOR_EVER, error);
  if (!has_finished(status) && status != DSDK_DEVICE_LOST) host_retain(src);
  return status;
}

dsdk_status host_fill(host_stream *stream, host_resource *dst, uint64_t offset, uint8_t value,
                      uint64_t bytes, host_error *error) {
  if (!stream->device->plugin->memory.fill) {
    return host_fail(error, DSDK_UNSUPPORTED, "the plugin cannot fill memory");
  }
  HOST_TRY(check_writable(dst, error));
  host_request request = {.name = CALL_FILL, .offset = offset, .source = value, .amount = bytes};
  return submit(stream, &request, HOST_LABEL_COPY, dst, NULL, error);
}
