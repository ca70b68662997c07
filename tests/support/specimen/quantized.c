/* The 8-bit kernels. They have more operands than a job, so the compiler leaves them alone. */
#include "specimen.h"

enum { X, WEIGHT, X_ZERO, WEIGHT_ZERO, X_SCALE, WEIGHT_SCALE, BIAS, RESIDUAL, OUT_SCALE, OUT_ZERO };

typedef struct task {
  void (*run)(struct task *);
  view in[OUT_ZERO + 1], result[3];
  int64_t channel_axis, stride[2], padding[2], dilation[2], groups;
  char activation[16];
} task;

#define COUNT(i, n) for (int64_t i = 0; i < (n); i++)

/* An absent operand reads as 0, and a 0-d one is the same at every position. */
static int32_t whole(view *v, int64_t i) {
  if (!v->data) return 0;
  char *element = at(v, i);
  if (v->dtype.bits == 32) return *(int32_t *)element;
  return v->dtype.code == DSDK_INT ? *(int8_t *)element : *(uint8_t *)element;
}

static float real(view *v, int64_t i) { return v->data ? *(float *)at(v, i) : 0; }

static void store(view *v, int64_t i, float ratio, int32_t zero) {
  bool is_signed = v->dtype.code == DSDK_INT;
  float lowest = is_signed ? -128 : 0, highest = is_signed ? 127 : 255;
  float steps = isnan(ratio) ? 0 : ratio;
  steps = nearbyintf(steps) + zero;
  *at(v, i) = (char)(int32_t)fmaxf(lowest, fminf(steps, highest));
}

static int64_t position_on(view *v, int64_t axis, int64_t i) {
  for (int64_t later = axis + 1; later < v->rank; later++) i /= v->shape[later];
  return v->rank ? i % v->shape[axis] : 0;
}

static void quantize(task *t) {
  COUNT(i, t->result->count) {
    int64_t c = position_on(t->in, t->channel_axis, i);
    store(t->result, i, real(t->in, i) / real(&t->in[1], c), whole(&t->in[2], c));
  }
}

static void dequantize(task *t) {
  COUNT(i, t->result->count) {
    int64_t c = position_on(t->result, t->channel_axis, i);
    float centred = (float)(whole(t->in, i) - whole(&t->in[2], c));
    *(float *)at(t->result, i) = centred * real(&t->in[1], c);
  }
}

static void dynamic_quantize(task *t) {
  float bottom = 0, top = 0;
  COUNT(i, t->in->count) {
    float element = real(t->in, i);
    if (element < bottom) bottom = element;
    if (element > top || isnan(element)) top = element;
  }
  float step = (top - bottom) / 255;
  if (step < FLT_MIN) step = 1;
  *(float *)t->result[1].data = step;
  store(&t->result[2], 0, -bottom / step, 0);
  COUNT(i, t->in->count) store(t->result, i, real(t->in, i) / step, whole(&t->result[2], 0));
}

static int32_t dot(task *t, int64_t i) {
  view *left = &t->in[X], *right = &t->in[WEIGHT];
  int64_t rows = left->shape[left->rank - 2], depth = left->shape[left->rank - 1];
  int64_t columns = right->shape[right->rank - 1], line = i / columns, column = i % columns;
  int32_t left_zero = whole(&t->in[X_ZERO], 0), right_zero = whole(&t->in[WEIGHT_ZERO], column);
  int32_t total = 0;
  COUNT(d, depth) {
    int32_t u = whole(left, line * depth + d);
    int32_t w = whole(right, (line / rows * depth + d) * columns + column);
    total += (u - left_zero) * (w - right_zero);
  }
  return total;
}

static int32_t window(task *t, int64_t i) {
  const int64_t *image = t->in[X].shape, *filter = t->in[WEIGHT].shape;
  int64_t f = position_on(t->result, 1, i), taps = filter[1] * filter[2] * filter[3];
  int64_t first = position_on(t->result, 0, i) * image[1] + f / (filter[0] / t->groups) * filter[1];
  int64_t y0 = position_on(t->result, 2, i) * t->stride[0] - t->padding[0];
  int64_t x0 = position_on(t->result, 3, i) * t->stride[1] - t->padding[1];
  int32_t origin = whole(&t->in[X_ZERO], 0), filter_zero = whole(&t->in[WEIGHT_ZERO], f);
  int32_t sum = 0;
  COUNT(tap, taps) {
    int64_t y = y0 + tap / filter[3] % filter[2] * t->dilation[0];
    int64_t x = x0 + tap % filter[3] * t->dilation[1], plane = first + tap / filter[3] / filter[2];
    bool inside = y >= 0 && y < image[2] && x >= 0 && x < image[3];
    int32_t pixel = inside ? whole(&t->in[X], (plane * image[2] + y) * image[3] + x) : origin;
    sum += (pixel - origin) * (whole(&t->in[WEIGHT], f * taps + tap) - filter_zero);
  }
  return sum;
}

static float activated(const char *name, float y) {
  if (strcmp(name, "relu") == 0) return y < 0 ? 0 : y;
  if (strcmp(name, "gelu") == 0) return y / 2 * erfcf(-y * 0.70710678f);
  if (strcmp(name, "gelu_tanh") == 0)
    return y / (1 + expf(-y * (1.5957691f + 0.071354816f * y * y)));
  return y;
}

static void product(task *t) {
  COUNT(i, t->result->count) {
    int32_t exact = t->groups ? window(t, i) : dot(t, i);
    if (!t->in[X_SCALE].data) {
      *(int32_t *)at(t->result, i) = exact;
      continue;
    }
    int64_t channel = position_on(t->result, 1, i);
    float y = exact * real(&t->in[X_SCALE], 0) * real(&t->in[WEIGHT_SCALE], channel);
    y = activated(t->activation, y + real(&t->in[BIAS], channel)) + real(&t->in[RESIDUAL], i);
    if (t->in[OUT_ZERO].data) {
      store(t->result, i, y / real(&t->in[OUT_SCALE], 0), whole(&t->in[OUT_ZERO], 0));
    } else {
      *(float *)at(t->result, i) = y;
    }
  }
}

static const struct entry_point {
  const char *op;
  void (*run)(task *);
} entry_points[QUANTISED_KERNELS] = {
    {"dsdk.quantize", quantize},
    {"dsdk.dequantize", dequantize},
    {"dsdk.dynamic_quantize", dynamic_quantize},
    {"dsdk.integer_matmul", product},
    {"dsdk.integer_conv2d", product},
    {"dsdk.quantized_linear", product},
    {"dsdk.quantized_conv2d", product},
};

static dsdk_status run_task(void *arguments) {
  task *t = arguments;
  t->run(t);
  return DSDK_OK;
}

static dsdk_status accept(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                          dsdk_sink *sink) {
  return DSDK_OK;
}

static dsdk_status start(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  task t = {.run = ((const struct entry_point *)call->kernel_data)->run};
  COUNT(n, call->input_count) t.in[n] = view_of(device, call->inputs[n]);
  COUNT(n, call->output_count) t.result[n] = view_of(device, call->outputs[n]);
  COUNT(n, call->attribute_count) {
    const dsdk_attribute *a = call->attributes[n];
    if (strcmp(a->name, "axis") == 0) t.channel_axis = a->int_value;
    if (strcmp(a->name, "groups") == 0) t.groups = a->int_value;
    if (strcmp(a->name, "stride") == 0) memcpy(t.stride, a->ints, sizeof t.stride);
    if (strcmp(a->name, "padding") == 0) memcpy(t.padding, a->ints, sizeof t.padding);
    if (strcmp(a->name, "dilation") == 0) memcpy(t.dilation, a->ints, sizeof t.dilation);
    if (strcmp(a->name, "activation") == 0) strcpy(t.activation, a->string_value);
  }
  return enqueue(call->stream, run_task, &t, sizeof t, sink);
}

dsdk_kernel quantized_kernel(int position, uint32_t accepts) {
  return (dsdk_kernel){.size = sizeof(dsdk_kernel),
                       .op = entry_points[position].op,
                       .op_version = 1,
                       .accepts = accepts,
                       .data = &entry_points[position],
                       .prepare = accept,
                       .launch = start};
}
