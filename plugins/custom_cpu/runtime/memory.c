#include "runtime/memory.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "runtime/host.h"
#include "runtime/packed.h"
#include "runtime/plugin.h"
#include "runtime/stream.h"

#define HUGE_PAGE (2 << 20)
#define BYTES_PER_COST 4

/* ---- Allocation ---------------------------------------------------------------------------- */

/* Takes `bytes` from the device's budget, if they are left. */
static bool reserve(dsdk_device *device, uint64_t bytes) {
  uint64_t allocated = device->allocated;
  do {
    if (bytes > device->capacity - allocated) return false;
  } while (!atomic_compare_exchange_weak(&device->allocated, &allocated, allocated + bytes));
  return true;
}

char *memory_take(dsdk_device *device, uint64_t bytes) {
  if (!reserve(device, bytes)) return NULL;
  /* Huge pages spare large tensors most of their page faults and TLB misses. */
  bool huge = bytes >= HUGE_PAGE;
  void *data;
  if (posix_memalign(&data, huge ? HUGE_PAGE : CACHE_LINE, bytes) != 0) {
    device->allocated -= bytes;
    return NULL;
  }
  if (huge) madvise(data, bytes - bytes % HUGE_PAGE, MADV_HUGEPAGE);
  return data;
}

void memory_give_back(dsdk_device *device, char *data, uint64_t bytes) {
  free(data);
  device->allocated -= bytes;
}

static dsdk_status make_handle(dsdk_device *device, allocation contents, dsdk_memory *memory,
                               dsdk_sink *sink) {
  allocation *handle = host_allocate(device->host, sizeof *handle);
  if (!handle) return out_of_host_memory(sink);
  *handle = contents;
  *memory = (uintptr_t)handle;
  return DSDK_OK;
}

dsdk_status memory_allocate(dsdk_device *device, uint64_t bytes, dsdk_memory *memory,
                            dsdk_sink *sink) {
  allocation contents = {.data = memory_take(device, bytes), .bytes = bytes};
  if (!contents.data) contents.data = packed_evict_for(device, bytes);
  if (!contents.data) {
    uint64_t allocated = device->allocated;
    if (bytes <= device->capacity - allocated) return out_of_host_memory(sink);
    return dsdk_fail(sink, DSDK_OUT_OF_MEMORY,
                     "%" PRIu64 " bytes do not fit: %" PRIu64 " of %" PRIu64
                     " are in use (the option memory_limit)",
                     bytes, allocated, device->capacity);
  }
  dsdk_status status = make_handle(device, contents, memory, sink);
  if (status != DSDK_OK) memory_give_back(device, contents.data, bytes);
  return status;
}

void memory_deallocate(dsdk_device *device, dsdk_memory memory) {
  allocation *handle = allocation_of(memory);
  packed_drop(device, handle);
  if (!handle->imported) {
    memory_give_back(device, handle->data, handle->bytes);
  } else {
    device->imported -= handle->bytes;
    if (handle->release) handle->release(handle->owner);
  }
  host_free(device->host, handle);
}

static dsdk_status import_memory(dsdk_device *device, void *pointer, uint64_t bytes,
                                 void (*release)(void *owner), void *owner, dsdk_memory *memory,
                                 dsdk_sink *sink) {
  allocation contents = {
      .data = pointer, .bytes = bytes, .release = release, .owner = owner, .imported = true};
  dsdk_status status = make_handle(device, contents, memory, sink);
  if (status == DSDK_OK) device->imported += bytes;
  return status;
}

static dsdk_status map(dsdk_device *device, dsdk_memory memory, void **pointer, dsdk_sink *sink) {
  *pointer = memory_address(memory, 0);
  return DSDK_OK;
}

static dsdk_status statistics(dsdk_device *device, uint64_t *free_bytes, uint64_t *total_bytes,
                              dsdk_sink *sink) {
  *free_bytes = device->capacity - device->allocated;
  *total_bytes = device->capacity;
  return DSDK_OK;
}

/* ---- Copies and fills ---------------------------------------------------------------------- */

typedef struct {
  thread_pool *pool;
  trace_ticket ticket;
  char *dst;
  const char *src; /* NULL to fill with `value` */
  uint8_t value;
  uint64_t bytes;
} transfer;

static void transfer_range(void *context, int64_t begin, int64_t end, int slot) {
  const transfer *job = context;
  if (job->src) {
    memcpy(job->dst + begin, job->src + begin, (size_t)(end - begin));
  } else {
    memset(job->dst + begin, job->value, (size_t)(end - begin));
  }
}

static dsdk_status run_transfer(void *arguments, dsdk_sink *sink) {
  transfer *job = arguments;
  work_split work = {.count = (int64_t)job->bytes, .grain = SMALL_COST * BYTES_PER_COST};
  uint64_t start = trace_begin(&job->ticket);
  pool_run(job->pool, work, transfer_range, job);
  trace_end(&job->ticket, DSDK_TRACE_COPY, NULL, start);
  return DSDK_OK;
}

static dsdk_status submit(dsdk_device *device, dsdk_stream *stream, transfer job, dsdk_sink *sink) {
  job.pool = device->pool;
  job.ticket = trace_ticket_for(&device->tracer, sink->correlation_id);
  int64_t cost = (int64_t)((job.bytes + BYTES_PER_COST - 1) / BYTES_PER_COST);
  return stream_submit(stream, run_transfer, &job, sizeof job, cost, sink);
}

dsdk_status memory_upload(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                          uint64_t dst_offset, const void *src, uint64_t bytes, dsdk_sink *sink) {
  transfer job = {.dst = memory_address(dst, dst_offset), .src = src, .bytes = bytes};
  return submit(device, stream, job, sink);
}

dsdk_status memory_download(dsdk_device *device, dsdk_stream *stream, void *dst, dsdk_memory src,
                            uint64_t src_offset, uint64_t bytes, dsdk_sink *sink) {
  transfer job = {.dst = dst, .src = memory_address(src, src_offset), .bytes = bytes};
  return submit(device, stream, job, sink);
}

static dsdk_status copy(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                        uint64_t dst_offset, dsdk_memory src, uint64_t src_offset, uint64_t bytes,
                        dsdk_sink *sink) {
  const char *source = memory_address(src, src_offset);
  return memory_upload(device, stream, dst, dst_offset, source, bytes, sink);
}

static dsdk_status copy_peer(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                             uint64_t dst_offset, dsdk_device *src_device, dsdk_memory src,
                             uint64_t src_offset, uint64_t bytes, dsdk_sink *sink) {
  /* All devices share one address space. */
  return copy(device, stream, dst, dst_offset, src, src_offset, bytes, sink);
}

static dsdk_status fill(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                        uint64_t dst_offset, uint8_t value, uint64_t bytes, dsdk_sink *sink) {
  transfer job = {.dst = memory_address(dst, dst_offset), .value = value, .bytes = bytes};
  return submit(device, stream, job, sink);
}

const dsdk_memory_table memory_table = {
    .size = sizeof(dsdk_memory_table),
    .copy = copy,
    .copy_peer = copy_peer,
    .fill = fill,
    .map = map,
    .import_memory = import_memory,
    .statistics = statistics,
};
