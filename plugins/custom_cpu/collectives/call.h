/* One rank's side of a collective, as it is queued. */
#ifndef COLLECTIVES_CALL_H
#define COLLECTIVES_CALL_H

#include "kernels/format.h"

/* What the ranks must agree on. It has no padding, so it is compared as bytes. */
typedef struct {
  uint64_t count;
  uint32_t kind, reduction, peer;
  dsdk_dtype dtype;
} signature;

typedef struct {
  signature is;
  const char *src; /* NULL where this rank has none */
  char *dst;
  uint64_t bytes; /* of one part */
  format type;    /* with `combine`, for the kinds that reduce */
  map_routine *combine;
  uint64_t steps; /* the rounds, or the pieces of a message, that are done */
  bool finished;
} call;

dsdk_status call_prepare(call *self, const dsdk_collective *collective, const simd_path *simd,
                         uint32_t rank, uint32_t rank_count, dsdk_sink *sink);

static inline bool is_message(const call *self) {
  return self->is.kind == DSDK_COLLECTIVE_SEND || self->is.kind == DSDK_COLLECTIVE_RECEIVE;
}

/* The bytes from `begin` to the end of a part, or `most` if that is less. */
static inline uint64_t bytes_from(const call *self, uint64_t begin, uint64_t most) {
  uint64_t left = begin < self->bytes ? self->bytes - begin : 0;
  return left < most ? left : most;
}

/* Reduces `bytes` of each input, in their order. `out` may be exactly one of them. */
void call_reduce(const call *self, char *out, const char *const inputs[], uint32_t input_count,
                 uint64_t bytes);

/* Whether another rank's call is the counterpart of this one. */
static inline bool call_matches(const call *self, const signature *theirs) {
  if (!is_message(self)) return memcmp(&self->is, theirs, sizeof *theirs) == 0;
  return theirs->count == self->is.count &&
         memcmp(&theirs->dtype, &self->is.dtype, sizeof theirs->dtype) == 0;
}

/* Whether `describe` can take what has come from the network. */
bool signature_is_valid(const signature *is, uint32_t rank_count);

/* "all_reduce(sum) of 4 float32" */
typedef struct {
  char text[72];
} description;
description describe(const signature *is, const uint32_t *rank_names);

#endif
