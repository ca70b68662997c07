/* Device memory for ONNX Runtime's tensors, and copies to and from it. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "internal.h"

typedef struct {
  OrtAllocator base;
  const OrtMemoryInfo *memory;
  const char *plugin;
  uint32_t index;
  atomic_uintptr_t device;
} allocator;

typedef struct {
  OrtDataTransferImpl base;
  const OrtApi *api;
} transfer;

static bool succeeded(dsdk_status status) {
  if (status != DSDK_OK) dsdk_ort_fail(ORT_FAIL, host->failure());
  return status == DSDK_OK;
}

/* A result that may become an output as it is, while this thread is in dsdk_ort_output. */
static _Thread_local struct {
  void *address;
  size_t bytes;
} offered;

static bool allocate_on(allocator *self, size_t bytes, void **address) {
  uintptr_t device = self->device;
  if (!device && !hooks.open(self->plugin, self->index, &device)) return false;
  self->device = device;
  if (offered.address && offered.bytes == bytes &&
      (uintptr_t)host->device_of(offered.address) == device) {
    *address = offered.address;
    offered.address = NULL;
    return true;
  }
  return succeeded(host->allocate((bridge_device *)device, bytes, address));
}

/* An allocator cannot return an error, and ONNX Runtime makes a tensor of NULL. So each use of that
 * tensor fails, with the reason if this thread's latest refusal was of its size. */
static _Thread_local struct {
  size_t bytes;
  char reason[1024];
} refused;

static OrtStatus *never_allocated(const OrtApi *api, size_t bytes) {
  char message[sizeof refused.reason + 128];
  bool is_known = refused.bytes == bytes;
  snprintf(message, sizeof message, "the allocation of a tensor of %zu bytes has failed%s%s", bytes,
           is_known ? ": " : "", is_known ? refused.reason : "");
  return api->CreateStatus(ORT_FAIL, message);
}

static void *allocate(OrtAllocator *base, size_t bytes) {
  void *address;
  if (GATED(allocate_on((allocator *)base, bytes, &address))) return address;
  refused.bytes = bytes;
  snprintf(refused.reason, sizeof refused.reason, "%s", failure_message());
  return NULL;
}

static void deallocate(OrtAllocator *base, void *address) {
  if (!enter()) return;
  host->deallocate(address);
  leave(true);
}

static const OrtMemoryInfo *get_memory(const OrtAllocator *base) {
  return ((const allocator *)base)->memory;
}

OrtStatus *create_allocator(const factory *owner, const OrtMemoryInfo *memory, uintptr_t device,
                            OrtAllocator **made) {
  const OrtEpApi *api = owner->api->GetEpApi();
  uint32_t id = memory ? api->MemoryDevice_GetDeviceId(api->MemoryInfo_GetMemoryDevice(memory)) : 0;
  *made = NULL;
  for (uint32_t i = 0; id && i < owner->offer->device_count; i++) {
    if ((uint32_t)owner->offer->devices[i].memory_id != id) continue;
    allocator *self = malloc(sizeof *self);
    if (!self) return out_of_memory(owner->api);
    *self = (allocator){
        .base = {.version = DSDK_ORT_API_VERSION,
                 .Alloc = allocate,
                 .Free = deallocate,
                 .Info = get_memory},
        .memory = owner->memory[i],
        .plugin = owner->offer->plugin,
        .index = owner->offer->devices[i].index,
        .device = device,
    };
    *made = &self->base;
  }
  return NULL;
}

/* ---- Tensors ------------------------------------------------------------------------------- */

static bool is_ours(const OrtEpApi *api, const OrtMemoryDevice *memory) {
  return api->MemoryDevice_GetDeviceType(memory) == OrtMemoryInfoDeviceType_GPU &&
         !api->MemoryDevice_GetVendorId(memory) &&
         is_memory_id(api->MemoryDevice_GetDeviceId(memory));
}

static bool is_reachable(const OrtEpApi *api, const OrtMemoryDevice *memory) {
  return api->MemoryDevice_GetDeviceType(memory) == OrtMemoryInfoDeviceType_CPU ||
         is_ours(api, memory);
}

static OrtStatus *describe(const OrtApi *api, const OrtValue *value, dsdk_ort_tensor *tensor) {
  const void *address;
  size_t bytes;
  TRY(api->GetTensorElementTypeAndShapeDataReference(value, &tensor->type, &tensor->shape,
                                                     &tensor->rank));
  TRY(api->GetTensorData(value, &address));
  TRY(api->GetTensorSizeInBytes(value, &bytes));
  tensor->address = (uintptr_t)address;
  tensor->device = (uintptr_t)host->device_of(address);
  if (!bytes || tensor->device) return NULL;
  if (!address) return never_allocated(api, bytes);
  const OrtEpApi *ep_api = api->GetEpApi();
  if (!is_ours(ep_api, ep_api->Value_GetMemoryDevice(value))) return NULL;
  char message[128];
  snprintf(message, sizeof message, "%p is not within an allocation of a device", address);
  return api->CreateStatus(ORT_INVALID_ARGUMENT, message);
}

OrtStatus *dsdk_ort_inputs(const OrtApi *api, const OrtKernelContext *context, size_t count,
                           dsdk_ort_tensor *tensors) {
  for (size_t i = 0; i < count; i++) {
    const OrtValue *value;
    TRY(api->KernelContext_GetInput(context, i, &value));
    if (!value) return api->CreateStatus(ORT_INVALID_ARGUMENT, "an input has no value");
    TRY(describe(api, value, &tensors[i]));
  }
  return NULL;
}

OrtStatus *dsdk_ort_output(const OrtApi *api, OrtKernelContext *context, size_t position,
                           const int64_t *shape, size_t rank, uintptr_t spare, size_t spare_bytes,
                           dsdk_ort_tensor *tensor) {
  OrtValue *value;
  offered.address = (void *)spare;
  offered.bytes = spare_bytes;
  OrtStatus *status = api->KernelContext_GetOutput(context, position, shape, rank, &value);
  if (offered.address) host->deallocate(offered.address);
  offered.address = NULL;
  return status ? status : describe(api, value, tensor);
}

/* ---- Copies -------------------------------------------------------------------------------- */

static bool can_copy(const OrtDataTransferImpl *base, const OrtMemoryDevice *from,
                     const OrtMemoryDevice *to) {
  const OrtEpApi *api = ((const transfer *)base)->api->GetEpApi();
  return (is_ours(api, from) && is_reachable(api, to)) ||
         (is_ours(api, to) && is_reachable(api, from));
}

static bool move(const dsdk_ort_tensor *to, const dsdk_ort_tensor *from, size_t bytes) {
  void *target = (void *)to->address;
  const void *source = (const void *)from->address;
  if (!to->device) return succeeded(host->download(NULL, target, source, bytes));
  return succeeded((from->device ? host->copy : host->upload)(NULL, target, source, bytes));
}

static OrtStatus *copy_tensors(OrtDataTransferImpl *base, const OrtValue **sources,
                               OrtValue **targets, OrtSyncStream **streams, size_t count) {
  const OrtApi *api = ((transfer *)base)->api;
  for (size_t i = 0; i < count; i++) {
    dsdk_ort_tensor from, to;
    size_t bytes, room;
    TRY(api->GetTensorSizeInBytes(sources[i], &bytes));
    TRY(api->GetTensorSizeInBytes(targets[i], &room));
    if (bytes != room) return api->CreateStatus(ORT_INVALID_ARGUMENT, "the tensors' sizes differ");
    if (!enter()) return failure(api);
    OrtStatus *status = describe(api, sources[i], &from);
    if (!status) status = describe(api, targets[i], &to);
    if (!status && !move(&to, &from, bytes)) status = failure(api);
    leave(true);
    TRY(status);
  }
  return NULL;
}

static void release_transfer(OrtDataTransferImpl *base) { free(base); }

OrtStatus *create_transfer(OrtEpFactory *base, OrtDataTransferImpl **made) {
  const OrtApi *api = ((factory *)base)->api;
  transfer *self = malloc(sizeof *self);
  if (!self) return out_of_memory(api);
  *self = (transfer){{DSDK_ORT_API_VERSION, release_transfer, can_copy, copy_tensors}, api};
  *made = &self->base;
  return NULL;
}
