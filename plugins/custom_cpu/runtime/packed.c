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

void packed_init(packed_store *self) {
  pthread_mutex_init(&self->packing, NULL);
  monitor_init(&self->monitor);
  LIST_INIT(&self->constants);
}

void packed_destroy(packed_store *self) {
  monitor_destroy(&self->monitor);
  pthread_mutex_destroy(&self->packing);
}

void packed_enter(packed_store *self) {
  monitor_lock(&self->monitor);
  while (self->is_evicting) monitor_wait(&self->monitor, NEVER);
  self->readers++;
  monitor_unlock(&self->monitor);
}

void packed_leave(packed_store *self) {
  monitor_lock(&self->monitor);
  if (--self->readers == 0 && self->is_evicting) monitor_wake_all(&self->monitor);
  monitor_unlock(&self->monitor);
}

bool packed_is_affordable(const dsdk_device *device, uint64_t bytes) {
  return device->allocated + device->imported + bytes <= device->packing_limit;
}

const char *packed_search(dsdk_memory constant, const packed_key *key) {
  for (const packed_copy *copy = allocation_of(constant)->copies; copy; copy = copy->next) {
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

static void publish(packed_store *self, allocation *constant, packed_copy *copy,
                    const trace_ticket *ticket) {
  monitor_lock(&self->monitor);
  copy->next = constant->copies;
  if (!copy->next) LIST_INSERT_HEAD(&self->constants, constant, constants);
  constant->copies = copy;
  self->bytes += copy->bytes;
  trace_counter(ticket, "packed bytes", (double)self->bytes);
  monitor_unlock(&self->monitor);
}

const char *packed_find(dsdk_device *device, dsdk_memory memory, const packed_key *key,
                        uint64_t bytes, const void *context, const trace_ticket *ticket) {
  allocation *constant = allocation_of(memory);
  const char *data = packed_search(memory, key);
  if (data) return data;

  pthread_mutex_lock(&device->packed.packing);
  data = packed_search(memory, key);
  packed_copy *copy = data ? NULL : create(device, constant, bytes);
  if (copy) {
    uint64_t start = trace_begin(ticket);
    key->pack(context, copy->data);
    trace_end(ticket, DSDK_TRACE_RANGE, "pack weights", start);
    copy->key = *key;
    publish(&device->packed, constant, copy, ticket);
    data = copy->data;
  }
  pthread_mutex_unlock(&device->packed.packing);
  return data;
}

/* The store is locked, and the constant has copies. Once it has none, its owner may free it. */
static void free_copies(dsdk_device *device, allocation *constant) {
  LIST_REMOVE(constant, constants);
  for (packed_copy *copy = atomic_exchange(&constant->copies, NULL), *next; copy; copy = next) {
    next = copy->next;
    device->packed.bytes -= copy->bytes;
    memory_give_back(device, copy->data, copy->bytes);
    host_free(device->host, copy);
  }
  trace_ticket ticket = trace_ticket_for(&device->tracer, 0);
  trace_counter(&ticket, "packed bytes", (double)device->packed.bytes);
}

void packed_drop(dsdk_device *device, allocation *constant) {
  if (!constant->copies) return;
  monitor_lock(&device->packed.monitor);
  if (constant->copies) free_copies(device, constant);
  monitor_unlock(&device->packed.monitor);
}

char *packed_evict_for(dsdk_device *device, uint64_t bytes) {
  packed_store *self = &device->packed;
  if (bytes > device->capacity) return NULL;
  monitor_lock(&self->monitor);
  while (self->is_evicting) monitor_wait(&self->monitor, NEVER);
  self->is_evicting = true;
  while (self->readers > 0) monitor_wait(&self->monitor, NEVER);
  char *data;
  while (!(data = memory_take(device, bytes)) && !LIST_EMPTY(&self->constants)) {
    free_copies(device, LIST_FIRST(&self->constants));
  }
  self->is_evicting = false;
  monitor_wake_all(&self->monitor);
  monitor_unlock(&self->monitor);
  return data;
}
