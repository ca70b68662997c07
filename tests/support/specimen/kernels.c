/* Kernels for float32 and, where the table says so, float16 and int32. */
#include "specimen.h"

char *at(view *v, int64_t i) {
  int64_t offset = 0;
  for (int axis = v->rank - 1; axis > 0; axis--) {
    offset += i % v->shape[axis] * v->strides[axis];
    i /= v->shape[axis];
  }
  if (v->rank) offset += i * v->strides[0];
  return (v->is_scalar ? v->scalar : v->data) + offset * (v->dtype.bits / 8);
}

static float get(view *v, int64_t i) {
  return v->dtype.bits == 16 ? (float)*(_Float16 *)at(v, i) : *(float *)at(v, i);
}

static void put(view *v, int64_t i, float value) {
  if (v->dtype.bits == 16) *(_Float16 *)at(v, i) = (_Float16)value;
  if (v->dtype.bits == 32) *(float *)at(v, i) = value;
}

static int64_t get_int(view *v, int64_t i) {
  return v->dtype.bits == 64 ? *(int64_t *)at(v, i) : *(int32_t *)at(v, i);
}

static int64_t after(const view *v, int axis) {
  int64_t count = 1;
  while (++axis < v->rank) count *= v->shape[axis];
  return count;
}

/* The number of element `k` along `axis`, in the line numbered `line`. */
static int64_t along(const view *v, int axis, int64_t line, int64_t k) {
  int64_t inner = after(v, axis);
  return (line / inner * v->shape[axis] + k) * inner + line % inner;
}

#define EACH(i, n) for (int64_t i = 0; i < (n); i++)
#define KERNEL(name) static dsdk_status name##_kernel(job *j)
#define FLOAT_MAP(name, expression)                               \
  KERNEL(name) {                                                  \
    EACH(i, j->out.count) {                                       \
      float a = get(&j->x, i), b = j->y.data ? get(&j->y, i) : 0; \
      float c = j->z.data ? get(&j->z, i) : 0;                    \
      put(&j->out, i, (expression));                              \
    }                                                             \
    return DSDK_OK;                                               \
  }
#define INT_MAP(name, expression)                                           \
  KERNEL(name) {                                                            \
    EACH(i, j->out.count) {                                                 \
      int64_t a = get_int(&j->x, i), b = j->y.data ? get_int(&j->y, i) : 0; \
      *(uint32_t *)at(&j->out, i) = (uint32_t)(expression);                 \
    }                                                                       \
    return DSDK_OK;                                                         \
  }

static float larger(float a, float b) { return a > b || a != a ? a : b; }
static float smaller(float a, float b) { return a < b || a != a ? a : b; }
static float cubic(float a) { return 0.7978845608f * (a + 0.044715f * a * a * a); }

FLOAT_MAP(add, a + b)
FLOAT_MAP(multiply, b *a)
FLOAT_MAP(subtract, a - b)
FLOAT_MAP(negative, -a)
FLOAT_MAP(round, rintf(a))
FLOAT_MAP(tanh, tanhf(a))
FLOAT_MAP(expm1, expm1f(a))
FLOAT_MAP(maximum, larger(a, b))
FLOAT_MAP(clip, smaller(larger(a, b), c))
FLOAT_MAP(relu, a < 0 ? 0 : a)
FLOAT_MAP(sigmoid, 1 / (1 + expf(-a)))
FLOAT_MAP(gelu_tanh, 0.5f * a * (1 + tanhf(cubic(a))))
FLOAT_MAP(swish, a / (1 + expf(-j->epsilon * a)))
INT_MAP(abs, llabs(a))
INT_MAP(floor_divide, b ? a / b - (a % b && (a < 0) != (b < 0)) : 0)
INT_MAP(bitwise_left_shift, b < 0 || b > 31 ? 0 : (uint64_t)a << b)

KERNEL(copy) {
  int size = j->out.dtype.bits / 8;
  if (j->out.rank == 1 && j->out.strides[0] == 1 && j->x.strides[0] == 1) {
    memcpy(j->out.data, j->x.data, (size_t)(j->out.count * size));
    return DSDK_OK;
  }
  EACH(i, j->out.count) memcpy(at(&j->out, i), at(&j->x, i), (size_t)size);
  return DSDK_OK;
}

KERNEL(cast) {
  EACH(i, j->out.count) put(&j->out, i, get(&j->x, i));
  return DSDK_OK;
}

KERNEL(less) {
  EACH(i, j->out.count) * at(&j->out, i) = get(&j->x, i) < get(&j->y, i);
  return DSDK_OK;
}

/* The output element that input element `i` is reduced into. */
static int64_t target(job *j, int64_t i) {
  int64_t result = 0, step = 1;
  for (int axis = j->x.rank - 1; axis >= 0; axis--) {
    if (!(j->reduced >> axis & 1)) result += i % j->x.shape[axis] * step;
    step *= j->out.shape[axis];
    i /= j->x.shape[axis];
  }
  return result;
}

static dsdk_status accumulate(job *j, float divisor) {
  float *totals = calloc((size_t)j->out.count, sizeof *totals);
  EACH(i, j->x.count) totals[target(j, i)] += get(&j->x, i);
  EACH(i, j->out.count) put(&j->out, i, totals[i] / divisor);
  free(totals);
  return DSDK_OK;
}

KERNEL(sum) { return accumulate(j, 1); }
KERNEL(mean) { return accumulate(j, (float)(j->x.count / j->out.count)); }

KERNEL(max) {
  EACH(i, j->out.count) put(&j->out, i, -INFINITY);
  EACH(i, j->x.count) {
    put(&j->out, target(j, i), larger(get(&j->out, target(j, i)), get(&j->x, i)));
  }
  return DSDK_OK;
}

KERNEL(argmax) {
  EACH(line, j->out.count) {
    int64_t best = 0;
    EACH(k, j->x.shape[j->axis]) {
      float top = get(&j->x, along(&j->x, j->axis, line, best));
      float value = get(&j->x, along(&j->x, j->axis, line, k));
      if (value > top || (value != value && top == top)) best = k;
    }
    *(int64_t *)at(&j->out, line) = best;
  }
  return DSDK_OK;
}

KERNEL(matmul) {
  enum { TILE = 16 };
  int64_t m = j->x.shape[j->x.rank - 2], k = j->x.shape[j->x.rank - 1];
  int64_t n = j->y.shape[j->y.rank - 1];
  EACH(row, j->out.count / n) EACH(tile, (n + TILE - 1) / TILE) {
    int64_t width = n - tile * TILE < TILE ? n - tile * TILE : TILE;
    float sums[TILE] = {0};
    EACH(p, k) {
      float left = get(&j->x, row * k + p);
      EACH(c, width) sums[c] += left * get(&j->y, (row / m * k + p) * n + tile * TILE + c);
    }
    EACH(c, width) put(&j->out, row * n + tile * TILE + c, sums[c]);
  }
  return DSDK_OK;
}

/* A work group: each lane takes every LANES-th element, and a tree joins the lanes. */
KERNEL(softmax) {
  enum { LANES = 256 };
  int64_t n = j->x.shape[j->axis];
  EACH(line, j->x.count / n) {
    float lanes[LANES], sum = 0;
    EACH(lane, LANES) lanes[lane] = -INFINITY;
    EACH(k, n)
    lanes[k % LANES] = fmaxf(lanes[k % LANES], get(&j->x, along(&j->x, j->axis, line, k)));
    for (int half = LANES / 2; half > 0; half /= 2) {
      EACH(lane, half) lanes[lane] = fmaxf(lanes[lane], lanes[lane + half]);
    }
    float peak = lanes[0];
    EACH(k, n) sum += expf(get(&j->x, along(&j->x, j->axis, line, k)) - peak);
    EACH(k, n) {
      int64_t i = along(&j->x, j->axis, line, k);
      put(&j->out, i, expf(get(&j->x, i) - peak) / sum);
    }
  }
  return DSDK_OK;
}

KERNEL(layer_norm) {
  int64_t n = j->x.shape[j->x.rank - 1];
  EACH(row, j->x.count / n) {
    float mean = 0, variance = 0;
    EACH(k, n) mean += get(&j->x, row * n + k);
    mean /= n;
    EACH(k, n) variance += powf(get(&j->x, row * n + k) - mean, 2);
    variance /= n;
    EACH(k, n) {
      float value = (get(&j->x, row * n + k) - mean) / sqrtf(variance + j->epsilon);
      put(&j->out, row * n + k,
          value * (j->y.data ? get(&j->y, k) : 1) + (j->z.data ? get(&j->z, k) : 0));
    }
  }
  return DSDK_OK;
}

/* The element of x that index `i` names, or -1. */
static int64_t indexed(job *j, int64_t i) {
  int64_t n = j->x.shape[j->axis], inner = after(&j->y, j->axis);
  int64_t index = get_int(&j->y, i);
  if (index < 0) index += n;
  if (index < 0 || index >= n) return -1;
  return along(&j->x, j->axis, i / inner / j->y.shape[j->axis] * inner + i % inner, index);
}

KERNEL(gather) {
  EACH(i, j->out.count) {
    if (indexed(j, i) < 0) return DSDK_INDEX_ERROR;
    memcpy(at(&j->out, i), at(&j->x, indexed(j, i)), 4);
  }
  return DSDK_OK;
}

KERNEL(scatter_add) {
  EACH(i, j->out.count) put(&j->out, i, get(&j->x, i));
  EACH(i, j->y.count) {
    int64_t place = indexed(j, i);
    if (place < 0) return DSDK_INDEX_ERROR;
    put(&j->out, place, get(&j->out, place) + get(&j->z, i));
  }
  return DSDK_OK;
}

/* ---- The glue ------------------------------------------------------------------------------ */

enum { F32 = 1, F16 = 2, I32 = 4, ANY = 8 };

typedef struct {
  const char *op;
  dsdk_status (*kernel)(job *);
  int dtypes;
  uint32_t also_accepts;
} row;

#define ROW(name, dtypes, flags) {"dsdk." #name, name##_kernel, dtypes, flags}
#define MAPS (DSDK_ACCEPTS_ALIASING | DSDK_ACCEPTS_SCALARS)
static const row rows[] = {
    ROW(copy, ANY, DSDK_ACCEPTS_SCALARS),
    ROW(cast, F32 | F16, 0),
    ROW(add, F32 | F16, MAPS),
    ROW(multiply, F32, MAPS),
    ROW(subtract, F32, MAPS),
    ROW(negative, F32, MAPS),
    ROW(round, F32, MAPS),
    ROW(tanh, F32, MAPS),
    ROW(expm1, F32, MAPS),
    ROW(maximum, F32, MAPS),
    ROW(clip, F32, MAPS),
    ROW(relu, F32, MAPS),
    ROW(sigmoid, F32, MAPS),
    ROW(gelu_tanh, F32, MAPS),
    ROW(less, F32, MAPS),
    ROW(abs, I32, MAPS),
    ROW(floor_divide, I32, MAPS),
    ROW(bitwise_left_shift, I32, MAPS),
    ROW(sum, F32 | F16, 0),
    ROW(mean, F32 | F16, 0),
    ROW(max, F32, 0),
    ROW(argmax, F32, 0),
    ROW(matmul, F32 | F16, 0),
    ROW(softmax, F32, DSDK_ACCEPTS_ALIASING),
    ROW(layer_norm, F32, DSDK_ACCEPTS_ALIASING),
    ROW(gather, F32, DSDK_ACCEPTS_BAD_INDICES),
    ROW(scatter_add, F32, DSDK_ACCEPTS_BAD_INDICES | MAPS),
    {"specimen.swish", swish_kernel, F32, 0},
};
enum { ROWS = sizeof rows / sizeof *rows };

static int dtype_bit(const dsdk_tensor *t) {
  return ANY | dsdk_has_dtype(t, DSDK_FLOAT, 32) * F32 | dsdk_has_dtype(t, DSDK_FLOAT, 16) * F16 |
         dsdk_has_dtype(t, DSDK_INT, 32) * I32;
}

static dsdk_status prepare(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                           dsdk_sink *sink) {
  const row *r = call->kernel_data;
  if (!(dtype_bit(call->inputs[0]) & r->dtypes) ||
      (r->kernel == cast_kernel && !(dtype_bit(call->outputs[0]) & r->dtypes))) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "not in this dtype");
  }
  job *plan = device->host->allocate(device->host->context, sizeof *plan, 16);
  *plan = (job){.kernel = r->kernel};
  if (call->attribute_count) {
    const dsdk_attribute *attribute = call->attributes[0];
    plan->axis = (int)attribute->int_value;
    plan->epsilon = (float)attribute->float_value;
    EACH(i, (int64_t)attribute->int_count) plan->reduced |= 1u << attribute->ints[i];
  }
  prepared->executable = (dsdk_executable *)plan;
  return DSDK_OK;
}

static void release(dsdk_device *device, dsdk_executable *executable) {
  device->host->deallocate(device->host->context, executable);
}

view view_of(dsdk_device *device, const dsdk_tensor *t) {
  if (!t) return (view){0};
  view v = {.dtype = t->dtype, .rank = (int)t->rank, .count = dsdk_element_count(t)};
  v.data = address(device, t->memory, t->offset);
  EACH(axis, v.rank) {
    v.shape[axis] = t->shape[axis];
    v.strides[axis] = t->strides[axis];
  }
  if (t->flags & DSDK_TENSOR_SCALAR) {
    v.is_scalar = true;
    memcpy(v.scalar, t->scalar, t->dtype.bits / 8);
  }
  return v;
}

static dsdk_status run_job(void *arguments) {
  job *j = arguments;
  return j->kernel(j);
}

static dsdk_status launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  job j = *(job *)call->executable;
  j.x = view_of(device, call->inputs[0]);
  if (call->input_count > 1) j.y = view_of(device, call->inputs[1]);
  if (call->input_count > 2) j.z = view_of(device, call->inputs[2]);
  j.out = view_of(device, call->outputs[0]);
  return enqueue(call->stream, run_job, &j, sizeof j, sink);
}

void resolve(job *j, uint32_t position) { j->kernel = rows[position].kernel; }

const dsdk_kernel_table *kernel_table(void) {
  static dsdk_kernel kernels[ROWS + QUANTISED_KERNELS];
  static const dsdk_kernel *list[ROWS + QUANTISED_KERNELS];
  static const dsdk_kernel_table table = {sizeof table, sizeof list / sizeof *list, list};
  uint32_t layouts = DSDK_ACCEPTS_STRIDES | DSDK_ACCEPTS_NEGATIVE_STRIDES | DSDK_ACCEPTS_OFFSETS;
  EACH(i, ROWS) {
    kernels[i] = (dsdk_kernel){.size = sizeof *kernels,
                               .op = rows[i].op,
                               .op_version = 1,
                               .accepts = layouts | DSDK_ACCEPTS_EMPTY | rows[i].also_accepts,
                               .data = &rows[i],
                               .prepare = prepare,
                               .launch = launch,
                               .release = release};
  }
  EACH(i, QUANTISED_KERNELS) kernels[ROWS + i] = quantized_kernel(i, DSDK_ACCEPTS_EMPTY | layouts);
  EACH(i, table.kernel_count) list[i] = &kernels[i];
  return &table;
}
