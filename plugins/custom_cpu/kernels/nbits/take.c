/* take_nbits. */
#include <inttypes.h>

#include "kernels/nbits/matrix.h"
#include "kernels/registry.h"

enum { TABLE = 1, INDICES, SCALES };

#define ELEMENT_COST 2

typedef struct {
  dsdk_executable base;
  unpack_routine *unpack;
  nbits_matrix table;
  matrix_operand out;
  bool wide_indices;
  int64_t index_stride;
} take_plan;

/* The row that an index names, which may be out of range. */
static int64_t read_index(const take_plan *plan, const operands *at, int64_t i) {
  const char *address = at->data[INDICES] + i * plan->index_stride;
  return plan->wide_indices ? *(const int64_t *)address : *(const int32_t *)address;
}

static bool is_in_range(const take_plan *plan, int64_t index) {
  return index >= -plan->table.rows && index < plan->table.rows;
}

static void unpack_row(const take_plan *plan, const operands *at, int64_t from, int64_t to) {
  const nbits_matrix *table = &plan->table;
  tile_buffer weight, scales, zero_points, values;
  for (int64_t k = 0; k < table->depth; k += TILE_ELEMENTS) {
    int64_t count = min64(TILE_ELEMENTS, table->depth - k);
    int64_t group = k >> table->group_shift, groups = ((count - 1) >> table->group_shift) + 1;
    nbits_rows w = {.bits = table->bits,
                    .group_shift = table->group_shift,
                    .weight = read_rows(&table->weight, at, from, 1, k * table->bits / 8,
                                        count * table->bits / 8, weight.bytes),
                    .scales = read_rows(&table->scales, at, from, 1, group, groups, scales.bytes),
                    .zero_points = read_rows(&table->zero_points, at, from, 1, group, groups,
                                             zero_points.bytes)};
    tile out = operand_from(&plan->out, at, to, k);
    char *target = tile_target(&plan->out.type, out, 1, count, values.bytes);
    plan->unpack((float *)target, &w, count);
    tile_write(&plan->out.type, out, 1, count, target);
  }
}

static void take_rows(void *context, int64_t begin, int64_t end, int slot) {
  const kernel_job *job = context;
  const take_plan *plan = job->plan;
  for (int64_t i = begin; i < end; i++) {
    int64_t index = read_index(plan, job->at, i);
    if (!is_in_range(plan, index)) continue;
    unpack_row(plan, job->at, index < 0 ? index + plan->table.rows : index, i);
  }
}

static dsdk_status run_take(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  const take_plan *plan = (const take_plan *)base;
  run_ranges(base, at, sink);
  for (int64_t i = 0; i < base->work.count; i++) {
    int64_t index = read_index(plan, at, i);
    if (is_in_range(plan, index)) continue;
    return dsdk_fail(sink, DSDK_INDEX_ERROR,
                     "index %" PRId64 " is out of range for an axis of %" PRId64, index,
                     plan->table.rows);
  }
  return DSDK_OK;
}

static dsdk_status prepare_take(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                                dsdk_sink *sink) {
  const simd_path *simd = device->simd;
  const dsdk_tensor *indices = operand_of(call, INDICES);
  take_plan plan = {.unpack = simd->unpack,
                    .wide_indices = indices->dtype.bits == 64,
                    .index_stride = byte_stride(indices, 0)};
  TRY(describe_nbits(simd, call, TABLE, SCALES, &plan.table, sink));
  TRY(describe_floats(simd, operand_of(call, OUT), OUT, &plan.out, sink));
  int64_t row_cost = plan.table.depth * ELEMENT_COST;
  plan.base = split_plan(take_rows, indices->shape[0], row_cost);
  plan.base.run = run_take;
  return kernel_publish(device, call, &plan.base, sizeof plan, 0, prepared, sink);
}

const dsdk_kernel nbits_take_kernels[] = {
    KERNEL("take_nbits", prepare_take, NULL),
    {0},
};
