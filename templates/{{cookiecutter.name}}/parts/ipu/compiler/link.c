/* What depends on the shape: the relocations, and memory planning. Each inner value gets a block of
 * the scratch memory, which a later value reuses after the last instruction that reads it. */
#include "compiler/compiler.h"

typedef struct {
  int64_t offset; /* of its first element */
  uint32_t last_use;
} value;

typedef struct {
  int64_t offset, bytes;
  uint32_t busy_until; /* an instruction's position */
} block;

/* The bytes that a result spans, and how many of them lie before its first element. */
static int64_t span_of(const ipu_instruction *in, int64_t *before) {
  int64_t after = in->element_bytes;
  *before = 0;
  for (uint32_t axis = 0; axis < in->rank; axis++) {
    int64_t reach = (in->shape[axis] - 1) * in->out.steps[axis];
    *before += reach < 0 ? -reach : 0;
    after += reach > 0 ? reach : 0;
  }
  return *before + after;
}

static void move_to_scratch(ipu_operand *operand, slots slots, const value *values) {
  if (operand->slot < slots.count) return;
  operand->offset += values[operand->slot].offset;
  operand->slot = slots.scratch;
}

/* `values` has room for each slot and `blocks` for each instruction. Both are zeroed. */
static void plan(ipu_image *image, slots slots, value *values, block *blocks) {
  for (uint32_t position = 0; position < image->instruction_count; position++) {
    const ipu_instruction *in = &image->instructions[position];
    values[in->a.slot].last_use = values[in->b.slot].last_use = position;
  }
  for (uint32_t position = 0; position < image->instruction_count; position++) {
    ipu_instruction *in = &image->instructions[position];
    if (in->out.slot >= slots.count) {
      int64_t before, bytes = span_of(in, &before);
      block *found = blocks;
      while (found->bytes && (found->busy_until >= position || found->bytes < bytes)) found++;
      if (!found->bytes) {
        found->offset = (int64_t)image->scratch_bytes;
        found->bytes = (bytes + IPU_ALIGNMENT - 1) / IPU_ALIGNMENT * IPU_ALIGNMENT;
        image->scratch_bytes += (uint64_t)found->bytes;
      }
      found->busy_until = values[in->out.slot].last_use;
      values[in->out.slot].offset = found->offset + before;
    }
    move_to_scratch(&in->out, slots, values);
    move_to_scratch(&in->a, slots, values);
    move_to_scratch(&in->b, slots, values);
  }
  image->slot_count = slots.count;
}

ipu_result link_image(const dsdk_host *host, const ipu_image *binary, uint64_t bytes,
                      const int64_t *values, slots slots, ipu_image *image) {
  uint64_t size = image_bytes(binary->instruction_count);
  memcpy(image, binary, size);
  const relocation *relocations = (const relocation *)((const char *)binary + size);
  for (uint64_t i = 0; i < (bytes - size) / sizeof *relocations; i++) {
    int64_t *number = (int64_t *)((char *)image + relocations[i].position);
    *number = values[relocations[i].expression] * relocations[i].scale;
  }
  value *inner = host_new(host, image->slot_count * sizeof *inner);
  block *blocks = host_new(host, image->instruction_count * sizeof *blocks);
  if (inner && blocks) plan(image, slots, inner, blocks);
  ipu_result result = inner && blocks ? IPU_SUCCESS : IPU_NO_RESOURCES;
  host_delete(host, inner);
  host_delete(host, blocks);
  return result;
}
