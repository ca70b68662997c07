/* gather, take, scatter and scatter_add.
 *
 * Each walks a `plain` tensor and the indices together, and pairs each element with one of an
 * `indexed` tensor. A gather's plain tensor is its output, and a scatter's is its updates. */
#include <inttypes.h>

#include "kernels/mapping.h"
#include "kernels/registry.h"

enum { PLAIN, INDICES, INDEXED };     /* the operands of a walk */
enum { X = 1, INDEX_INPUT, UPDATES }; /* the inputs of a call */

#define SKIPPED INT64_MIN
#define ELEMENT_COST 8

/* ---- Moving elements ----------------------------------------------------------------------- */

/* Pairs the dense `values` with the elements at `offsets` from `indexed`. */
typedef void pair_routine(char *values, char *indexed, const int64_t *offsets, int64_t count);

#define PAIRING(name, Type, statement)                                                   \
  static void name(char *values, char *indexed, const int64_t *offsets, int64_t count) { \
    for (int64_t i = 0; i < count; i++) {                                                \
      if (offsets[i] == SKIPPED) continue;                                               \
      Type *value = (Type *)values + i, *element = (Type *)(indexed + offsets[i]);       \
      statement;                                                                         \
    }                                                                                    \
  }

PAIRING(get8, uint8_t, *value = *element)
PAIRING(get16, uint16_t, *value = *element)
PAIRING(get32, uint32_t, *value = *element)
PAIRING(get64, uint64_t, *value = *element)
PAIRING(get128, bits128, *value = *element)
PAIRING(put8, uint8_t, *element = *value)
PAIRING(put16, uint16_t, *element = *value)
PAIRING(put32, uint32_t, *element = *value)
PAIRING(put64, uint64_t, *element = *value)
PAIRING(put128, bits128, *element = *value)
PAIRING(add8, uint8_t, *element += *value)
PAIRING(add16, uint16_t, *element += *value)
PAIRING(add32, uint32_t, *element += *value)
PAIRING(add64, uint64_t, *element += *value)
PAIRING(add_float32, float, *element += *value)
PAIRING(add_float64, double, *element += *value)

/* By element size. */
static pair_routine *const getters[] = {
    [1] = get8, [2] = get16, [4] = get32, [8] = get64, [16] = get128};
static pair_routine *const putters[] = {
    [1] = put8, [2] = put16, [4] = put32, [8] = put64, [16] = put128};
static pair_routine *const integer_adders[] = {[1] = add8, [2] = add16, [4] = add32, [8] = add64};
static pair_routine *const float_adders[] = {[4] = add_float32, [8] = add_float64};

/* ---- The walk ------------------------------------------------------------------------------ */

typedef enum { GATHER, SCATTER, SCATTER_ADD } walk_kind;

typedef struct {
  walk_kind kind;
  pair_routine *pair;
  format type; /* of the plain tensor */
  bool wide_indices;
  int64_t axis_extent, axis_stride; /* of the indexed tensor, whose stride in `nest` is 0 there */
  loop_nest nest;                   /* an iteration is a run of elements along the inner loop */
  work_split work;
  int64_t cost;
} walk;

typedef struct {
  const walk *plan;
  char *data[3];
  atomic_bool failed;
  _Atomic int64_t bad_index;
} walk_job;

/* The offset that an index names along the axis, or SKIPPED. */
static inline int64_t resolve(walk_job *job, const char *address) {
  const walk *plan = job->plan;
  int64_t index = plan->wide_indices ? *(const int64_t *)address : *(const int32_t *)address;
  int64_t position = index < 0 ? index + plan->axis_extent : index;
  if (position >= 0 && position < plan->axis_extent) return position * plan->axis_stride;
  if (!atomic_exchange(&job->failed, true)) job->bad_index = index;
  return SKIPPED;
}

/* One index names the whole run, as in an embedding lookup, so this is a plain copy. */
static void move_slice(walk_job *job, tile plain, tile indexed, const char *index, int64_t count) {
  int64_t offset = resolve(job, index);
  if (offset == SKIPPED) return;
  indexed.data += offset;
  const format *type = &job->plan->type;
  bool gathers = job->plan->kind == GATHER;
  type->copy(gathers ? &plain : &indexed, gathers ? &indexed : &plain, 1, count, type->size);
}

static void move_elements(walk_job *job, tile plain, tile indexed, tile indices, int64_t count) {
  const walk *plan = job->plan;
  int64_t offsets[TILE_ELEMENTS];
  for (int64_t i = 0; i < count; i++) {
    int64_t offset = resolve(job, indices.data + i * indices.column_stride);
    offsets[i] = offset == SKIPPED ? SKIPPED : offset + i * indexed.column_stride;
  }
  /* A gather reads its output too, so that a skipped element is left as it was. */
  tile_buffer buffer;
  char *values = (char *)tile_read(&plan->type, plain, 1, count, buffer.bytes);
  plan->pair(values, indexed.data, offsets, count);
  if (plan->kind == GATHER) tile_write(&plan->type, plain, 1, count, values);
}

static void walk_runs(void *context, int64_t begin, int64_t end, int slot) {
  walk_job *job = context;
  const loop_nest *nest = &job->plan->nest;
  cursor at;
  cursor_seek(&at, nest, begin);
  for (int64_t run = begin; run < end; run++, cursor_next(&at, nest)) {
    tile tiles[3];
    for (int i = PLAIN; i <= INDEXED; i++) {
      tiles[i] = tile_of(job->data[i] + at.offsets[i], &nest->loops[1], &nest->loops[0], i);
    }
    int64_t count = cursor_span(&at, nest, 0);
    if (tiles[INDICES].column_stride == 0 && job->plan->kind != SCATTER_ADD) {
      move_slice(job, tiles[PLAIN], tiles[INDEXED], tiles[INDICES].data, count);
    } else {
      move_elements(job, tiles[PLAIN], tiles[INDEXED], tiles[INDICES], count);
    }
  }
}

static dsdk_status walk_run(const walk *plan, thread_pool *pool, char *plain, char *indices,
                            char *indexed, dsdk_sink *sink) {
  walk_job job = {.plan = plan,
                  .data = {[PLAIN] = plain, [INDICES] = indices, [INDEXED] = indexed}};
  pool_run(pool, plan->work, walk_runs, &job);
  if (!job.failed) return DSDK_OK;
  return dsdk_fail(sink, DSDK_INDEX_ERROR,
                   "index %" PRId64 " is out of range for an axis of %" PRId64,
                   atomic_load(&job.bad_index), plan->axis_extent);
}

/* The caller has set `kind`, `pair` and `type`. */
static void walk_plan(walk *plan, const dsdk_tensor *plain, const dsdk_tensor *indices,
                      const dsdk_tensor *indexed, uint32_t axis) {
  plan->wide_indices = indices->dtype.bits == 64;
  plan->axis_extent = indexed->shape[axis];
  plan->axis_stride = byte_stride(indexed, axis);

  int64_t strides[DSDK_MAX_RANK];
  memcpy(strides, indexed->strides, indexed->rank * sizeof *strides);
  strides[axis] = 0;
  dsdk_tensor anchored = tensor_copy(indexed);
  anchored.strides = strides;
  const dsdk_tensor *tensors[] = {[PLAIN] = plain, [INDICES] = indices, [INDEXED] = &anchored};
  plan->nest = nest_over(tensors, 3, PLAIN, ALL_AXES);

  loop *inner = &plan->nest.loops[0];
  int64_t fitting = (int64_t)sizeof(tile_buffer) / plan->type.compute_size;
  inner->step = max64(min64(inner->extent, min64(fitting, TILE_ELEMENTS)), 1);
  int64_t run_cost = inner->step * (inner->strides[INDICES] == 0 ? 1 : ELEMENT_COST);
  plan->work = split_work(nest_iterations(&plan->nest), run_cost);
  plan->cost = plan->work.count * run_cost;
  /* Duplicate indices would make threads race. */
  if (plan->kind != GATHER) plan->work.grain = plan->work.count;
}

/* ---- gather and take ----------------------------------------------------------------------- */

typedef struct {
  dsdk_executable base;
  walk walk;
} gather_plan;

static dsdk_status run_gather(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  const walk *plan = &((const gather_plan *)base)->walk;
  return walk_run(plan, base->pool, at->data[OUT], at->data[INDEX_INPUT], at->data[X], sink);
}

static dsdk_status publish_gather(dsdk_device *device, const dsdk_call *call,
                                  const dsdk_tensor *indices, dsdk_prepared *prepared,
                                  dsdk_sink *sink) {
  const dsdk_tensor *out = call->outputs[0];
  gather_plan plan = {.walk = {.kind = GATHER,
                               .pair = getters[element_size(out)],
                               .type = format_for_moving(device->simd, out)}};
  walk_plan(&plan.walk, out, indices, call->inputs[0], (uint32_t)call->attributes[0]->int_value);
  plan.base = (dsdk_executable){.run = run_gather, .cost = plan.walk.cost};
  return kernel_publish(device, call, &plan.base, sizeof plan, 0, prepared, sink);
}

static dsdk_status prepare_gather(dsdk_device *device, const dsdk_call *call,
                                  dsdk_prepared *prepared, dsdk_sink *sink) {
  return publish_gather(device, call, call->inputs[1], prepared, sink);
}

/* A take is a gather whose indices are broadcast along every other axis. */
static dsdk_status prepare_take(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                                dsdk_sink *sink) {
  dsdk_tensor indices = tensor_copy(call->inputs[1]);
  int64_t strides[DSDK_MAX_RANK] = {0};
  strides[call->attributes[0]->int_value] = indices.strides[0];
  indices.rank = call->outputs[0]->rank;
  indices.shape = call->outputs[0]->shape;
  indices.strides = strides;
  return publish_gather(device, call, &indices, prepared, sink);
}

/* ---- scatter and scatter_add --------------------------------------------------------------- */

/* The updates land in a copy of x. That is the output, except where half types are added: their
 * sums are kept in float32, in the workspace, and rounded at the end. */
typedef struct {
  dsdk_executable base;
  mapping start, finish;
  walk walk;
} scatter_plan;

static dsdk_status run_scatter(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  const scatter_plan *plan = (const scatter_plan *)base;
  char *out = at->data[OUT], *target = base->has_workspace ? at->workspace : out;
  if (target != at->data[X]) mapping_run(&plan->start, base->pool, (char *[]){target, at->data[X]});
  dsdk_status status =
      walk_run(&plan->walk, base->pool, at->data[UPDATES], at->data[INDEX_INPUT], target, sink);
  if (target != out) mapping_run(&plan->finish, base->pool, (char *[]){out, target});
  return status;
}

/* A dense float32 tensor of the same shape. Its strides are stored in `strides`. */
static dsdk_tensor dense_float32(const dsdk_tensor *like, int64_t strides[]) {
  dsdk_tensor dense = tensor_copy(like);
  dense.dtype = (dsdk_dtype){.code = DSDK_FLOAT, .bits = 32, .lanes = 1};
  dense.strides = strides;
  int64_t stride = 1;
  for (uint32_t axis = like->rank; axis-- > 0; stride *= like->shape[axis]) strides[axis] = stride;
  return dense;
}

static void plan_move(mapping *plan, const simd_path *simd, map_routine *conversion,
                      const dsdk_tensor *to, const dsdk_tensor *from) {
  map_step step = copying_step(simd, to);
  if (conversion) {
    step.routine = conversion;
    step.formats[1] = format_for_moving(simd, from);
    step.only_copies = false;
  }
  mapping_plan(plan, &step, (const dsdk_tensor *[]){to, from});
}

static dsdk_status prepare_scatter(dsdk_device *device, const dsdk_call *call,
                                   dsdk_prepared *prepared, dsdk_sink *sink) {
  const simd_path *simd = device->simd;
  const dsdk_tensor *out = call->outputs[0];
  scatter_plan plan = {.walk = {.kind = *(const walk_kind *)call->kernel_data,
                                .pair = putters[element_size(out)],
                                .type = format_for_moving(simd, out)}};
  const format *type = &plan.walk.type;
  bool integers = out->dtype.code == DSDK_INT || out->dtype.code == DSDK_UINT;
  if (plan.walk.kind == SCATTER_ADD && integers) {
    plan.walk.pair = integer_adders[type->size];
  } else if (plan.walk.kind == SCATTER_ADD) {
    TRY(format_for_arithmetic(simd, out, &plan.walk.type, sink));
    plan.walk.pair = float_adders[type->compute_size];
  }

  int64_t strides[DSDK_MAX_RANK], workspace = 0;
  dsdk_tensor target = tensor_copy(out);
  if (type->widen) {
    target = dense_float32(out, strides);
    workspace = dsdk_element_count(out) * element_size(&target);
    plan_move(&plan.finish, simd, type->narrow, out, &target);
  }
  plan_move(&plan.start, simd, type->widen, &target, call->inputs[0]);
  uint32_t axis = (uint32_t)call->attributes[0]->int_value;
  walk_plan(&plan.walk, call->inputs[2], call->inputs[1], &target, axis);
  plan.base = (dsdk_executable){.run = run_scatter,
                                .cost = plan.start.cost + plan.walk.cost + plan.finish.cost};
  return kernel_publish(device, call, &plan.base, sizeof plan, workspace, prepared, sink);
}

const dsdk_kernel indexing_kernels[] = {
    KERNEL("gather", prepare_gather, NULL),
    KERNEL("take", prepare_take, NULL),
    KERNEL("scatter", prepare_scatter, &(const walk_kind){SCATTER}),
    KERNEL("scatter_add", prepare_scatter, &(const walk_kind){SCATTER_ADD}),
    {0},
};
