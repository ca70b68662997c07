/* Copies of constants in the layout that a kernel reads best. A copy belongs to the constant's
 * allocation, so every executable and stream shares it. It lives as long as the constant, or until
 * an allocation needs its room. */
#pragma once

#include "runtime/memory.h"
#include "runtime/thread.h"
#include "runtime/trace.h"

#define PACKED_RANK 5

/* One device's copies. */
typedef struct {
  pthread_mutex_t packing;           /* held while a copy is made */
  monitor monitor;                   /* for the rest */
  LIST_HEAD(, allocation) constants; /* those that have copies */
  uint64_t bytes;
  int readers;
  bool is_evicting;
} packed_store;

void packed_init(packed_store *self);
void packed_destroy(packed_store *self);

/* Running work calls packed_find, and reads what it returns, only between these two. */
void packed_enter(packed_store *self);
void packed_leave(packed_store *self);

/* Writes a whole copy. */
typedef void pack_function(const void *context, char *packed);

/* All that decides a copy's contents. Keys are compared as bytes. */
typedef struct {
  pack_function *pack;
  const char *first;   /* the constant's first element */
  void (*widen)(void); /* the conversion that the elements pass through, if any */
  int64_t element_bytes;
  int64_t flip; /* the bits that are inverted in each element */
  int64_t extents[PACKED_RANK], strides[PACKED_RANK];
} packed_key;

/* The copy, of `bytes`, that `key` names. The first caller makes it with `key->pack(context, ...)`,
 * and others wait. Call it from running work, when the constant's own upload is done.
 * NULL if there is no room: the caller then reads the constant as it reads any operand. */
const char *packed_find(dsdk_device *device, dsdk_memory constant, const packed_key *key,
                        uint64_t bytes, const void *context, const trace_ticket *ticket);

/* The same, but it makes no copy. */
const char *packed_search(dsdk_memory constant, const packed_key *key);

/* Whether the device would hold no more than its `packing_limit` with a further copy. A copy that
 * only saves a few percent of the time is not worth doubling a large model for. */
bool packed_is_affordable(const dsdk_device *device, uint64_t bytes);

/* Frees the copies of an allocation that no queued work uses. */
void packed_drop(dsdk_device *device, allocation *constant);

/* As memory_take, but it waits for running work to leave the copies, and frees as many as it must.
 */
char *packed_evict_for(dsdk_device *device, uint64_t bytes);
