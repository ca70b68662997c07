/* The SIMULATED chip's memory. */
#include <stdlib.h>
#include <string.h>

#include "driver/ipu.h"
#include "driver/simulation/memory.h"

struct ipu_chip {
  sim_memory memory;
};

const char *ipu_describe(ipu_result result) {
  static const char *const texts[] = {
      [IPU_SUCCESS] = "success",
      [IPU_NO_MEMORY] = "the chip's memory is full",
      [IPU_NO_RESOURCES] = "the driver is out of resources",
      [IPU_BAD_IMAGE] = "the image is not a program for this chip",
  };
  return texts[result];
}

ipu_result ipu_attach(uint64_t memory_bytes, ipu_chip **chip) {
  if (!(*chip = calloc(1, sizeof **chip))) return IPU_NO_RESOURCES;
  (*chip)->memory.total_bytes = memory_bytes;
  return IPU_SUCCESS;
}

void ipu_detach(ipu_chip *chip) { free(chip); }

ipu_result ipu_alloc(ipu_chip *chip, uint64_t bytes, ipu_address *address) {
  return sim_allocate(&chip->memory, bytes, address) ? IPU_SUCCESS : IPU_NO_MEMORY;
}

void ipu_free(ipu_chip *chip, ipu_address address) { sim_free(&chip->memory, address); }

void ipu_write(ipu_chip *chip, ipu_address dst, const void *src, uint64_t bytes) {
  memcpy(sim_pointer(dst), src, bytes);
}

void ipu_read(ipu_chip *chip, void *dst, ipu_address src, uint64_t bytes) {
  memcpy(dst, sim_pointer(src), bytes);
}
