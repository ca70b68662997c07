/* Registration. Each macro takes a unique identifier, and then the fields of the ABI's struct.
 * Entries of one file keep their order. */
#pragma once

#include "device_sdk.h"

#define KERNEL(id, ...) REGISTER(kernel, id, .op_version = 1, __VA_ARGS__)
#define OP(id, ...) REGISTER(op, id, .version = 1, __VA_ARGS__)
#define PATTERN(id, ...) REGISTER(pattern, id, __VA_ARGS__)

#define REGISTER(kind, id, ...)                                           \
  __attribute__((constructor)) static void register_##kind##_##id(void) { \
    static const dsdk_##kind entry = {.size = sizeof entry, __VA_ARGS__}; \
    add_##kind(&entry);                                                   \
  }

void add_kernel(const dsdk_kernel *kernel);
void add_op(const dsdk_op *op);
void add_pattern(const dsdk_pattern *pattern);

/* Complete once the library is loaded. */
extern dsdk_kernel_table kernel_table;
extern dsdk_op_table op_table;
