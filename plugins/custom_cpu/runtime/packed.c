#include "runtime/packed.h"

#include "runtime/host.h"
#include "runtime/plugin.h"

/* A program may take ever new slices of one constant, so its copies together may be only this many
 * times its size. That is enough for a half type in float32, both as it is and transposed. */
#define MOST_GROWTH 5

/* Never changes once it is in its allocation's list, which can thus be read without a lock. */
struct packed_copy {
  packed_copy *next;
  packed_key key;
  char *data;
  uint64_t bytes;
};

static const char *search(const allocation *constant, const packed_key *key) {
  for (const packed_copy *copy = constant->copies; copy; copy = copy->next) {
    if (memcmp(&copy->key, key, sizeof *key) == 0) return copy->data;
  }
  return NULL;
}

/* NULL if there is no room. */
static packed_copy *create(dsdk_device *device, const allocation *constant, uint64_t bytes) {
  uint64_t total = bytes;
  for (const packed_copy *copy = constant->copies; copy; copy = copy->next) total += copy->bytes;
  if (total / MOST_GROWTH > constant->bytes) return NULL;
  packed_copy *copy = host_allocate(device->host, sizeof *copy);
  if (!copy) return NULL;
  *copy = (packed_copy){.data = memory_take(device, bytes), .bytes = bytes};
  if (copy->data) return copy;
  host_free(device->host, copy);
  return NULL;
}

const char *packed_find(dsdk_device *device, dsdk_memory memory, const packed_key *key,
                        uint64_t bytes, const void *context, const trace_ticket *ticket) {
  allocation *constant = allocation_of(memory);
  const char *data = search(constant, key);
  if (data) return data;

  pthread_mutex_lock(&device->packing);
  data = search(constant, key);
  packed_copy *copy = data ? NULL : create(device, constant, bytes);
  if (copy) {
    uint64_t start = trace_begin(ticket);
    key->pack(context, copy->data);
    trace_end(ticket, DSDK_TRACE_RANGE, "pack weights", start);
    uint64_t total = atomic_fetch_add(&device->packed_bytes, bytes) + bytes;
    trace_counter(ticket, "packed bytes", (double)total);
    copy->key = *key;
    copy->next = constant->copies;
    constant->copies = copy;
    data = copy->data;
  }
  pthread_mutex_unlock(&device->packing);
  return data;
}

void packed_drop(dsdk_device *device, allocation *constant) {
  if (!constant->copies) return;
  for (packed_copy *copy = constant->copies, *next; copy; copy = next) {
    next = copy->next;
    device->packed_bytes -= copy->bytes;
    memory_give_back(device, copy->data, copy->bytes);
    host_free(device->host, copy);
  }
  trace_ticket ticket = trace_ticket_for(&device->tracer, 0);
  uint64_t total = atomic_load(&device->packed_bytes);
  trace_counter(&ticket, "packed bytes", (double)total);
}
