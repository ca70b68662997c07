/* The SIMULATED chip's processor: an interpreter of its instructions. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "driver/ipu.h"
#include "driver/simulation/memory.h"

#define AT(pointer, bytes) (*(float *)((pointer) + (bytes)))

/* ---- Matrix products. A packed matrix is [panels, depth, PANEL], padded with zeros. -------- */

#define PANEL 16

ipu_result ipu_pack(ipu_chip *chip, ipu_address matrix, const int64_t shape[2],
                    const int64_t steps[2], ipu_address *packed) {
  int64_t depth = shape[0], n = shape[1], padded = (n + PANEL - 1) / PANEL * PANEL;
  ipu_result result = ipu_alloc(chip, (uint64_t)(depth * padded) * sizeof(float), packed);
  if (result != IPU_SUCCESS) return result;
  char *b = sim_pointer(matrix);
  float *out = sim_pointer(*packed);
  for (int64_t first = 0; first < n; first += PANEL) {
    for (int64_t p = 0; p < depth; p++) {
      for (int64_t j = first; j < first + PANEL; j++) {
        *out++ = j < n ? AT(b, p * steps[0] + j * steps[1]) : 0;
      }
    }
  }
  return IPU_SUCCESS;
}

/* `row` is a row of out, with the row of a and the whole matrix b. */
static void multiply_row(const sim_loop *row, const void *data) {
  const ipu_instruction *in = data;
  int64_t a_step = *row->a_steps, down = in->b.steps[in->rank - 2], across = *row->b_steps;
  for (int64_t first = 0; first < *row->shape; first += PANEL) {
    int64_t width = *row->shape - first < PANEL ? *row->shape - first : PANEL;
    float sums[PANEL] = {0};
    if (in->opcode == IPU_MATMUL_PACKED) {
      const float *panel = (const float *)row->b + first * in->depth;
      for (int64_t p = 0; p < in->depth; p++) {
        for (int j = 0; j < PANEL; j++) sums[j] += AT(row->a, p * a_step) * panel[p * PANEL + j];
      }
    } else {
      for (int64_t p = 0; p < in->depth; p++) {
        for (int64_t j = 0; j < width; j++) {
          sums[j] += AT(row->a, p * a_step) * AT(row->b, p * down + (first + j) * across);
        }
      }
    }
    for (int64_t j = 0; j < width; j++) AT(row->out, (first + j) * *row->out_steps) = sums[j];
  }
}

/* ---- Elementwise instructions and reductions ----------------------------------------------- */

static float compute(ipu_opcode opcode, float a, float b) {
  switch (opcode) {
    case IPU_NEGATE: return -a;
    case IPU_EXP: return expf(a);
    case IPU_SQRT: return sqrtf(a);
    case IPU_TANH: return tanhf(a);
    case IPU_ERF: return erff(a);
    case IPU_SUM:
    case IPU_ADD: return a + b;
    case IPU_SUBTRACT: return a - b;
    case IPU_MULTIPLY: return a * b;
    case IPU_DIVIDE: return a / b;
    case IPU_POW: return powf(a, b);
    case IPU_MAX:
    case IPU_MAXIMUM: return a > b || isnan(a) ? a : b;
    default: return NAN;
  }
}

static void compute_row(const sim_loop *row, const void *data) {
  const ipu_instruction *in = data;
  for (int64_t i = 0; i < *row->shape; i++) {
    float a = AT(row->a, i * *row->a_steps), b = AT(row->b, i * *row->b_steps);
    AT(row->out, i * *row->out_steps) = compute(in->opcode, a, b);
  }
}

/* ---- Programs ------------------------------------------------------------------------------ */

static char *locate(const ipu_operand *operand, const ipu_binding *bindings) {
  const ipu_binding *binding = &bindings[operand->slot];
  if (!binding->address) return (char *)binding->immediate;
  return (char *)sim_pointer(binding->address) + operand->offset;
}

static void execute(const ipu_instruction *in, const ipu_binding *bindings) {
  sim_loop loop = {
      .rank = in->rank,
      .shape = in->shape,
      .out = locate(&in->out, bindings),
      .a = locate(&in->a, bindings),
      .b = locate(&in->b, bindings),
      .out_steps = in->out.steps,
      .a_steps = in->a.steps,
      .b_steps = in->b.steps,
  };
  if (in->opcode == IPU_COPY) {
    sim_copy(loop, in->element_bytes);
  } else if (in->opcode == IPU_MATMUL || in->opcode == IPU_MATMUL_PACKED) {
    ipu_operand b = in->b;
    b.steps[in->rank - 2] = 0; /* every row reads all of b */
    loop.b_steps = b.steps;
    sim_for_each_row(loop, multiply_row, in);
  } else if (in->opcode == IPU_SUM || in->opcode == IPU_MAX) {
    float identity = in->opcode == IPU_SUM ? 0 : -INFINITY;
    sim_loop fill = loop;
    fill.a = (char *)&identity;
    fill.a_steps = (const int64_t[IPU_RANK]){0};
    sim_copy(fill, sizeof identity);
    loop.b = loop.out;
    loop.b_steps = loop.out_steps;
    sim_for_each_row(loop, compute_row, in);
  } else {
    sim_for_each_row(loop, compute_row, in);
  }
}

static bool is_valid(const ipu_image *image, uint64_t bytes) {
  if (bytes < sizeof *image || image->format != IPU_IMAGE_FORMAT) return false;
  if (bytes != sizeof *image + image->instruction_count * sizeof(ipu_instruction)) return false;
  for (uint32_t i = 0; i < image->instruction_count; i++) {
    const ipu_instruction *in = &image->instructions[i];
    uint64_t slots = image->slot_count;
    if (in->opcode >= IPU_OPCODE_COUNT || in->rank > IPU_RANK) return false;
    if (in->out.slot >= slots || in->a.slot >= slots || in->b.slot >= slots) return false;
  }
  return true;
}

/* A loaded program is a copy of its image. */
ipu_result ipu_load(ipu_chip *chip, const ipu_image *image, uint64_t bytes, ipu_program **program) {
  if (!is_valid(image, bytes)) return IPU_BAD_IMAGE;
  if (!(*program = malloc(bytes))) return IPU_NO_RESOURCES;
  memcpy(*program, image, bytes);
  return IPU_SUCCESS;
}

void ipu_unload(ipu_chip *chip, ipu_program *program) { free(program); }

void ipu_run(ipu_chip *chip, const ipu_program *program, const ipu_binding *bindings) {
  const ipu_image *image = (const ipu_image *)program;
  for (uint32_t i = 0; i < image->instruction_count; i++)
    execute(&image->instructions[i], bindings);
}
