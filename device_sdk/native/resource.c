/* Keeps resources alive until the work that uses them has finished.
 *
 *   dropped -> a stream's bin      a block that one stream used: that stream may reuse it at once
 *           -> retired -> idle     a block or staging buffer, once its streams have passed
 *                      -> doomed   anything not cached; the next sweep destroys it
 *
 * The hot path records no event. Retiring advances the device's epoch, and a stream learns that
 * it has passed an epoch from the user's own waits or, when memory is wanted, from a fence. */
#include <stdlib.h>

#include "internal.h"

static void push(host_resource **list, host_resource *resource) {
  resource->next = *list;
  *list = resource;
}

static bool is_counted(const host_resource *r) { return r->kind == HOST_BLOCK && !r->imported; }

dsdk_status resource_adopt(host_device *device, host_resource fields, host_resource **result,
                           host_error *error) {
  fields.device = device;
  host_resource *resource = malloc(sizeof *resource);
  if (!resource) {
    resource_destroy(&fields);
    return host_fail(error, DSDK_OUT_OF_MEMORY, "no host memory is left");
  }
  memcpy(resource, &fields, sizeof fields);
  atomic_init(&resource->references, 1);
  pthread_mutex_lock(&device->lock);
  resource->identity = ++device->ledger.identities;
  resource->older = device->newest;
  if (device->newest) device->newest->newer = resource;
  device->newest = resource;
  if (is_counted(resource)) device->statistics.reserved += resource->capacity;
  pthread_mutex_unlock(&device->lock);
  *result = resource;
  return DSDK_OK;
}

void resource_destroy(host_resource *resource) {
  static const host_slot_name calls[] = {[HOST_BLOCK] = CALL_DEALLOCATE,
                                         [HOST_STAGING] = CALL_DEALLOCATE_PINNED,
                                         [HOST_EXECUTABLE] = CALL_RELEASE,
                                         [HOST_EVENT] = CALL_DESTROY_EVENT,
                                         [HOST_COMMUNICATOR] = CALL_DESTROY_COMMUNICATOR};
  if (resource->fake) return;
  if (resource->kind == HOST_STAGING && !resource->pinned) {
    free(resource->pointer);
    return;
  }
  host_request request = {.name = calls[resource->kind],
                          .memory = resource->memory,
                          .out = resource->pointer,
                          .kernel = resource->kernel};
  if (resource->kind != HOST_EXECUTABLE || resource->kernel) {
    device_call(resource->device, &request, NULL);
  }
  host_drop(resource->generic);
}

void host_drop(host_resource *resource) {
  if (!resource || atomic_fetch_sub(&resource->references, 1) != 1) return;
  _Atomic(host_resource *) *dropped = &resource->device->dropped;
  host_resource *head = atomic_load_explicit(dropped, memory_order_relaxed);
  do {
    resource->next = head;
  } while (!atomic_compare_exchange_weak(dropped, &head, resource));
}

/* No stream is using it any more. */
static void shelve(host_resource *resource) {
  host_device *device = resource->device;
  atomic_store_explicit(&resource->streams, 0, memory_order_relaxed);
  if (resource->bin < 0) {
    push(&device->doomed, resource);
  } else if (resource->kind == HOST_STAGING) {
    push(&device->staging[resource->bin], resource);
  } else {
    push(&device->idle[resource->bin], resource);
    device->cached += resource->capacity;
  }
}

void resource_retire(host_resource *resource) {
  host_device *device = resource->device;
  if (!resource->streams) {
    shelve(resource);
    return;
  }
  resource->epoch = ++device->epoch;
  if (resource->kind == HOST_STAGING) device->staging_retired += resource->capacity;
  push(&device->retired, resource);
}

void resources_collect(host_device *device) {
  if (!atomic_load_explicit(&device->dropped, memory_order_relaxed)) return;
  host_resource *next = atomic_exchange(&device->dropped, NULL);
  while (next) {
    host_resource *resource = next;
    next = resource->next;
    if (is_counted(resource)) device->statistics.allocated -= resource->capacity;
    resource->identity = 0;
    if (resource->damage) failures_forget(resource);
    if (resource->constant) resource->bin = -1; /* the plugin forgets it only in deallocate */
    uint64_t streams = resource->streams;
    if (resource->kind == HOST_BLOCK && resource->bin >= 0 && __builtin_popcountll(streams) == 1) {
      push(&device->streams[__builtin_ctzll(streams)]->bins[resource->bin], resource);
      device->cached += resource->capacity;
    } else {
      resource_retire(resource);
    }
  }
  if (is_profiled(device)) profile_memory(device);
}

/* The streams that may still be using a retired resource. */
static uint64_t still_using(const host_resource *resource) {
  uint64_t result = 0;
  for (uint64_t left = resource->streams; left; left &= left - 1) {
    const host_stream *stream = resource->device->streams[__builtin_ctzll(left)];
    if (stream->passed < resource->epoch) result |= stream->bit;
  }
  return result;
}

uint64_t resources_epoch(host_device *device) {
  pthread_mutex_lock(&device->lock);
  resources_collect(device);
  uint64_t epoch = device->epoch;
  pthread_mutex_unlock(&device->lock);
  return epoch;
}

void resources_passed(host_stream *stream, uint64_t epoch) {
  host_device *device = stream->device;
  pthread_mutex_lock(&device->lock);
  if (epoch > stream->passed) {
    stream->passed = epoch;
    for (host_resource **link = &device->retired; *link;) {
      host_resource *resource = *link;
      if (still_using(resource)) {
        link = &resource->next;
        continue;
      }
      *link = resource->next;
      if (resource->kind == HOST_STAGING) device->staging_retired -= resource->capacity;
      shelve(resource);
    }
  }
  pthread_mutex_unlock(&device->lock);
}

void resources_sweep(host_device *device) {
  pthread_mutex_lock(&device->lock);
  resources_collect(device);
  host_resource *doomed = device->doomed;
  device->doomed = NULL;
  for (host_resource *r = doomed; r; r = r->next) {
    if (r->older) r->older->newer = r->newer;
    *(r->newer ? &r->newer->older : &device->newest) = r->older;
    if (is_counted(r)) device->statistics.reserved -= r->capacity;
  }
  pthread_mutex_unlock(&device->lock);
  while (doomed) {
    host_resource *resource = doomed;
    doomed = resource->next;
    resource_destroy(resource);
    free(resource);
  }
}

/* Queries the stream's fence, after recording one if there is none. Failures are ignored: they
 * stay on the stream, or on the device, for a wait to find. */
static void poll_stream(host_stream *stream) {
  host_device *device = stream->device;
  pthread_mutex_lock(&device->lock);
  host_resource *fence = stream->fence;
  uint64_t epoch = fence ? stream->fence_epoch : device->epoch;
  stream->fence = NULL;
  pthread_mutex_unlock(&device->lock);

  host_error error;
  host_error_init(&error);
  if (!fence && fence_record(stream, &fence, &error) != DSDK_OK) return;
  dsdk_status status = fence_wait(fence, 0, &error);
  if (status == DSDK_TIMEOUT) {
    pthread_mutex_lock(&device->lock);
    host_resource *other = stream->fence;
    stream->fence = fence;
    stream->fence_epoch = epoch;
    pthread_mutex_unlock(&device->lock);
    fence = other;
  } else if (status == DSDK_OK) {
    resources_passed(stream, epoch);
  }
  host_drop(fence);
}

void resources_poll(host_device *device) {
  uint64_t wanted = 0;
  pthread_mutex_lock(&device->lock);
  resources_collect(device);
  for (host_resource *r = device->retired; r; r = r->next) wanted |= still_using(r);
  pthread_mutex_unlock(&device->lock);
  for (; wanted; wanted &= wanted - 1) poll_stream(device->streams[__builtin_ctzll(wanted)]);
  resources_sweep(device);
}
