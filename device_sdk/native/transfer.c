/* Copies. A plugin with streams only ever sees the host's own staging memory, so that a caller
 * may change or free its buffer as soon as a copy returns, even an interrupted one. */
#include "internal.h"

#define CHUNK (UINT64_C(4) << 20)
#define IN_FLIGHT (UINT64_C(64) << 20) /* staged bytes beyond which an upload waits */

static uint64_t chunk_of(const host_stream *stream, uint64_t bytes) {
  return stream->bit && bytes > CHUNK ? CHUNK : bytes;
}

static host_access range(host_resource *block, uint64_t offset, uint64_t bytes, host_use use) {
  return (host_access){.block = block, .low = offset, .high = offset + bytes, .use = use};
}

/* Either side may lack a block. Marks come first: should the call fail half way, the memory is
 * still treated as in use. */
static dsdk_status submit(host_stream *stream, host_request *request, uint16_t label,
                          host_access from, host_access to, host_error *error) {
  resource_used(from.block, stream);
  resource_used(to.block, stream);
  host_access both[] = {from, to};
  host_work work = {
      .accesses = both + !from.block, .count = !!from.block + !!to.block, .label = label};
  return stream_submit(stream, request, &work, error);
}

static const host_access NOTHING;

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
    host_request request = {.name = CALL_UPLOAD,
                            .memory = dst->memory,
                            .offset = offset + done,
                            .in = from,
                            .amount = chunk};
    resource_used(staging, stream);
    host_access to = range(dst, offset + done, chunk, HOST_OVERWRITE);
    dsdk_status status = submit(stream, &request, HOST_LABEL_UPLOAD, NOTHING, to, error);
    host_drop(staging);
    HOST_TRY(status);
  }
  return DSDK_OK;
}

/* The staging memory is the call's result, so it takes on any failure that the bytes depend on. */
static dsdk_status download(host_stream *stream, void *dst, host_resource *src, uint64_t offset,
                            uint64_t bytes, host_resource *staging, host_error *error) {
  host_request request = {.name = CALL_DOWNLOAD,
                          .memory = src->memory,
                          .offset = offset,
                          .out = staging ? staging->pointer : dst,
                          .amount = bytes};
  HOST_TRY(submit(stream, &request, HOST_LABEL_DOWNLOAD, range(src, offset, bytes, HOST_READ),
                  range(staging, 0, bytes, HOST_OVERWRITE), error));
  HOST_TRY(host_stream_finish(stream, HOST_FOR_EVER, error));
  if (!staging) return failures_check(src, offset, offset + bytes, error);
  staging->streams = 0;
  HOST_TRY(failures_check(staging, 0, bytes, error));
  memcpy(dst, staging->pointer, bytes);
  return DSDK_OK;
}

dsdk_status host_download(host_stream *stream, void *dst, host_resource *src, uint64_t offset,
                          uint64_t bytes, host_error *error) {
  for (uint64_t done = 0, chunk; done < bytes; done += chunk) {
    chunk = chunk_of(stream, bytes - done);
    host_resource *staging;
    HOST_TRY(stage(stream, chunk, &staging, error));
    dsdk_status status =
        download(stream, (char *)dst + done, src, offset + done, chunk, staging, error);
    host_drop(staging);
    HOST_TRY(status);
  }
  /* Constants are read while graphs are built, where an error only means another way is tried. */
  return !bytes || src->constant ? DSDK_OK : failures_report(stream, HOST_ORPHANS, error);
}

dsdk_status host_copy(host_stream *stream, host_resource *dst, uint64_t dst_offset,
                      host_resource *src, uint64_t src_offset, uint64_t bytes, host_error *error) {
  host_plugin *plugin = stream->device->plugin;
  bool local = src->device == dst->device;
  if (src->device->plugin != plugin ||
      !(local ? !!plugin->memory.copy : !!plugin->memory.copy_peer)) {
    return host_fail(error, DSDK_UNSUPPORTED, "the plugin cannot make this copy itself");
  }
  HOST_TRY(check_writable(dst, error));
  host_request request = {.name = local ? CALL_COPY : CALL_COPY_PEER,
                          .memory = dst->memory,
                          .offset = dst_offset,
                          .peer = src->device,
                          .source = src->memory,
                          .source_offset = src_offset,
                          .amount = bytes};
  host_access from = range(src, src_offset, bytes, HOST_READ);
  host_access to = range(dst, dst_offset, bytes, HOST_OVERWRITE);
  if (local) return submit(stream, &request, HOST_LABEL_COPY, from, to, error);

  /* The source's device knows nothing of this stream, so the copy is finished here, before the
   * source can be written or reused. If the wait is cut short, the source is kept for good. */
  HOST_TRY(host_await(src, src_offset, bytes, error));
  HOST_TRY(submit(stream, &request, HOST_LABEL_COPY, NOTHING, to, error));
  dsdk_status status = host_await(dst, dst_offset, bytes, error);
  if (!has_finished(status) && status != DSDK_DEVICE_LOST) host_retain(src);
  return status;
}

dsdk_status host_fill(host_stream *stream, host_resource *dst, uint64_t offset, uint8_t value,
                      uint64_t bytes, host_error *error) {
  if (!stream->device->plugin->memory.fill) {
    return host_fail(error, DSDK_UNSUPPORTED, "the plugin cannot fill memory");
  }
  HOST_TRY(check_writable(dst, error));
  host_request request = {
      .name = CALL_FILL, .memory = dst->memory, .offset = offset, .source = value, .amount = bytes};
  host_access to = range(dst, offset, bytes, HOST_OVERWRITE);
  return submit(stream, &request, HOST_LABEL_COPY, NOTHING, to, error);
}
