#include "kernels/registry.h"

#include "runtime/host.h"

static const dsdk_kernel *const families[] = {
    attention_kernels,      convolution_kernels, elementwise_kernels,  generator_kernels,
    indexing_kernels,       matmul_kernels,      movement_kernels,     normalization_kernels,
    pooling_kernels,        reduction_kernels,   scan_kernels,         integer_convolution_kernels,
    integer_matmul_kernels, quantizing_kernels,  nbits_linear_kernels, nbits_take_kernels,
    rotary_kernels,         sorting_kernels,
};

/* Counts the kernels, and lists them if `list` is not NULL. */
static uint32_t gather(const dsdk_kernel **list) {
  uint32_t count = 0;
  for (size_t i = 0; i < sizeof families / sizeof *families; i++) {
    for (const dsdk_kernel *kernel = families[i]; kernel->op; kernel++, count++) {
      if (list) list[count] = kernel;
    }
  }
  return count;
}

dsdk_kernel_table *kernel_table_create(const dsdk_host *host) {
  dsdk_kernel_table *table = host_allocate(host, sizeof *table + gather(NULL) * sizeof(void *));
  if (!table) return NULL;
  const dsdk_kernel **list = (const dsdk_kernel **)(table + 1);
  *table =
      (dsdk_kernel_table){.size = sizeof *table, .kernel_count = gather(list), .kernels = list};
  return table;
}
