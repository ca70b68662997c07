#include "runtime/weights.h"

typedef struct weight {
  struct weight *next;
  uint64_t id, users;
  ipu_address packed;
} weight;

ipu_result acquire_weight(dsdk_device *device, uint64_t id, const dsdk_tensor *matrix,
                          ipu_address *packed) {
  weight *found = device->weights;
  while (found && found->id != id) found = found->next;
  if (!found) {
    if (!(found = host_new(device->host, sizeof *found))) return IPU_NO_RESOURCES;
    int64_t element = matrix->dtype.bits / 8;
    int64_t steps[] = {matrix->strides[0] * element, matrix->strides[1] * element};
    ipu_address source = matrix->memory + matrix->offset;
    ipu_result result = ipu_pack(device->chip, source, matrix->shape, steps, &found->packed);
    if (result != IPU_SUCCESS) {
      host_delete(device->host, found);
      return result;
    }
    found->id = id;
    found->next = device->weights;
    device->weights = found;
  }
  found->users++;
  *packed = found->packed;
  return IPU_SUCCESS;
}

void release_weight(dsdk_device *device, ipu_address packed) {
  weight **link = &device->weights;
  while ((*link)->packed != packed) link = &(*link)->next;
  weight *found = *link;
  if (--found->users > 0) return;
  *link = found->next;
  ipu_free(device->chip, packed);
  host_delete(device->host, found);
}
