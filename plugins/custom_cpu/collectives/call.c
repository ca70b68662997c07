#include "collectives/call.h"

#include <inttypes.h>

#include "runtime/host.h"
#include "runtime/memory.h"

#define BLOCK 1024 /* elements that are reduced at a time, in the first-level cache */
#define LENGTH(array) (sizeof(array) / sizeof *(array))

static const struct {
  const char *name;
  bool reduces;
  const char *peer; /* the word before the peer, if the kind names one */
} kinds[] = {
    [DSDK_COLLECTIVE_ALL_REDUCE] = {"all_reduce", true, NULL},
    [DSDK_COLLECTIVE_REDUCE] = {"reduce", true, "to"},
    [DSDK_COLLECTIVE_BROADCAST] = {"broadcast", false, "from"},
    [DSDK_COLLECTIVE_ALL_GATHER] = {"all_gather", false, NULL},
    [DSDK_COLLECTIVE_REDUCE_SCATTER] = {"reduce_scatter", true, NULL},
    [DSDK_COLLECTIVE_ALL_TO_ALL] = {"all_to_all", false, NULL},
    [DSDK_COLLECTIVE_SEND] = {"send", false, "to"},
    [DSDK_COLLECTIVE_RECEIVE] = {"receive", false, "from"},
};

static const struct {
  const char *name;
  map_op of_numbers, of_bools;
} reductions[] = {
    [DSDK_REDUCTION_SUM] = {"(sum)", MAP_ADD, MAP_OR},
    [DSDK_REDUCTION_PRODUCT] = {"(product)", MAP_MULTIPLY, MAP_AND},
    [DSDK_REDUCTION_MIN] = {"(min)", MAP_MINIMUM, MAP_AND},
    [DSDK_REDUCTION_MAX] = {"(max)", MAP_MAXIMUM, MAP_OR},
};

static const char *const type_names[] = {[DSDK_INT] = "int",
                                         [DSDK_UINT] = "uint",
                                         [DSDK_FLOAT] = "float",
                                         [DSDK_BFLOAT] = "bfloat",
                                         [DSDK_BOOL] = "bool"};

dsdk_status call_prepare(call *self, const dsdk_collective *collective, const simd_path *simd,
                         uint32_t rank, uint32_t rank_count, dsdk_sink *sink) {
  uint32_t kind = collective->kind, reduction = collective->reduction, peer = collective->peer;
  if (kind >= LENGTH(kinds) || reduction >= LENGTH(reductions)) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "no collective of kind %u with reduction %u", kind,
                     reduction);
  }
  *self = (call){.is = {collective->count, kind, reduction, peer, collective->dtype}};
  if (peer >= rank_count || (is_message(self) && peer == rank)) {
    return dsdk_fail(sink, DSDK_INVALID_ARGUMENT, "rank %u of %u cannot have rank %u as its peer",
                     rank, rank_count, peer);
  }

  dsdk_tensor element = {.dtype = collective->dtype};
  dsdk_status status = format_for_arithmetic(simd, &element, &self->type, sink);
  if (status != DSDK_OK) return status;
  map_op op = is_bool(&element) ? reductions[reduction].of_bools : reductions[reduction].of_numbers;
  self->combine = simd->maps[self->type.compute][op];

  self->bytes = collective->count * (uint64_t)self->type.size;
  if (self->bytes == 0) return DSDK_OK;
  if (kind != DSDK_COLLECTIVE_RECEIVE && (kind != DSDK_COLLECTIVE_BROADCAST || peer == rank)) {
    self->src = memory_address(collective->src, collective->src_offset);
  }
  if (kind != DSDK_COLLECTIVE_SEND && (kind != DSDK_COLLECTIVE_REDUCE || peer == rank)) {
    self->dst = memory_address(collective->dst, collective->dst_offset);
  }
  return DSDK_OK;
}

static const void *widened(const format *type, void *buffer, const char *in, int64_t count) {
  if (!type->widen) return in;
  convert(type->widen, buffer, in, count);
  return buffer;
}

void call_reduce(const call *self, char *out, const char *const inputs[], uint32_t input_count,
                 uint64_t bytes) {
  const format *type = &self->type;
  _Alignas(CACHE_LINE) uint64_t total[BLOCK], term[BLOCK];
  uint64_t block_bytes = BLOCK * (uint64_t)type->size;
  for (uint64_t at = 0; at < bytes; at += block_bytes) {
    int64_t count = bytes - at < block_bytes ? (int64_t)(bytes - at) / type->size : BLOCK;
    const void *pair[2] = {widened(type, total, inputs[0] + at, count)};
    for (uint32_t i = 1; i < input_count; i++) {
      pair[1] = widened(type, term, inputs[i] + at, count);
      bool is_result = i + 1 == input_count && !type->narrow;
      self->combine(is_result ? (void *)(out + at) : total, pair, count);
      pair[0] = total;
    }
    if (type->narrow) convert(type->narrow, out + at, total, count);
  }
}

bool signature_is_valid(const signature *is, uint32_t rank_count) {
  return is->kind < LENGTH(kinds) && is->reduction < LENGTH(reductions) && is->peer < rank_count &&
         is->dtype.code < LENGTH(type_names) && type_names[is->dtype.code];
}

description describe(const signature *is, const uint32_t *rank_names) {
  char bits[4] = "", peer[24] = "";
  if (is->dtype.code != DSDK_BOOL) snprintf(bits, sizeof bits, "%u", is->dtype.bits);
  if (kinds[is->kind].peer) {
    snprintf(peer, sizeof peer, " %s rank %u", kinds[is->kind].peer, rank_names[is->peer]);
  }
  description result;
  snprintf(result.text, sizeof result.text, "%s%s of %" PRIu64 " %s%s%s", kinds[is->kind].name,
           kinds[is->kind].reduces ? reductions[is->reduction].name : "", is->count,
           type_names[is->dtype.code], bits, peer);
  return result;
}
