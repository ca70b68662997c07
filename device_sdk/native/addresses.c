/* Addresses for blocks, from a reserved range that has no memory behind it.
 *
 * The range has one region for each power of two, cut into slots of that size. So an address gives
 * its slot by two shifts. A block is smaller than its slot: its end is still an address of its own.
 */
#define _DEFAULT_SOURCE
#include <stdlib.h>
#include <sys/mman.h>

#include "internal.h"

enum { SMALLEST = 9, WIDEST = 38, NARROWEST = 30 }; /* log2 of a slot, and of a region */

typedef struct {
  host_resource *block; /* NULL if the slot is free */
  size_t next_free;     /* one more than its index, or 0 */
} slot;

static struct region {
  slot *slots;
  size_t count, room, first_free;
} regions[WIDEST + 1];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uintptr_t base;
static int region_bits;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }

static bool reserve(void) {
  for (int bits = WIDEST; !base && bits >= NARROWEST; bits -= 2) {
    size_t bytes = (size_t)(bits - SMALLEST + 1) << bits;
    void *range = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) continue;
    base = (uintptr_t)range;
    region_bits = bits;
    pthread_atfork(take_lock, drop_lock, drop_lock);
  }
  return base != 0;
}

/* The index of a free slot, or SIZE_MAX. */
static size_t take_slot(struct region *region, size_t limit) {
  if (region->first_free) {
    size_t index = region->first_free - 1;
    region->first_free = region->slots[index].next_free;
    return index;
  }
  if (region->count == limit) return SIZE_MAX;
  if (region->count == region->room) {
    slot *more = realloc(region->slots, (2 * region->room + 64) * sizeof *more);
    if (!more) return SIZE_MAX;
    region->slots = more;
    region->room = 2 * region->room + 64;
  }
  return region->count++;
}

dsdk_status host_give_address(host_resource *block, void **address, host_error *error) {
  *address = NULL;
  int bits = 64 - __builtin_clzll(block->bytes | ((UINT64_C(1) << SMALLEST) - 1));
  take_lock();
  for (bool reserved = reserve(); reserved && !*address && bits <= region_bits; bits++) {
    size_t index = take_slot(&regions[bits], (size_t)1 << (region_bits - bits));
    if (index == SIZE_MAX) continue;
    regions[bits].slots[index].block = host_retain(block);
    *address = (void *)(base + ((uintptr_t)(bits - SMALLEST) << region_bits) + (index << bits));
  }
  drop_lock();
  if (*address) return DSDK_OK;
  return host_fail(error, DSDK_OUT_OF_MEMORY,
                   "no range of %llu addresses is left; is virtual memory limited (ulimit -v)?",
                   (unsigned long long)block->bytes);
}

/* With the lock held. */
static slot *slot_at(const void *address, struct region **region, uint64_t *offset) {
  uintptr_t distance = (uintptr_t)address - base;
  if (!base || distance >> region_bits > (uintptr_t)(region_bits - SMALLEST)) return NULL;
  int bits = (int)(distance >> region_bits) + SMALLEST;
  size_t index = (distance & (((uintptr_t)1 << region_bits) - 1)) >> bits;
  *region = &regions[bits];
  *offset = distance & (((uintptr_t)1 << bits) - 1);
  slot *found = index < (*region)->count ? &(*region)->slots[index] : NULL;
  return found && found->block && *offset <= found->block->bytes ? found : NULL;
}

host_resource *host_block_at(const void *address, uint64_t *offset) {
  struct region *region;
  take_lock();
  slot *found = slot_at(address, &region, offset);
  host_resource *block = found ? host_retain(found->block) : NULL;
  drop_lock();
  return block;
}

void host_take_address(void *address) {
  struct region *region;
  uint64_t offset;
  take_lock();
  slot *found = slot_at(address, &region, &offset);
  if (found && !offset) {
    host_drop(found->block);
    *found = (slot){.next_free = region->first_free};
    region->first_free = (size_t)(found - region->slots) + 1;
  }
  drop_lock();
}
