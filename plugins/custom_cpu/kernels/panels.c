#include "kernels/panels.h"

#include "runtime/packed.h"

void panels_pack(const simd_path *simd, const format *type, tile b, int64_t depth, int64_t columns,
                 char *packed) {
  int64_t width = panel_columns(simd, type), panel_pitch = depth * simd->panel_bytes, panel = 0;
  if (!type->widen && b.column_stride == type->size) {
    panel = columns / width;
    simd->pack(packed, b.data, b.row_stride, depth, panel);
  }
  for (; panel * width < columns; panel++) {
    char *to = packed + panel * panel_pitch;
    int64_t filled = min64(width, columns - panel * width);
    if (filled < width) memset(to, 0, (size_t)panel_pitch);
    tile from = tile_from(b, 0, panel * width);
    tile_load(type, &from, depth, filled, to, simd->panel_bytes);
  }
}

typedef struct {
  const dsdk_device *device;
  const constant_factor *factor;
  char *packed;
} packing_job;

static void pack_groups(void *context, int64_t begin, int64_t end, int slot) {
  (void)slot;
  const packing_job *job = context;
  const constant_factor *factor = job->factor;
  const simd_path *simd = job->device->simd;
  int64_t width = panel_columns(simd, factor->type), size = factor->type->compute_size;
  for (int64_t group = begin; group < end; group++) {
    int64_t column = group * GROUP_PANELS * width;
    int64_t columns = min64(GROUP_PANELS * width, factor->columns - column);
    for (int64_t k = 0; k < factor->depth; k += factor->depth_step) {
      panels_pack(simd, factor->type, tile_from(factor->b, k, column),
                  min64(factor->depth_step, factor->depth - k), columns,
                  job->packed + (column * factor->depth + k * round_up(columns, width)) * size);
    }
  }
}

static void pack_constant(const void *context, char *packed) {
  packing_job job = *(const packing_job *)context;
  job.packed = packed;
  int64_t columns = GROUP_PANELS * panel_columns(job.device->simd, job.factor->type);
  work_split work =
      split_work(divide_up(job.factor->columns, columns), columns * job.factor->depth);
  pool_run(job.device->pool, work, pack_groups, &job);
}

const char *panels_of_constant(dsdk_device *device, const operands *at, int position,
                               const constant_factor *factor) {
  const format *type = factor->type;
  packed_key key = {.pack = pack_constant,
                    .first = factor->b.data,
                    .widen = (void (*)(void))type->widen,
                    .element_bytes = type->size,
                    .extents = {factor->depth, factor->columns},
                    .strides = {factor->b.row_stride, factor->b.column_stride}};
  int64_t elements = factor->depth * round_up(factor->columns, panel_columns(device->simd, type));
  return packed_find(device, at->memory[position], &key, (uint64_t)(elements * type->compute_size),
                     &(packing_job){.device = device, .factor = factor}, &at->ticket);
}
