/* Applies a map_routine to whole tensors of one shape, tile by tile and on every thread. */
#pragma once

#include "kernels/kernel.h"
#include "kernels/tile.h"

#define MAP_INPUTS 3

/* What an op does to each element. Its kernel and a fused graph both follow this. */
typedef struct {
  map_routine *routine;
  int input_count;
  int single_inputs; /* of so many last inputs, the routine reads only the first element */
  format formats[1 + MAP_INPUTS]; /* of the output, and then of the inputs */
  int64_t element_cost;
  bool only_copies;
} map_step;

/* The `data` of a kernel whose prepare is prepare_mapping. */
typedef struct mapped_op {
  dsdk_status (*describe)(const simd_path *simd, const struct mapped_op *self,
                          const dsdk_call *call, map_step *step, dsdk_sink *sink);
  map_op op; /* with `cost`, for a `describe` that serves several ops */
  int cost;
} mapped_op;

dsdk_status prepare_mapping(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                            dsdk_sink *sink);

/* The same as a part of another kernel. */
typedef struct {
  map_step step;
  loop_nest nest; /* the two inner loops cut the tiles */
  work_split work;
  int64_t cost;
} mapping;

/* The step that copies a tensor of this one's dtype. */
map_step copying_step(const simd_path *simd, const dsdk_tensor *tensor);

/* `tensors` are the output and then the inputs. */
void mapping_plan(mapping *self, const map_step *step, const dsdk_tensor *const tensors[]);
void mapping_run(const mapping *self, thread_pool *pool, char *const data[]);
