/* The options that a user can set, and their checks. */
#pragma once

#include "runtime/plugin.h"

#define OPTION_COUNT 5
extern const dsdk_option_spec *const option_specs[OPTION_COUNT];

typedef struct {
  uint64_t devices;
  uint64_t threads;
  simd_path simd;
  uint64_t memory_limit;
  uint64_t packing_limit;
} options;

/* Fills in every field, with its default where `config` has no value. */
dsdk_status options_parse(const dsdk_config *config, options *parsed, dsdk_sink *sink);
