/* Communicators, and the groups of collectives that are queued on them. */
#include <stdlib.h>

#include "internal.h"

static dsdk_status check_extension(const host_device *device, host_error *error) {
  if (device->plugin->collectives.launch) return DSDK_OK;
  return host_fail(error, DSDK_UNSUPPORTED, "the plugin has no collectives extension");
}

dsdk_status host_unique_id(host_device *device, void *unique_id, host_error *error) {
  HOST_TRY(check_extension(device, error));
  return device_call(device, &(host_request){.name = CALL_CREATE_UNIQUE_ID, .out = unique_id},
                     error);
}

dsdk_status host_join(host_device *device, const dsdk_membership *membership,
                      host_communicator *communicator, host_error *error) {
  HOST_TRY(check_extension(device, error));
  resources_poll(device); /* a library may have few communicators to give */
  dsdk_communicator *handle = NULL;
  host_request request = {.name = CALL_CREATE_COMMUNICATOR, .in = membership, .out = &handle};
  /* No retry: the other ranks may have had another answer, and would not come again. */
  HOST_TRY(device_call(device, &request, error));
  *communicator = (host_communicator){
      .device = device, .order = PTHREAD_MUTEX_INITIALIZER, .life = PTHREAD_MUTEX_INITIALIZER};
  host_resource fields = {.kind = HOST_COMMUNICATOR,
                          .pointer = handle,
                          .timeout_ns = membership->timeout_ns,
                          .bin = -1};
  return resource_adopt(device, fields, &communicator->resource, error);
}

/* ---- Groups -------------------------------------------------------------------------------- */

static uint16_t label_of(const host_collective *group, uint32_t count) {
  for (uint32_t i = 1; i < count; i++) {
    if (group[i].call.kind != group[0].call.kind) return HOST_LABEL_GROUP;
  }
  return (uint16_t)(HOST_LABEL_COLLECTIVE + group[0].call.kind);
}

/* The event is recorded only when the stream changes, so one stream pays for none. */
static dsdk_status follow_last_group(host_communicator *communicator, host_stream *stream,
                                     host_error *error) {
  if (communicator->last && communicator->last != stream) {
    host_resource *event;
    HOST_TRY(host_event_record(communicator->last, &event, error));
    dsdk_status status = host_order_after(stream, event, error);
    host_drop(event);
    HOST_TRY(status);
  }
  communicator->last = stream;
  return DSDK_OK;
}

static uint64_t mix(uint64_t digest, uint64_t word) {
  digest = (digest ^ word) * UINT64_C(0x9e3779b97f4a7c15);
  return (digest ^ digest >> 32) + 1;
}

static uint64_t digest_with(uint64_t digest, const dsdk_collective *call) {
  if (call->kind == DSDK_COLLECTIVE_SEND || call->kind == DSDK_COLLECTIVE_RECEIVE) return digest;
  uint64_t what =
      call->kind << 24 | call->reduction << 16 | call->dtype.code << 8 | call->dtype.bits;
  return mix(mix(digest, what << 32 | call->peer), call->count);
}

static void abort_resource(host_resource *resource) {
  device_call(resource->device, &(host_request){.name = CALL_ABORT, .out = resource->pointer},
              NULL);
}

/* `calls` has room for one of each collective, and `accesses` for two. */
static dsdk_status submit(host_communicator *communicator, host_stream *stream,
                          host_collective *group, uint32_t count, const dsdk_collective **calls,
                          host_access *accesses, host_error *error) {
  if (!communicator->resource) {
    return host_fail(error, DSDK_INVALID_ARGUMENT, "the communicator is closed");
  }
  HOST_TRY(follow_last_group(communicator, stream, error));
  host_request request = {.name = CALL_LAUNCH_COLLECTIVES,
                          .out = communicator->resource->pointer,
                          .in = calls,
                          .count = count};
  host_work work = {.accesses = accesses, .label = label_of(group, count), .is_collective = true};
  uint64_t digest = communicator->digest;
  for (uint32_t i = 0; i < count; i++) {
    host_collective *each = &group[i];
    dsdk_collective *call = &each->call;
    if (each->src) {
      call->src = each->src->memory;
      accesses[work.count++] =
          (host_access){each->src, call->src_offset, call->src_offset + each->src_bytes, HOST_READ};
    }
    if (each->dst) {
      call->dst = each->dst->memory;
      accesses[work.count++] = (host_access){each->dst, call->dst_offset,
                                             call->dst_offset + each->dst_bytes, HOST_OVERWRITE};
    }
    resource_used(each->src, stream);
    resource_used(each->dst, stream);
    request.amount += each->src_bytes + each->dst_bytes;
    digest = digest_with(digest, call);
    calls[i] = call;
  }
  resource_used(communicator->resource, stream);
  HOST_TRY(stream_submit(stream, &request, &work, error));
  if (!work.inherited) {
    communicator->digest = digest;
    return DSDK_OK;
  }
  /* The other ranks would take this rank's next collective for the one that was left out. */
  abort_resource(communicator->resource);
  for (const host_access *a = accesses; a < accesses + work.count; a++) {
    HOST_TRY(host_await(a->block, a->low, a->high - a->low, error));
  }
  return work.inherited;
}

dsdk_status host_launch_group(host_communicator *communicator, host_stream *stream,
                              host_collective *group, uint32_t count, host_error *error) {
  host_access *accesses = malloc(count * (2 * sizeof *accesses + sizeof(dsdk_collective *)));
  if (!accesses) return host_fail(error, DSDK_OUT_OF_MEMORY, "no host memory is left");
  const dsdk_collective **calls = (const dsdk_collective **)(accesses + 2 * count);
  pthread_mutex_lock(&communicator->order);
  dsdk_status status = submit(communicator, stream, group, count, calls, accesses, error);
  pthread_mutex_unlock(&communicator->order);
  free(accesses);
  return status;
}

/* ---- The end ------------------------------------------------------------------------------- */

void host_abort(host_communicator *communicator) {
  pthread_mutex_lock(&communicator->life);
  if (communicator->resource) abort_resource(communicator->resource);
  pthread_mutex_unlock(&communicator->life);
}

dsdk_status host_leave_communicator(host_communicator *communicator, host_error *error) {
  pthread_mutex_lock(&communicator->order);
  host_resource *resource = communicator->resource;
  dsdk_status status =
      resource && communicator->last ? stream_settle(communicator->last, error) : DSDK_OK;
  if (resource && (status == DSDK_OK || status == DSDK_DEVICE_LOST)) {
    pthread_mutex_lock(&communicator->life);
    communicator->resource = NULL;
    pthread_mutex_unlock(&communicator->life);
    resource->streams = 0; /* the last group came after all the others */
    host_drop(resource);
    status = DSDK_OK;
  }
  pthread_mutex_unlock(&communicator->order);
  resources_sweep(communicator->device);
  return status;
}

uint64_t communicators_patience(host_device *device) {
  uint64_t longest = 0;
  for (host_resource *r = device->newest; r; r = r->older) {
    if (r->kind == HOST_COMMUNICATOR && r->timeout_ns > longest) longest = r->timeout_ns;
  }
  return longest && longest < HOST_FOR_EVER / 2 ? 2 * longest : HOST_FOR_EVER;
}

void communicators_abort(host_device *device) {
  for (host_resource *r = device->newest; r; r = r->older) {
    if (r->kind == HOST_COMMUNICATOR) abort_resource(r);
  }
}
