/* The kernel extension's table, gathered from the families. */
#pragma once

#include "device_sdk.h"

/* Each family is defined beside its kernels, and ends with an entry of zeros. */
extern const dsdk_kernel attention_kernels[], convolution_kernels[], elementwise_kernels[],
    generator_kernels[], indexing_kernels[], matmul_kernels[], movement_kernels[],
    normalization_kernels[], pooling_kernels[], reduction_kernels[], scan_kernels[],
    integer_convolution_kernels[], integer_matmul_kernels[], quantizing_kernels[],
    nbits_linear_kernels[], nbits_take_kernels[], rotary_kernels[], sorting_kernels[];

/* One allocation of host memory, which the caller frees; or NULL. */
dsdk_kernel_table *kernel_table_create(const dsdk_host *host);
