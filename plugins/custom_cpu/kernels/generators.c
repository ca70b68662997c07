/* Ops that make a 1-d tensor from positions alone: iota and random_bits. */
#include "kernels/kernel.h"
#include "kernels/registry.h"
#include "kernels/tile.h"

typedef struct generator_plan generator_plan;

/* Fills `values` with at least `count` elements, from position `start` on. `start` is a multiple
 * of TILE_ELEMENTS. */
typedef void fill_function(const generator_plan *plan, const operands *at, int64_t start,
                           int64_t count, tile_buffer *values);

struct generator_plan {
  dsdk_executable base;
  fill_function *fill;
  format type;
  map_routine *from_int64;
  int64_t length, stride;
};

static void fill_iota(const generator_plan *plan, const operands *at, int64_t start, int64_t count,
                      tile_buffer *values) {
  int64_t positions[TILE_ELEMENTS];
  for (int64_t i = 0; i < count; i++) positions[i] = start + i;
  convert(plan->from_int64, values->bytes, positions, count);
}

/* Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"). */
static void philox(uint64_t key, uint64_t counter, uint32_t words[4]) {
  uint32_t a = (uint32_t)counter, b = (uint32_t)(counter >> 32), c = 0, d = 0;
  uint32_t key_low = (uint32_t)key, key_high = (uint32_t)(key >> 32);
  for (int round = 0; round < 10; round++) {
    uint64_t first = a * UINT64_C(0xD2511F53), second = c * UINT64_C(0xCD9E8D57);
    a = (uint32_t)(second >> 32) ^ b ^ key_low;
    b = (uint32_t)second;
    c = (uint32_t)(first >> 32) ^ d ^ key_high;
    d = (uint32_t)first;
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  words[0] = a, words[1] = b, words[2] = c, words[3] = d;
}

static void fill_random(const generator_plan *plan, const operands *at, int64_t start,
                        int64_t count, tile_buffer *values) {
  uint64_t key = *(const uint64_t *)at->data[1], counter = *(const uint64_t *)at->data[2];
  for (int64_t i = 0; i < count; i += 4) {
    philox(key, counter + (uint64_t)(start + i) / 4, (uint32_t *)values->bytes + i);
  }
}

static void generate_tiles(void *context, int64_t begin, int64_t end, int slot) {
  const kernel_job *job = context;
  const generator_plan *plan = job->plan;
  tile out = {.data = job->at->data[OUT], .column_stride = plan->stride};
  tile_buffer values;
  for (int64_t start = begin * TILE_ELEMENTS; start < end * TILE_ELEMENTS; start += TILE_ELEMENTS) {
    int64_t count = min64(TILE_ELEMENTS, plan->length - start);
    plan->fill(plan, job->at, start, count, &values);
    tile_write(&plan->type, tile_from(out, 0, start), 1, count, values.bytes);
  }
}

static dsdk_status publish(dsdk_device *device, const dsdk_call *call, generator_plan *plan,
                           int64_t element_cost, dsdk_prepared *prepared, dsdk_sink *sink) {
  plan->length = call->outputs[0]->shape[0];
  plan->stride = byte_stride(call->outputs[0], 0);
  plan->base = split_plan(generate_tiles, divide_up(plan->length, TILE_ELEMENTS),
                          TILE_ELEMENTS * element_cost);
  plan->base.cost = plan->length * element_cost; /* the last tile may be short */
  return kernel_publish(device, call, &plan->base, sizeof *plan, 0, prepared, sink);
}

static dsdk_status prepare_iota(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                                dsdk_sink *sink) {
  generator_plan plan = {.fill = fill_iota};
  TRY(format_for_arithmetic(device->simd, call->outputs[0], &plan.type, sink));
  plan.from_int64 = device->simd->conversions[TYPE_INT64][plan.type.compute];
  return publish(device, call, &plan, 4, prepared, sink);
}

static dsdk_status prepare_random(dsdk_device *device, const dsdk_call *call,
                                  dsdk_prepared *prepared, dsdk_sink *sink) {
  generator_plan plan = {.fill = fill_random,
                         .type = format_for_moving(device->simd, call->outputs[0])};
  return publish(device, call, &plan, 16, prepared, sink);
}

const dsdk_kernel generator_kernels[] = {
    KERNEL("iota", prepare_iota, NULL),
    KERNEL("random_bits", prepare_random, NULL),
    {0},
};
