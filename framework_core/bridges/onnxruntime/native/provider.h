/* Between the library that ONNX Runtime loads and the provider's Python. cffi reads this file too.
 *
 * The library owns every object that ONNX Runtime holds, since that may release one after the
 * interpreter has gone. It serves memory and copies by itself, without the GIL. */
#pragma once

#include "api.h"

/* As many as ONNX Runtime takes from one factory. */
#define DSDK_ORT_MAX_DEVICES 8

typedef struct {
  char name[256], driver[256];
  OrtHardwareDeviceType type;
  uint32_t index;    /* among the plugin's devices */
  int32_t memory_id; /* its memory's device id in ONNX Runtime, or 0 to ask for host memory */
} dsdk_ort_device;

/* What registering the library under the name `registration` adds to ONNX Runtime. */
typedef struct {
  char registration[128], provider[128], plugin[64], version[256];
  uint32_t device_count;
  dsdk_ort_device devices[DSDK_ORT_MAX_DEVICES];
} dsdk_ort_offer;

/* A tensor of ONNX Runtime. `device` is the address of its bridge_device, or 0 in host memory. */
typedef struct {
  uintptr_t address, device;
  ONNXTensorElementDataType type;
  const int64_t *shape;
  size_t rank;
} dsdk_ort_tensor;

/* The first argument of most is the address of the object that ONNX Runtime has called. One that
 * returns false has called dsdk_ort_fail. */
typedef struct {
  bool (*open)(const char *plugin, uint32_t index, uintptr_t *device);
  /* `device` stays 0 if the options are refused. The session then fails later. */
  bool (*create)(uintptr_t ep, const OrtApi *, const dsdk_ort_offer *, uint32_t position,
                 const OrtSessionOptions *, const OrtLogger *, uintptr_t *device);
  bool (*claim)(uintptr_t ep, const OrtGraph *, OrtEpGraphSupportInfo *);
  bool (*compile)(uintptr_t ep, const OrtGraph *, const OrtNode *fused, uintptr_t partition,
                  OrtNode **context);
  /* Before each run, until it has once succeeded. */
  bool (*start)(uintptr_t ep);
  bool (*compute)(uintptr_t partition, OrtKernelContext *);
  bool (*start_profile)(uintptr_t profiler, uintptr_t ep, int64_t offset_ns);
  bool (*end_profile)(uintptr_t profiler, OrtProfilingEventsContainer *);
  bool (*release)(uintptr_t object);
} dsdk_ort_hooks;

/* `host` is the table of bridge.h. The hooks are copied. */
void dsdk_ort_install(uintptr_t host, const dsdk_ort_hooks *hooks);
/* The offer is copied. False if there is no memory for that. */
bool dsdk_ort_add_offer(const dsdk_ort_offer *offer);
/* From now on, every call that needs Python or a device fails. Gives how many are still inside. */
int dsdk_ort_close(void);

/* Says why the hook that this thread is in fails. */
void dsdk_ort_fail(OrtErrorCode code, const char *message);

OrtStatus *dsdk_ort_inputs(const OrtApi *, const OrtKernelContext *, size_t count,
                           dsdk_ort_tensor *tensors);
/* Allocates an output, unless the caller has bound it or this has been called for it before.
 * `spare` is 0, or the address of memory with `spare_bytes` that already holds the result. The
 * call takes that address over, and makes it the output's if there is one to allocate. */
OrtStatus *dsdk_ort_output(const OrtApi *, OrtKernelContext *, size_t position,
                           const int64_t *shape, size_t rank, uintptr_t spare, size_t spare_bytes,
                           dsdk_ort_tensor *tensor);
