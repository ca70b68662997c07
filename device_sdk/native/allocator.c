/* The caching allocator. Blocks are whole allocations in size classes and are never split, so a
 * new tensor is always at offset 0 and rounding wastes at most an eighth. */
#include <stdlib.h>

#include "internal.h"

#define SMALLEST UINT64_C(256)
#define LARGEST (UINT64_MAX / 4) /* so that rounding up cannot overflow */
/* When a request misses, a cache larger than this plus twice the peak use is released. */
#define CACHE_SLACK (UINT64_C(64) << 20)

static int size_class(uint64_t bytes, uint64_t *capacity) {
  if (bytes < SMALLEST) bytes = SMALLEST;
  int shift = 60 - __builtin_clzll(bytes - 1);
  uint64_t eighths = ((bytes - 1) >> shift) + 1; /* 9 to 16 */
  *capacity = eighths << shift;
  return shift * 8 + (int)eighths - 9;
}

static host_resource *pop(host_resource **list) {
  host_resource *resource = *list;
  if (!resource) return NULL;
  *list = resource->next;
  atomic_store_explicit(&resource->references, 1, memory_order_relaxed);
  resource->identity = ++resource->device->ledger.identities;
  resource->written = 0;
  resource->several_writers = false;
  return resource;
}

static void count_allocation(host_device *device, uint64_t capacity) {
  host_statistics *statistics = &device->statistics;
  statistics->allocations++;
  statistics->allocated += capacity;
  if (statistics->allocated > statistics->peak_allocated) {
    statistics->peak_allocated = statistics->allocated;
  }
  if (is_profiled(device)) profile_memory(device);
}

static host_resource *take_cached(host_stream *stream, int bin, uint64_t bytes) {
  host_device *device = stream->device;
  pthread_mutex_lock(&device->lock);
  resources_collect(device);
  host_resource *block = pop(stream->bins[bin] ? &stream->bins[bin] : &device->idle[bin]);
  if (block) {
    block->bytes = bytes;
    block->mapped = false;
    block->shared_at = NULL;
    device->cached -= block->capacity;
    device->statistics.cache_hits++;
    count_allocation(device, block->capacity);
  }
  pthread_mutex_unlock(&device->lock);
  return block;
}

static void retire_bins(host_resource **bins) {
  for (int bin = 0; bin < HOST_BINS; bin++) {
    while (bins[bin]) {
      host_resource *resource = bins[bin];
      bins[bin] = resource->next;
      resource->bin = -1;
      resource_retire(resource);
    }
  }
}

/* Sends everything that is cached on its way to being destroyed. */
static void flush(host_device *device, bool only_if_excessive) {
  pthread_mutex_lock(&device->lock);
  resources_collect(device);
  if (!only_if_excessive || device->cached > CACHE_SLACK + 2 * device->statistics.peak_allocated) {
    for (host_resource *r = device->retired; r; r = r->next) r->bin = -1;
    for (uint32_t i = 0; i < device->stream_count; i++) retire_bins(device->streams[i]->bins);
    retire_bins(device->idle);
    retire_bins(device->staging);
    device->cached = 0;
  }
  pthread_mutex_unlock(&device->lock);
}

dsdk_status host_empty_cache(host_device *device, host_error *error) {
  flush(device, false);
  for (uint32_t i = 0; i < device->stream_count; i++) {
    HOST_TRY(stream_settle(device->streams[i], error));
  }
  resources_sweep(device);
  return DSDK_OK;
}

dsdk_status release_cache_to_retry(host_device *device, host_error *error) {
  HOST_TRY(host_empty_cache(device, error));
  pthread_mutex_lock(&device->lock);
  device->statistics.retries++;
  pthread_mutex_unlock(&device->lock);
  return DSDK_OK;
}

dsdk_status call_with_retry(host_device *device, host_request *request, host_error *error) {
  dsdk_status status = device_call(device, request, error);
  if (status != DSDK_OUT_OF_MEMORY) return status;
  HOST_TRY(release_cache_to_retry(device, error));
  return device_call(device, request, error);
}

static dsdk_status explain_exhaustion(host_device *device, uint64_t bytes, host_error *error) {
  char cause[512];
  snprintf(cause, sizeof cause, "%.500s", error->text);
  return host_fail(error, DSDK_OUT_OF_MEMORY,
                   "cannot allocate %llu bytes, with %llu in use and the cache released: %s",
                   (unsigned long long)bytes,
                   (unsigned long long)host_memory_statistics(device).allocated, cause);
}

dsdk_status host_allocate(host_stream *stream, uint64_t bytes, host_resource **block,
                          host_error *error) {
  host_device *device = stream->device;
  *block = NULL;
  HOST_TRY(device_check(device, error));
  if (bytes == 0) return DSDK_OK;
  uint64_t stated = device->info.max_allocation;
  uint64_t largest = stated && stated < LARGEST ? stated : LARGEST;
  if (bytes > largest) {
    return host_fail(error, DSDK_OUT_OF_MEMORY,
                     "cannot allocate %llu bytes: the largest allocation is %llu",
                     (unsigned long long)bytes, (unsigned long long)largest);
  }
  uint64_t capacity;
  int bin = size_class(bytes, &capacity);
  if ((*block = take_cached(stream, bin, bytes))) return DSDK_OK;

  flush(device, true);
  resources_poll(device);
  if ((*block = take_cached(stream, bin, bytes))) return DSDK_OK;

  host_request request = {.name = CALL_ALLOCATE, .amount = capacity};
  bool cacheable = capacity <= largest && !(device->info.flags & DSDK_DEVICE_NO_CACHING);
  dsdk_status status = cacheable ? call_with_retry(device, &request, error) : DSDK_OUT_OF_MEMORY;
  if (status == DSDK_OUT_OF_MEMORY && (!cacheable || capacity > bytes)) {
    /* The exact size may fit where the rounded one does not. It belongs to no class. */
    bin = -1;
    request.amount = bytes;
    status = (cacheable ? device_call : call_with_retry)(device, &request, error);
  }
  if (status == DSDK_OUT_OF_MEMORY) return explain_exhaustion(device, bytes, error);
  HOST_TRY(status);

  host_resource fields = {.kind = HOST_BLOCK,
                          .memory = request.memory,
                          .bytes = bytes,
                          .capacity = request.amount,
                          .bin = bin};
  HOST_TRY(resource_adopt(device, fields, block, error));
  pthread_mutex_lock(&device->lock);
  count_allocation(device, fields.capacity);
  pthread_mutex_unlock(&device->lock);
  return DSDK_OK;
}

dsdk_status host_fake(host_device *device, uint64_t bytes, host_resource **block,
                      host_error *error) {
  *block = NULL;
  if (bytes == 0) return DSDK_OK;
  resources_sweep(device);
  host_resource fields = {.kind = HOST_BLOCK, .fake = true, .bytes = bytes, .bin = -1};
  return resource_adopt(device, fields, block, error);
}

static host_resource *take_staging(host_device *device, int bin) {
  pthread_mutex_lock(&device->lock);
  resources_collect(device);
  host_resource *staging = pop(&device->staging[bin]);
  pthread_mutex_unlock(&device->lock);
  return staging;
}

dsdk_status allocate_staging(host_device *device, uint64_t bytes, host_resource **staging,
                             host_error *error) {
  /* Powers of two only: few classes keep the cache of pinned memory small. */
  int bin = 64 - __builtin_clzll((bytes < SMALLEST ? SMALLEST : bytes) - 1);
  if ((*staging = take_staging(device, bin))) return DSDK_OK;
  resources_poll(device);
  if ((*staging = take_staging(device, bin))) return DSDK_OK;

  host_resource fields = {.kind = HOST_STAGING, .capacity = UINT64_C(1) << bin, .bin = bin};
  if (device->plugin->memory.allocate_pinned) {
    host_request request = {.name = CALL_ALLOCATE_PINNED, .amount = fields.capacity};
    dsdk_status status = device_call(device, &request, error);
    if (status != DSDK_UNSUPPORTED && status != DSDK_OUT_OF_MEMORY) HOST_TRY(status);
    fields.pinned = status == DSDK_OK;
    fields.pointer = request.out;
    if (fields.pinned && !fields.pointer) {
      return host_fail(error, DSDK_FAILED, "allocate_pinned succeeded, but gave a null pointer");
    }
  }
  if (!fields.pinned && !(fields.pointer = aligned_alloc(SMALLEST, fields.capacity))) {
    return host_fail(error, DSDK_OUT_OF_MEMORY, "no host memory is left to stage a copy");
  }
  return resource_adopt(device, fields, staging, error);
}

host_statistics host_memory_statistics(host_device *device) {
  pthread_mutex_lock(&device->lock);
  resources_collect(device);
  host_statistics statistics = device->statistics;
  pthread_mutex_unlock(&device->lock);
  return statistics;
}

dsdk_status host_memory_capacity(host_device *device, uint64_t *free_bytes, uint64_t *total_bytes,
                                 host_error *error) {
  if (!device->plugin->memory.statistics) {
    return host_fail(error, DSDK_UNSUPPORTED, "the plugin reports no memory statistics");
  }
  host_request request = {.name = CALL_STATISTICS};
  HOST_TRY(device_call(device, &request, error));
  if (request.offset > request.amount) {
    return host_fail(error, DSDK_FAILED, "its statistics give %llu free bytes of only %llu",
                     (unsigned long long)request.offset, (unsigned long long)request.amount);
  }
  *free_bytes = request.offset;
  *total_bytes = request.amount;
  return DSDK_OK;
}

dsdk_status host_map(host_resource *block, void **pointer, host_error *error) {
  if (!block->device->plugin->memory.map) {
    return host_fail(error, DSDK_UNSUPPORTED, "the plugin cannot map its memory into the host");
  }
  host_request request = {.name = CALL_MAP, .memory = block->memory, .out = pointer};
  *pointer = NULL;
  HOST_TRY(device_call(block->device, &request, error));
  if (!*pointer) return host_fail(error, DSDK_FAILED, "map succeeded, but gave a null pointer");
  block->mapped = true;
  block->shared_at = *pointer;
  return DSDK_OK;
}

dsdk_status host_import(host_device *device, void *pointer, uint64_t bytes, void (*release)(void *),
                        void *owner, host_resource **block, host_error *error) {
  dsdk_status status = DSDK_UNSUPPORTED;
  host_request request = {
      .name = CALL_IMPORT, .out = pointer, .amount = bytes, .release = release, .in = owner};
  if (!device->plugin->memory.import_memory) {
    host_fail(error, status, "the plugin cannot import host memory");
  } else if (bytes == 0 || (uintptr_t)pointer % device->info.alignment) {
    host_fail(error, status, "only memory that is not empty and is aligned to %llu can be imported",
              (unsigned long long)device->info.alignment);
  } else {
    resources_poll(device);
    status = device_call(device, &request, error);
  }
  if (status != DSDK_OK) {
    release(owner);
    return status;
  }
  host_resource fields = {
      .kind = HOST_BLOCK, .memory = request.memory, .bytes = bytes, .bin = -1, .imported = true};
  fields.shared_at = pointer;
  return resource_adopt(device, fields, block, error);
}
