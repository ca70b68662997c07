/* Applies a map_routine to whole tensors of one shape, tile by tile and on every thread. */
#ifndef KERNELS_MAPPING_H
#define KERNELS_MAPPING_H

#include "kernels/kernel.h"
#include "kernels/tile.h"

typedef struct {
  /* Set by the caller of mapping_plan. */
  map_routine *routine; /* NULL to copy the one input, which has the output's dtype */
  int input_count;
  format formats[MAX_OPERANDS];

  loop_nest nest; /* the two inner loops cut the tiles */
  work_split work;
  int64_t cost;
} mapping;

/* `tensors` are the output and then the inputs. */
void mapping_plan(mapping *self, const dsdk_tensor *const tensors[], int64_t element_cost);
void mapping_run(const mapping *self, thread_pool *pool, char *const data[]);

/* Ends the prepare of an op that is one mapping of the call's operands. */
dsdk_status mapping_publish(dsdk_device *device, const dsdk_call *call, const mapping *self,
                            int64_t element_cost, dsdk_prepared *prepared, dsdk_sink *sink);

#endif
