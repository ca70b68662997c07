/* The objects of one session: its provider, its partitions and its profilers. Python has a twin of
 * each, which it finds by the object's address. */
#include <stdatomic.h>
#include <stdlib.h>

#include "internal.h"

typedef struct {
  OrtEp base;
  const factory *owner;
  uintptr_t device;
  atomic_bool has_started;
} provider;

typedef struct {
  OrtNodeComputeInfo base;
  const OrtApi *api;
} partition;

typedef struct {
  OrtEpProfilerImpl base;
  const OrtApi *api;
  uintptr_t ep;
} profiler;

static const OrtApi *api_of(const OrtEp *ep) { return ((const provider *)ep)->owner->api; }

static void release(void *object) {
  (void)GATED(hooks.release((uintptr_t)object));
  free(object);
}

/* ---- Partitions ---------------------------------------------------------------------------- */

static OrtStatus *create_state(OrtNodeComputeInfo *base, OrtNodeComputeContext *context,
                               void **state) {
  *state = NULL;
  return NULL;
}

static void release_state(OrtNodeComputeInfo *base, void *state) {}

static OrtStatus *compute(OrtNodeComputeInfo *base, void *state, OrtKernelContext *context) {
  return STATUS_OF(((partition *)base)->api, hooks.compute((uintptr_t)base, context));
}

static OrtStatus *claim(OrtEp *ep, const OrtGraph *graph, OrtEpGraphSupportInfo *support) {
  return STATUS_OF(api_of(ep), hooks.claim((uintptr_t)ep, graph, support));
}

/* ONNX Runtime releases what has been made so far, even if this fails. */
static OrtStatus *compile(OrtEp *ep, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                          OrtNodeComputeInfo **made, OrtNode **contexts) {
  const OrtApi *api = api_of(ep);
  for (size_t i = 0; i < count; i++) {
    partition *self = malloc(sizeof *self);
    if (!self) return out_of_memory(api);
    *self = (partition){{DSDK_ORT_API_VERSION, create_state, compute, release_state}, api};
    made[i] = &self->base;
    TRY(STATUS_OF(
        api, hooks.compile((uintptr_t)ep, graphs[i], fused[i], (uintptr_t)self, &contexts[i])));
  }
  return NULL;
}

static void release_partitions(OrtEp *ep, OrtNodeComputeInfo **partitions, size_t count) {
  for (size_t i = 0; i < count; i++) release(partitions[i]);
}

/* ---- Profilers ----------------------------------------------------------------------------- */

static OrtStatus *start_profile(OrtEpProfilerImpl *base, int64_t offset_ns) {
  profiler *self = (profiler *)base;
  return STATUS_OF(self->api, hooks.start_profile((uintptr_t)self, self->ep, offset_ns));
}

static OrtStatus *end_profile(OrtEpProfilerImpl *base, OrtProfilingEventsContainer *events) {
  return STATUS_OF(((profiler *)base)->api, hooks.end_profile((uintptr_t)base, events));
}

static void release_profiler(OrtEpProfilerImpl *base) { release(base); }

static OrtStatus *create_profiler(OrtEp *ep, OrtEpProfilerImpl **made) {
  profiler *self = malloc(sizeof *self);
  if (!self) return out_of_memory(api_of(ep));
  *self = (profiler){
      .base = {.ort_version_supported = DSDK_ORT_API_VERSION,
               .Release = release_profiler,
               .StartProfiling = start_profile,
               .EndProfiling = end_profile},
      .api = api_of(ep),
      .ep = (uintptr_t)ep,
  };
  *made = &self->base;
  return NULL;
}

/* ---- The provider -------------------------------------------------------------------------- */

static const char *get_name(const OrtEp *ep) {
  return ((const provider *)ep)->owner->offer->provider;
}

static OrtStatus *start_run(OrtEp *ep, const OrtRunOptions *options) {
  provider *self = (provider *)ep;
  if (self->has_started) return NULL;
  TRY(STATUS_OF(api_of(ep), hooks.start((uintptr_t)ep)));
  self->has_started = true;
  return NULL;
}

static OrtStatus *create_own_allocator(OrtEp *ep, const OrtMemoryInfo *memory,
                                       OrtAllocator **made) {
  provider *self = (provider *)ep;
  return create_allocator(self->owner, memory, self->device, made);
}

/* A session runs on the first of the devices that it is given. */
OrtStatus *create_ep(OrtEpFactory *base, const OrtHardwareDevice *const *devices,
                     const OrtKeyValuePairs *const *metadata, size_t count,
                     const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **made) {
  const factory *owner = (factory *)base;
  uint32_t position = 0;
  while (position < owner->offer->device_count && owner->hardware[position] != devices[0]) {
    position++;
  }
  if (position == owner->offer->device_count) {
    return owner->api->CreateStatus(ORT_INVALID_ARGUMENT, "the device is not this provider's");
  }
  provider *self = calloc(1, sizeof *self);
  if (!self) return out_of_memory(owner->api);
  self->base = (OrtEp){
      .ort_version_supported = DSDK_ORT_API_VERSION,
      .GetName = get_name,
      .GetCapability = claim,
      .Compile = compile,
      .ReleaseNodeComputeInfos = release_partitions,
      .OnRunStart = start_run,
      .CreateAllocator = create_own_allocator,
      .CreateProfiler = create_profiler,
  };
  self->owner = owner;
  OrtStatus *status = STATUS_OF(owner->api, hooks.create((uintptr_t)self, owner->api, owner->offer,
                                                         position, options, logger, &self->device));
  if (status) {
    release(self);
    return status;
  }
  *made = &self->base;
  return NULL;
}

void release_ep(OrtEpFactory *base, OrtEp *ep) { release(ep); }
