/* The SIMULATED op library. */
#include <math.h>

#include "driver/simulation/context.h"

typedef union {
  float value;
  uint32_t bits;
} float_bits;

static float from_half(uint16_t half) {
  /* Shifted into place, the exponent is 112 too small. The product also mends subnormals. */
  float_bits x = {.bits = (uint32_t)(half & 0x7FFF) << 13};
  x.value *= 0x1p112f;
  if (x.value >= 0x1p16f) x.bits |= 0x7F800000; /* infinity or NaN */
  return half & 0x8000 ? -x.value : x.value;
}

static uint16_t to_half(float value) {
  uint16_t sign = signbit(value) ? 0x8000 : 0;
  float_bits x = {.value = fabsf(value)};
  if (isnan(value)) return sign | 0x7E00;
  if (x.value >= 0x1p16f) return sign | 0x7C00;
  if (x.value < 0x1p-14f) return sign | (uint16_t)lrintf(x.value * 0x1p24f);
  uint32_t rounded = x.bits + 0xFFF + (x.bits >> 13 & 1); /* to nearest, ties to even */
  return sign | (uint16_t)((rounded >> 13) - (112 << 10));
}

static float load(npu_dtype dtype, const void *tensor, int64_t i) {
  if (dtype == NPU_FLOAT16) return from_half(((const uint16_t *)tensor)[i]);
  return dtype == NPU_INT8 ? ((const int8_t *)tensor)[i] : ((const float *)tensor)[i];
}

static void store(npu_dtype dtype, void *tensor, int64_t i, float value) {
  switch (dtype) {
    case NPU_FLOAT32: ((float *)tensor)[i] = value; break;
    case NPU_FLOAT16: ((uint16_t *)tensor)[i] = to_half(value); break;
    case NPU_INT8: ((uint8_t *)tensor)[i] = (uint8_t)lrintf(truncf(value)); break;
  }
}

static void run_map(const void *opaque) {
  const npu_map_task *task = opaque;
  const void *a = sim_pointer(task->a), *b = task->b ? sim_pointer(task->b) : NULL;
  void *out = sim_pointer(task->out);
  for (int64_t i = 0; i < task->count; i++) {
    float second = b ? load(task->input_dtype, b, i) : task->immediate;
    store(task->output_dtype, out, i, task->formula(load(task->input_dtype, a, i), second));
  }
}

npu_result npu_map(npu_context *context, const npu_map_task *task) {
  if ((task->a | task->b | task->out) % NPU_ALIGNMENT) return NPU_INVALID;
  return submit(context, run_map, task, sizeof *task);
}

/* The workspace holds a row of sums and, for float16, one matrix of b in float32. */
uint64_t npu_matmul_workspace(const npu_matmul_task *task) {
  int64_t rows = task->dtype == NPU_FLOAT16 ? 1 + task->k : 1;
  return (uint64_t)(rows * task->n) * sizeof(float);
}

static void multiply_matrices(const npu_matmul_task *task, int64_t batch, const float *restrict b,
                              float *restrict sums) {
  const void *a = sim_pointer(task->a);
  void *out = sim_pointer(task->out);
  int64_t k = task->k, n = task->n;
  for (int64_t row = batch * task->m; row < (batch + 1) * task->m; row++) {
    for (int64_t j = 0; j < n; j++) sums[j] = 0;
    for (int64_t p = 0; p < k; p++) {
      float factor = load(task->dtype, a, row * k + p);
      for (int64_t j = 0; j < n; j++) sums[j] += factor * b[p * n + j];
    }
    for (int64_t j = 0; j < n; j++) store(task->dtype, out, row * n + j, sums[j]);
  }
}

static void run_matmul(const void *opaque) {
  const npu_matmul_task *task = opaque;
  const void *b = sim_pointer(task->b);
  float *sums = sim_pointer(task->workspace), *widened = sums + task->n;
  int64_t size = task->k * task->n;
  for (int64_t batch = 0; batch < task->batches; batch++) {
    if (task->dtype == NPU_FLOAT32) {
      multiply_matrices(task, batch, (const float *)b + batch * size, sums);
    } else {
      for (int64_t i = 0; i < size; i++) widened[i] = load(task->dtype, b, batch * size + i);
      multiply_matrices(task, batch, widened, sums);
    }
  }
}

npu_result npu_matmul(npu_context *context, const npu_matmul_task *task) {
  if ((task->a | task->b | task->out | task->workspace) % NPU_ALIGNMENT) return NPU_INVALID;
  if (task->dtype == NPU_INT8 || !task->workspace) return NPU_INVALID;
  return submit(context, run_matmul, task, sizeof *task);
}

/* With its top bit flipped, an int8 reads as 128 more. That cancels against its zero point. */
static void run_integer_matmul(const void *opaque) {
  const npu_integer_matmul_task *task = opaque;
  const uint8_t *a = sim_pointer(task->a.values), *b = sim_pointer(task->b.values);
  const uint8_t *a_zero = task->a.zero ? sim_pointer(task->a.zero) : NULL;
  const uint8_t *b_zero = task->b.zero ? sim_pointer(task->b.zero) : NULL;
  uint8_t a_flip = task->a.is_signed ? 128 : 0, b_flip = task->b.is_signed ? 128 : 0;
  int64_t k = task->k, n = task->n;
  uint32_t *restrict sums = sim_pointer(task->out); /* unsigned, so that they may wrap */
  for (int64_t row = 0; row < task->batches * task->m; row++, sums += n) {
    const uint8_t *matrix = b + row / task->m * k * n;
    uint32_t total = 0;
    for (int64_t j = 0; j < n; j++) sums[j] = 0;
    for (int64_t p = 0; p < k; p++) {
      int factor = (a[row * k + p] ^ a_flip) - ((a_zero ? *a_zero : 0) ^ a_flip);
      for (int64_t j = 0; j < n; j++) sums[j] += (uint32_t)(factor * (matrix[p * n + j] ^ b_flip));
      total += (uint32_t)factor;
    }
    for (int64_t j = 0; j < n; j++)
      sums[j] -= total * (uint32_t)((b_zero ? b_zero[j] : 0) ^ b_flip);
  }
}

npu_result npu_integer_matmul(npu_context *context, const npu_integer_matmul_task *task) {
  npu_address factors = task->a.values | task->a.zero | task->b.values | task->b.zero;
  if ((factors | task->out) % NPU_ALIGNMENT) return NPU_INVALID;
  return submit(context, run_integer_matmul, task, sizeof *task);
}

static void run_softmax(const void *opaque) {
  const npu_softmax_task *task = opaque;
  const void *x = sim_pointer(task->x);
  void *out = sim_pointer(task->out);
  float row[NPU_ROW_BUFFER];
  for (int64_t start = 0; start < task->rows * task->length; start += task->length) {
    float maximum = -INFINITY, sum = 0;
    for (int64_t i = 0; i < task->length; i++) {
      row[i] = load(task->dtype, x, start + i);
      maximum = fmaxf(maximum, row[i]);
    }
    for (int64_t i = 0; i < task->length; i++) sum += row[i] = expf(row[i] - maximum);
    for (int64_t i = 0; i < task->length; i++) store(task->dtype, out, start + i, row[i] / sum);
  }
}

npu_result npu_softmax(npu_context *context, const npu_softmax_task *task) {
  if ((task->x | task->out) % NPU_ALIGNMENT) return NPU_INVALID;
  if (task->dtype == NPU_INT8 || task->length > NPU_ROW_BUFFER) return NPU_INVALID;
  return submit(context, run_softmax, task, sizeof *task);
}
