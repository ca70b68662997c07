#include "kernels/registry.h"

#include <stdlib.h>

#define CAPACITY 4096

static const dsdk_kernel *kernels[CAPACITY];
static const dsdk_op *ops[CAPACITY];
static const dsdk_pattern *patterns[CAPACITY];

dsdk_kernel_table kernel_table = {.size = sizeof kernel_table, .kernels = kernels};
dsdk_op_table op_table = {.size = sizeof op_table, .ops = ops, .patterns = patterns};

static uint32_t next(uint32_t *count) {
  if (*count < CAPACITY) return (*count)++;
  fputs(__FILE__ ": raise CAPACITY\n", stderr);
  abort();
}

void add_kernel(const dsdk_kernel *kernel) { kernels[next(&kernel_table.kernel_count)] = kernel; }
void add_op(const dsdk_op *op) { ops[next(&op_table.op_count)] = op; }
void add_pattern(const dsdk_pattern *pattern) { patterns[next(&op_table.pattern_count)] = pattern; }
