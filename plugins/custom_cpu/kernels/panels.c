#include "kernels/panels.h"

#include "runtime/packed.h"

/* Writes `depth` rows of panels that are `panel_pitch` bytes apart. */
static void pack_rows(const simd_path *simd, const format *type, tile b, int64_t depth,
                      int64_t columns, char *packed, int64_t panel_pitch) {
  int64_t width = panel_columns(simd, type), panel = 0;
  if (!type->widen && b.column_stride == type->size) {
    panel = columns / width;
    simd->pack(packed, panel_pitch, b.data, b.row_stride, depth, panel);
  }
  for (; panel * width < columns; panel++) {
    char *to = packed + panel * panel_pitch;
    int64_t filled = min64(width, columns - panel * width);
    if (filled < width) memset(to, 0, (size_t)(depth * simd->panel_bytes));
    tile from = tile_from(b, 0, panel * width);
    tile_load(type, &from, depth, filled, to, simd->panel_bytes);
  }
}

void panels_pack(const simd_path *simd, const format *type, tile b, int64_t depth, int64_t columns,
                 char *packed) {
  pack_rows(simd, type, b, depth, columns, packed, depth * simd->panel_bytes);
}

static void pack_pairs(const simd_path *simd, const pair_routines *pairs, tile b, int64_t terms,
                       int64_t columns, char *packed) {
  int64_t width = simd->panel_bytes / PAIR_BYTES, pitch = divide_up(terms, 2) * simd->panel_bytes;
  int64_t copied = b.row_stride == PAIR_BYTES / 2 ? terms / 2 : 0; /* are side by side already */
  for (int64_t column = 0; copied > 0 && column < columns; column += width) {
    tile panel = {packed + column / width * pitch, simd->panel_bytes, PAIR_BYTES};
    if (columns - column < width) memset(panel.data, 0, (size_t)pitch);
    simd->copy(&panel, &(tile){tile_from(b, 0, column).data, PAIR_BYTES, b.column_stride}, copied,
               min64(width, columns - column), PAIR_BYTES);
  }
  b = tile_from(b, 2 * copied, 0);
  pairs->pack(packed + copied * simd->panel_bytes, pitch, &b, terms - 2 * copied, columns);
}

void factor_pack(const simd_path *simd, const right_factor *b, char *first, int64_t k,
                 int64_t depth, int64_t columns, char *packed) {
  tile tap = {first, b->channels.stride, b->columns.stride};
  if (b->pairs) {
    int64_t terms = min64(2 * depth, factor_terms(b) - 2 * k);
    pack_pairs(simd, b->pairs, tile_from(tap, 2 * k, 0), terms, columns, packed);
    return;
  }
  for (int64_t done = 0, run; done < depth; done += run) {
    int64_t number = (k + done) / b->channels.extent, channel = (k + done) % b->channels.extent;
    run = min64(depth - done, b->channels.extent - channel);
    tap.data = first + number / b->across.extent * b->down.stride +
               number % b->across.extent * b->across.stride;
    pack_rows(simd, &b->type, tile_from(tap, channel, 0), run, columns,
              packed + done * simd->panel_bytes, depth * simd->panel_bytes);
  }
}

/* ---- Constants ----------------------------------------------------------------------------- */

typedef struct {
  const dsdk_device *device;
  const right_factor *b;
  char *first, *packed;
  int64_t depth_step, groups, bytes;
} packing_job;

static void pack_groups(void *context, int64_t begin, int64_t end, int slot) {
  const packing_job *job = context;
  const right_factor *b = job->b;
  const simd_path *simd = job->device->simd;
  int64_t size = b->type.compute_size, width = STRIP_BYTES / size, depth = factor_depth(b);
  for (int64_t group = begin; group < end; group++) {
    int64_t columns = min64(width, b->columns.extent - group * width);
    int64_t row_bytes = round_up(columns * size, simd->panel_bytes);
    char *packed = job->packed + group * depth * STRIP_BYTES;
    for (int64_t k = 0; k < depth; k += job->depth_step) {
      factor_pack(simd, b, job->first + group * width * b->columns.stride, k,
                  min64(job->depth_step, depth - k), columns, packed + k * row_bytes);
    }
    if (!b->pairs) continue;
    bool *has_tiny = (bool *)(job->packed + job->bytes);
    has_tiny[group] = b->pairs->has_tiny(packed, 0, 1, depth * row_bytes / PAIR_BYTES);
  }
}

static void pack_constant(const void *context, char *packed) {
  packing_job job = *(const packing_job *)context;
  job.packed = packed;
  pool_run(job.device->pool, split_work(job.groups, job.bytes / job.groups / 4), pack_groups, &job);
}

kept_panels factor_keep(dsdk_device *device, const operands *at, int position,
                        const right_factor *b, int64_t depth_step, bool is_optional) {
  int64_t row_bytes = round_up(b->columns.extent * b->type.compute_size, device->simd->panel_bytes);
  packing_job job = {.device = device,
                     .b = b,
                     .first = at->data[position],
                     .depth_step = depth_step,
                     .groups = divide_up(row_bytes, STRIP_BYTES),
                     .bytes = factor_depth(b) * row_bytes};
  packed_key key = {
      .pack = pack_constant,
      .first = job.first,
      .widen = b->pairs ? (void (*)(void))b->pairs->pack : (void (*)(void))b->type.widen,
      .element_bytes = b->type.size,
      .extents = {b->down.extent, b->across.extent, b->channels.extent, b->columns.extent,
                  depth_step},
      .strides = {b->down.stride, b->across.stride, b->channels.stride, b->columns.stride}};
  uint64_t bytes = (uint64_t)(job.bytes + (b->pairs ? job.groups : 0));
  dsdk_memory constant = at->memory[position];
  const char *panels = is_optional && !packed_is_affordable(device, bytes)
                           ? packed_search(constant, &key)
                           : packed_find(device, constant, &key, bytes, &job, &at->ticket);
  return (kept_panels){panels, panels ? (const bool *)(panels + job.bytes) : NULL};
}
