/* What the library's files share. */
#pragma once

#include <device_sdk/host/bridge.h>

#pragma GCC visibility push(default)
#include "provider.h"

OrtStatus *CreateEpFactories(const char *registration, const OrtApiBase *, const OrtLogger *,
                             OrtEpFactory **factories, size_t room, size_t *count);
OrtStatus *ReleaseEpFactory(OrtEpFactory *);
#pragma GCC visibility pop

#define TRY(call)              \
  do {                         \
    OrtStatus *tried = (call); \
    if (tried) return tried;   \
  } while (0)

/* A process may hold several copies of ONNX Runtime, so each factory has its own `api`. */
typedef struct {
  OrtEpFactory base;
  const OrtApi *api;
  const dsdk_ort_offer *offer;
  OrtHardwareDevice *hardware[DSDK_ORT_MAX_DEVICES];
  OrtMemoryInfo *memory[DSDK_ORT_MAX_DEVICES];
} factory;

/* ---- gate.c -------------------------------------------------------------------------------- */

extern const bridge_table *host;
extern dsdk_ort_hooks hooks;

/* Python and the devices may be used between a successful `enter` and its `leave`. */
bool enter(void);
/* Returns `succeeded`. */
bool leave(bool succeeded);
/* For this thread's latest dsdk_ort_fail. */
OrtStatus *failure(const OrtApi *);
const char *failure_message(void);
OrtStatus *out_of_memory(const OrtApi *);

#define GATED(call) (enter() && leave(call))
#define STATUS_OF(api, call) (GATED(call) ? NULL : failure(api))

/* ---- factory.c ----------------------------------------------------------------------------- */

/* Whether a device of any plugin has this memory. */
bool is_memory_id(uint32_t id);

/* ---- memory.c ------------------------------------------------------------------------------ */

/* Without a `device`, it opens the process's own when it first needs it. */
OrtStatus *create_allocator(const factory *, const OrtMemoryInfo *, uintptr_t device,
                            OrtAllocator **);
OrtStatus *create_transfer(OrtEpFactory *, OrtDataTransferImpl **);

/* ---- session.c ----------------------------------------------------------------------------- */

OrtStatus *create_ep(OrtEpFactory *, const OrtHardwareDevice *const *,
                     const OrtKeyValuePairs *const *, size_t, const OrtSessionOptions *,
                     const OrtLogger *, OrtEp **);
void release_ep(OrtEpFactory *, OrtEp *);
