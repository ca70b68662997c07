/* The threads that all of a plugin's streams and devices share. */
#pragma once

#include "device_sdk.h"

/* Costs are counted in additions of two floats in memory. Work that costs no more than this
 * takes a few microseconds, and is not worth handing to another thread. */
#define SMALL_COST 32768

typedef struct thread_pool thread_pool;

/* `threads` counts the caller of pool_run, so one fewer is started. */
dsdk_status pool_create(const dsdk_host *host, int threads, thread_pool **pool, dsdk_sink *sink);
void pool_destroy(thread_pool *pool);
int pool_threads(const thread_pool *pool);

/* `count` independent items, which threads claim `grain` at a time. */
typedef struct {
  int64_t count;
  int64_t grain;
} work_split;

static inline work_split split_work(int64_t count, int64_t item_cost) {
  int64_t grain = item_cost < SMALL_COST ? SMALL_COST / (item_cost > 0 ? item_cost : 1) : 1;
  return (work_split){.count = count, .grain = grain};
}

/* Does items [begin, end). `slot` is below pool_slots, and no two calls of one pool_run have the
 * same slot at once, so it can select scratch memory. */
typedef void range_function(void *context, int64_t begin, int64_t end, int slot);

int pool_slots(const thread_pool *pool, work_split work);

/* Returns when every item is done. The caller works too, so it never waits for a thread that is
 * busy elsewhere. Any threads may call at once. */
void pool_run(thread_pool *pool, work_split work, range_function *run, void *context);
