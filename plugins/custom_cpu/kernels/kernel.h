/* What all kernels share. A kernel's prepare makes a plan that starts with a dsdk_executable, and
 * one launch function and one release function serve every op. */
#pragma once

#include "kernels/nest.h"
#include "runtime/host.h"
#include "runtime/plugin.h"

#define CALL_OPERANDS 12 /* a loop walks only MAX_OPERANDS of them */

/* The addresses of one launch: the output at OUT, the inputs, and then any further outputs. An
 * operand that is absent or empty has an address all the same, at which nothing may be accessed. */
typedef struct {
  char *data[CALL_OPERANDS];
  dsdk_memory memory[CALL_OPERANDS]; /* of those that are in memory */
  char *workspace;
  trace_ticket ticket;
} operands;
#define OUT 0

static inline void operands_move(operands *to, int position, const operands *from, int source) {
  to->data[position] = from->data[source];
  to->memory[position] = from->memory[source];
}

/* The call's tensors in that order, and NULL for the rest. */
const dsdk_tensor *operand_of(const dsdk_call *call, uint32_t position);
void list_operands(const dsdk_call *call, const dsdk_tensor *tensors[MAX_OPERANDS]);

/* An older host's struct is smaller than ours, and one of ours does not state its size. */
static inline dsdk_tensor tensor_copy(const dsdk_tensor *tensor) {
  dsdk_tensor copy = {0};
  memcpy(&copy, tensor, offsetof(dsdk_tensor, expressions));
  return copy;
}

/* The call's attribute of that name, or NULL if the op has none. */
const dsdk_attribute *find_attribute(const dsdk_call *call, const char *name);

static inline bool is_constant(const dsdk_tensor *tensor) {
  return tensor->flags & DSDK_TENSOR_CONSTANT;
}

/* Copies of a known size are single moves, where any other is a call. */
static inline void copy_scalar(char *to, const dsdk_tensor *scalar) {
  switch (element_size(scalar)) {
    case 4: memcpy(to, scalar->scalar, 4); break;
    case 8: memcpy(to, scalar->scalar, 8); break;
    default: memcpy(to, scalar->scalar, element_size(scalar)); break;
  }
}

/* Adds a buffer to the `*used` bytes of a workspace, and returns its place. */
static inline int64_t reserve(int64_t *used, int64_t bytes) {
  int64_t place = *used;
  *used += round_up(bytes, CACHE_LINE);
  return place;
}

/* A pitch for rows of so many bytes. An odd number of cache lines spreads them over the sets. */
static inline int64_t spread_pitch(int64_t bytes) {
  return (divide_up(bytes, CACHE_LINE) | 1) * CACHE_LINE;
}

/* Does the work of one launch. Several may run at once, so a plan never changes. */
typedef dsdk_status run_function(const dsdk_executable *plan, const operands *at, dsdk_sink *sink);

struct dsdk_executable {
  run_function *run;
  range_function *range; /* with `work`, for a plan from `split_plan` */
  work_split work;
  thread_pool *pool;
  packed_store *packed; /* NULL unless an operand is constant */
  int64_t cost;         /* see SMALL_COST */
  bool has_workspace;
  bool in_memory[CALL_OPERANDS]; /* not absent, empty or a host scalar */
};

/* The usual context of a range_function. */
typedef struct {
  const void *plan;
  const operands *at;
} kernel_job;

/* Has the pool call the plan's `range` for all its `work`, with a kernel_job. */
run_function run_ranges;

/* The start of a plan whose work is `count` independent items. */
static inline dsdk_executable split_plan(range_function *range, int64_t count, int64_t item_cost) {
  work_split work = split_work(count, item_cost);
  return (dsdk_executable){
      .run = run_ranges, .range = range, .work = work, .cost = count * item_cost};
}

/* Ends a prepare: hands the host a copy of the `plan_bytes` at `plan`. The caller has set the
 * plan's `run` and `cost`. */
dsdk_status kernel_publish(dsdk_device *device, const dsdk_call *call, const dsdk_executable *plan,
                           size_t plan_bytes, int64_t workspace_bytes, dsdk_prepared *prepared,
                           dsdk_sink *sink);
dsdk_status kernel_launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink);
void kernel_release(dsdk_device *device, dsdk_executable *plan);

#define ACCEPTS_ANY_OPERAND                                                      \
  (DSDK_ACCEPTS_STRIDES | DSDK_ACCEPTS_NEGATIVE_STRIDES | DSDK_ACCEPTS_OFFSETS | \
   DSDK_ACCEPTS_ALIASING | DSDK_ACCEPTS_EMPTY | DSDK_ACCEPTS_SCALARS)

/* An entry of a family's table. The last argument reaches `prepare` as call->kernel_data. */
#define KERNEL(...) KERNEL_WITH(0, __VA_ARGS__)
/* The same for a kernel that is fastest on images with their channels last. */
#define IMAGE_KERNEL(...) KERNEL_WITH(DSDK_ACCEPTS_CHANNELS_LAST, __VA_ARGS__)
#define KERNEL_WITH(flags, name, prepare_function, ...)                 \
  {.size = sizeof(dsdk_kernel),                                         \
   .op_version = 1,                                                     \
   .op = "dsdk." name,                                                  \
   .accepts = ACCEPTS_ANY_OPERAND | DSDK_ACCEPTS_BAD_INDICES | (flags), \
   .data = __VA_ARGS__,                                                 \
   .prepare = prepare_function,                                         \
   .launch = kernel_launch,                                             \
   .release = kernel_release}
