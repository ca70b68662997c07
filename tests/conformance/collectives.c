/* Sound collectives for the specimen, as plain as they can be: each message is a file in FOLDER.
 * A group first posts all that it gives, and then collects all that it gets. */
#include <stdatomic.h>
#include <stdio.h>
#include <sys/random.h>

#include "specimen.h"

enum { MAX_RANKS = 8, MAX_GROUP = 64, BFLOAT = 4, BOOL = 6 };

struct dsdk_communicator {
  dsdk_device *device;
  uint64_t id, timeout_ns, posted[MAX_RANKS], collected[MAX_RANKS];
  uint32_t rank, ranks;
  atomic_bool aborted, broken;
};

typedef struct {
  dsdk_communicator *c;
  uint32_t count;
  dsdk_collective calls[MAX_GROUP];
} group;

static uint64_t nanoseconds(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return (uint64_t)t.tv_sec * 1000000000 + (uint64_t)t.tv_nsec;
}

typedef char path[1024];

static void name_message(path name, dsdk_communicator *c, uint32_t from, uint32_t to, uint64_t n) {
  snprintf(name, sizeof(path), "%s/%lx.%u.%u.%lu", FOLDER, c->id, from, to, n);
}

static bool await_file(dsdk_communicator *c, const char *name, bool present) {
  uint64_t began = nanoseconds();
  while ((access(name, F_OK) == 0) != present) {
    if (c->aborted || nanoseconds() - began > c->timeout_ns) return false;
    usleep(200);
  }
  return true;
}

static void post(dsdk_communicator *c, uint32_t to, const char *data, size_t size) {
  path name, draft;
  name_message(name, c, c->rank, to, c->posted[to]++);
  name_message(draft, c, c->rank, MAX_RANKS, 0);
  FILE *file = fopen(draft, "wb");
  if (size) fwrite(data, 1, size, file);
  fclose(file);
  rename(draft, name);
}

static bool fetch(dsdk_communicator *c, uint32_t from, char *data, size_t size) {
  path name;
  name_message(name, c, from, c->rank, c->collected[from]++);
  if (!await_file(c, name, true)) return false;
  FILE *file = fopen(name, "rb");
  if (size) size = fread(data, 1, size, file);
  fclose(file);
  return unlink(name) == 0;
}

static double load_real(dsdk_dtype t, const char *p) {
  uint32_t bits = t.code == BFLOAT ? (uint32_t)(*(const uint16_t *)p) << 16 : 0;
  float single;
  memcpy(&single, t.code == BFLOAT ? (const char *)&bits : p, 4);
  return t.bits == 64 ? *(const double *)p : single;
}

static void store_real(dsdk_dtype t, char *p, double value) {
  float single = (float)value;
  uint32_t bits;
  memcpy(&bits, &single, 4);
  if (t.bits == 16) *(uint16_t *)p = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  if (t.bits == 32) *(float *)p = single;
  if (t.bits == 64) *(double *)p = value;
}

static void combine(const dsdk_collective *call, char *into, const char *from) {
  dsdk_dtype t = call->dtype;
  uint32_t how = call->reduction;
  if (t.code == 2 || t.code == BFLOAT) {
    double a = load_real(t, into), b = load_real(t, from);
    double least = isnan(a) || a < b ? a : b, most = isnan(a) || a > b ? a : b;
    store_real(t, into, (double[]){a + b, a * b, least, most}[how]);
    return;
  }
  uint64_t m = 0, n = 0, sign = t.code == 0 ? 1ull << (t.bits - 1) : 0;
  memcpy(&m, into, t.bits / 8);
  memcpy(&n, from, t.bits / 8);
  bool below = (m ^ sign) < (n ^ sign);
  uint64_t whole = (uint64_t[]){m + n, m * n, below ? m : n, below ? n : m}[how];
  if (t.code == BOOL) whole = whole != 0;
  memcpy(into, &whole, t.bits / 8);
}

static bool gives(const dsdk_collective *call, uint32_t from, uint32_t to) {
  if (call->kind == DSDK_COLLECTIVE_REDUCE) return to == call->peer;
  if (call->kind == DSDK_COLLECTIVE_BROADCAST) return from == call->peer;
  return true;
}

static void give(dsdk_communicator *c, const dsdk_collective *call) {
  size_t part = call->count * call->dtype.bits / 8;
  const char *src = address(c->device, call->src, call->src_offset);
  bool scatters =
      call->kind == DSDK_COLLECTIVE_REDUCE_SCATTER || call->kind == DSDK_COLLECTIVE_ALL_TO_ALL;
  if (call->kind == DSDK_COLLECTIVE_SEND) post(c, call->peer, src, part);
  for (uint32_t to = 0; to < c->ranks && call->kind < DSDK_COLLECTIVE_SEND; to++)
    if (gives(call, c->rank, to)) post(c, to, src + scatters * to * part, part);
}

static bool get(dsdk_communicator *c, const dsdk_collective *call) {
  size_t item = call->dtype.bits / 8, length = call->count * item;
  char *dst = address(c->device, call->dst, call->dst_offset);
  if (call->kind >= DSDK_COLLECTIVE_SEND)
    return call->kind == DSDK_COLLECTIVE_SEND || fetch(c, call->peer, dst, length);
  bool gathers =
      call->kind == DSDK_COLLECTIVE_ALL_GATHER || call->kind == DSDK_COLLECTIVE_ALL_TO_ALL;
  char *other = malloc(length + 1);
  bool ok = true, is_first = true;
  for (uint32_t turn = 0; turn < c->ranks && ok; turn++) {
    uint32_t from = turn;
    if (!gives(call, from, c->rank)) continue;
    if (gathers || is_first) {
      ok = fetch(c, from, dst + gathers * from * length, length);
    } else if ((ok = fetch(c, from, other, length))) {
      for (size_t at = 0; at < length; at += item) combine(call, dst + at, other + at);
    }
    is_first = false;
  }
  free(other);
  return ok;
}

static dsdk_status run_group(void *arguments) {
  group *g = arguments;
  bool sound = !g->c->aborted && !g->c->broken;
  for (uint32_t i = 0; i < g->count && sound; i++) give(g->c, &g->calls[i]);
  for (uint32_t k = 0; k < g->count && sound; k++) sound = get(g->c, &g->calls[k]);
  g->c->broken = !sound;
  return sound ? DSDK_OK : DSDK_FAILED;
}

static dsdk_status launch_group(dsdk_device *device, dsdk_stream *stream, dsdk_communicator *c,
                                const dsdk_collective *const *calls, uint32_t count,
                                dsdk_sink *sink) {
  group queued = {c, count};
  for (uint32_t i = 0; i < count; i++) {
    queued.calls[i] = *calls[i];
    bool is_half = calls[i]->dtype.code == 2 && calls[i]->dtype.bits == 16;
    if (is_half && calls[i]->kind <= DSDK_COLLECTIVE_REDUCE)
      return dsdk_fail(sink, DSDK_UNSUPPORTED, "no float16");
    if (is_half && calls[i]->kind == DSDK_COLLECTIVE_REDUCE_SCATTER) return DSDK_UNSUPPORTED;
  }
  return enqueue(stream, run_group, &queued, sizeof queued, sink);
}

static dsdk_status create_unique_id(dsdk_device *device, void *id, dsdk_sink *sink) {
  return getrandom(id, 8, 0) == 8 ? DSDK_OK : DSDK_FAILED;
}

static dsdk_status join(dsdk_device *device, const dsdk_membership *m,
                        dsdk_communicator **communicator, dsdk_sink *sink) {
  dsdk_communicator *joined = device->host->allocate(device->host->context, sizeof *joined, 8);
  *joined = (dsdk_communicator){
      .device = device, .timeout_ns = m->timeout_ns, .rank = m->rank, .ranks = m->rank_count};
  memcpy(&joined->id, m->unique_id, 8);
  *communicator = joined;
  return DSDK_OK;
}

static void leave(dsdk_device *device, dsdk_communicator *leaving) {
  device->host->deallocate(device->host->context, leaving);
}

static void abort_communicator(dsdk_device *device, dsdk_communicator *c) { c->aborted = true; }

const dsdk_collective_table collective_table = {
    .size = sizeof collective_table,
    .unique_id_bytes = 8,
    .create_unique_id = create_unique_id,
    .create_communicator = join,
    .destroy_communicator = leave,
    .launch = launch_group,
    .abort = abort_communicator,
};
