/* A sound plugin with two devices, real streams, a few strided kernels, a custom op, a profiler
 * and, as an option, a graph compiler. It is slow and plain,
 * so that one small edit gives it one real bug. */
#ifndef SPECIMEN_H
#define SPECIMEN_H

#include <float.h>
#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "device_sdk.h"

/* What the profiler has kept of one device's work. */
typedef struct {
  uint64_t session; /* counts the starts */
  bool recording;
  uint64_t room, waiting, lost;
  struct entry *entries;
} trace;

struct dsdk_device {
  const dsdk_host *host;
  uint64_t key; /* handles are pointers in a code of the device's own */
  trace trace;
  struct packed *constants;
};

typedef dsdk_status (*work)(void *arguments);

/* Runs `function` in its turn, on a copy of `arguments`. */
dsdk_status enqueue(dsdk_stream *stream, work function, const void *arguments, size_t size,
                    dsdk_sink *sink);

static inline char *address(const dsdk_device *device, dsdk_memory memory, uint64_t offset) {
  return (char *)(uintptr_t)(memory ^ device->key) + offset;
}

dsdk_status run_move(void *arguments);

uint64_t ticks_now(void);
/* The session in which work that is queued now is recorded, or 0. */
uint64_t trace_session(dsdk_device *device);
void trace_work(dsdk_device *device, uint64_t session, work function, uint64_t id, uint64_t began);
void trace_forget(dsdk_device *device);

typedef struct {
  char *data; /* NULL if the operand is absent */
  bool is_scalar;
  _Alignas(16) char scalar[16];
  dsdk_dtype dtype;
  int rank;
  int64_t count, shape[DSDK_MAX_RANK], strides[DSDK_MAX_RANK];
} view;

typedef struct job {
  dsdk_status (*kernel)(struct job *);
  view x, y, z, out;
  int axis;
  uint32_t reduced; /* a bit for each axis */
  float epsilon;    /* or another op's one float attribute */
} job;

/* Gives a job the function of the kernel at this position in the table. */
void resolve(job *j, uint32_t position);
view view_of(dsdk_device *device, const dsdk_tensor *t);
/* Element `i`, counted in row-major order. */
char *at(view *v, int64_t i);

/* These come last in the table. */
enum { QUANTISED_KERNELS = 7 };
dsdk_kernel quantized_kernel(int position, uint32_t accepts);

extern const dsdk_stream_table stream_table;
extern const dsdk_graph_table graph_table;
extern const dsdk_op_table op_table;
extern const dsdk_profiler_table profiler_table;
const dsdk_kernel_table *kernel_table(void);

#endif
