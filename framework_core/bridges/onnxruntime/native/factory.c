/* The library's entry points, and the devices that it shows. None of this calls Python, because
 * ONNX Runtime holds a lock meanwhile that a thread with the GIL may be waiting for. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

#define VENDOR "device-sdk"

/* The newest comes first. They are never freed. */
typedef struct entry {
  dsdk_ort_offer offer;
  const struct entry *next;
} entry;

static const entry *_Atomic offers;

bool dsdk_ort_add_offer(const dsdk_ort_offer *offer) {
  entry *added = malloc(sizeof *added);
  if (!added) return false;
  *added = (entry){*offer, offers};
  offers = added;
  return true;
}

bool is_memory_id(uint32_t id) {
  for (const entry *each = offers; each && id; each = each->next) {
    for (uint32_t i = 0; i < each->offer.device_count; i++) {
      if ((uint32_t)each->offer.devices[i].memory_id == id) return true;
    }
  }
  return false;
}

static const dsdk_ort_offer *offer_of(const OrtEpFactory *base) {
  return ((const factory *)base)->offer;
}

static const char *get_name(const OrtEpFactory *base) { return offer_of(base)->provider; }
static const char *get_version(const OrtEpFactory *base) { return offer_of(base)->version; }
static const char *get_vendor(const OrtEpFactory *base) { return VENDOR; }
static uint32_t get_vendor_id(const OrtEpFactory *base) { return 0; }
static bool is_stream_aware(const OrtEpFactory *base) { return false; }

static OrtStatus *create_stream(OrtEpFactory *base, const OrtMemoryDevice *device,
                                const OrtKeyValuePairs *options, OrtSyncStreamImpl **stream) {
  *stream = NULL;
  return NULL;
}

static OrtStatus *create_shared_allocator(OrtEpFactory *base, const OrtMemoryInfo *memory,
                                          const OrtKeyValuePairs *options, OrtAllocator **made) {
  return create_allocator((factory *)base, memory, 0, made);
}

static void release_allocator(OrtEpFactory *base, OrtAllocator *allocator) { free(allocator); }

/* The memory has no vendor and no alignment, because Python's IOBinding can name neither. */
static OrtStatus *add_device(factory *self, uint32_t position, const OrtKeyValuePairs *metadata,
                             OrtEpDevice **made) {
  const OrtEpApi *api = self->api->GetEpApi();
  const dsdk_ort_device *device = &self->offer->devices[position];
  OrtHardwareDevice **hardware = &self->hardware[position];
  OrtMemoryInfo **memory = &self->memory[position];
  TRY(api->CreateHardwareDevice(device->type, 0, device->index, VENDOR, metadata, hardware));
  TRY(api->CreateEpDevice(&self->base, *hardware, metadata, NULL, made));
  if (!device->memory_id) return NULL;
  TRY(self->api->CreateMemoryInfo_V2(self->offer->provider, OrtMemoryInfoDeviceType_GPU, 0,
                                     device->memory_id, OrtDeviceMemoryType_DEFAULT, 0,
                                     OrtDeviceAllocator, memory));
  return api->EpDevice_AddAllocatorInfo(*made, *memory);
}

static OrtStatus *get_devices(OrtEpFactory *base, const OrtHardwareDevice *const *found,
                              size_t found_count, OrtEpDevice **made, size_t room, size_t *count) {
  factory *self = (factory *)base;
  for (*count = 0; *count < self->offer->device_count && *count < room; ++*count) {
    const dsdk_ort_device *device = &self->offer->devices[*count];
    char name[80];
    snprintf(name, sizeof name, "%s:%u", self->offer->plugin, device->index);
    OrtKeyValuePairs *metadata;
    self->api->CreateKeyValuePairs(&metadata);
    self->api->AddKeyValuePair(metadata, "device", name);
    self->api->AddKeyValuePair(metadata, "name", device->name);
    self->api->AddKeyValuePair(metadata, "driver_version", device->driver);
    OrtStatus *status = add_device(self, (uint32_t)*count, metadata, &made[*count]);
    self->api->ReleaseKeyValuePairs(metadata);
    TRY(status);
  }
  return NULL;
}

OrtStatus *CreateEpFactories(const char *registration, const OrtApiBase *base,
                             const OrtLogger *logger, OrtEpFactory **made, size_t room,
                             size_t *count) {
  *count = 0;
  if (!base->GetApi(DSDK_ORT_OLDEST_RELEASE)) {
    char message[256];
    snprintf(message, sizeof message,
             "ONNX Runtime %.32s has no version of the C API that device-sdk's provider knows. "
             "Install onnxruntime 1.%d or a later 1.x.",
             base->GetVersionString(), DSDK_ORT_OLDEST_RELEASE);
    return base->GetApi(1)->CreateStatus(ORT_NOT_IMPLEMENTED, message);
  }
  const OrtApi *api = base->GetApi(DSDK_ORT_API_VERSION);
  const entry *found = offers;
  while (found && strcmp(found->offer.registration, registration)) found = found->next;
  if (!found || !room) {
    return api->CreateStatus(ORT_INVALID_ARGUMENT,
                             "device-sdk's provider needs Python in the process. Register it with "
                             "framework_core.bridges.onnxruntime.register(NAME).");
  }
  factory *self = calloc(1, sizeof *self);
  if (!self) return out_of_memory(api);
  self->base = (OrtEpFactory){
      .ort_version_supported = DSDK_ORT_API_VERSION,
      .GetName = get_name,
      .GetVendor = get_vendor,
      .GetSupportedDevices = get_devices,
      .CreateEp = create_ep,
      .ReleaseEp = release_ep,
      .GetVendorId = get_vendor_id,
      .GetVersion = get_version,
      .CreateAllocator = create_shared_allocator,
      .ReleaseAllocator = release_allocator,
      .CreateDataTransfer = create_transfer,
      .IsStreamAware = is_stream_aware,
      .CreateSyncStreamForDevice = create_stream,
  };
  self->api = api;
  self->offer = &found->offer;
  made[(*count)++] = &self->base;
  return NULL;
}

OrtStatus *ReleaseEpFactory(OrtEpFactory *base) {
  factory *self = (factory *)base;
  for (uint32_t i = 0; i < self->offer->device_count; i++) {
    self->api->ReleaseMemoryInfo(self->memory[i]);
    self->api->GetEpApi()->ReleaseHardwareDevice(self->hardware[i]);
  }
  free(self);
  return NULL;
}
