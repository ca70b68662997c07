#include "runtime/options.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/cpus.h"
#include "runtime/host.h"
#include "runtime/instruction_sets.h"

#define MAX_DEVICES 64
#define MAX_THREADS 1024
#define PACKING_LIMIT (384 << 20)

#define OPTION(...) &(const dsdk_option_spec){.size = sizeof(dsdk_option_spec), __VA_ARGS__}

const dsdk_option_spec *const option_specs[OPTION_COUNT] = {
    OPTION(.key = "devices", .help = "the number of devices, from 1 to 64 (default: 1, or under "
                                     "torchrun one for each of the machine's ranks)"),
    OPTION(.key = "threads", .help = "threads for one op, from 1 to 1024 (default: the CPUs that "
                                     "the process may use, or under torchrun its share of them)"),
    OPTION(.key = "simd", .help = "the instruction set: " INSTRUCTION_SETS " (default: auto)"),
    OPTION(.key = "memory_limit", .per_device = 1,
           .help = "the bytes that a device may allocate (default: the machine's memory)"),
    OPTION(.key = "packing_limit", .per_device = 1,
           .help = "float matrices get packed copies while a device holds fewer bytes than this "
                   "(default: 384 MiB)"),
};

/* Leaves `*value` as it is if the option is not set. */
static dsdk_status parse_count(const dsdk_config *config, const char *key, uint64_t highest,
                               uint64_t *value, dsdk_sink *sink) {
  const char *text = dsdk_find_option(config, key, NULL);
  if (!text) return DSDK_OK;
  errno = 0;
  *value = strtoull(text, NULL, 10);
  bool only_digits = text[strspn(text, "0123456789")] == '\0';
  if (only_digits && errno == 0 && *value >= 1 && *value <= highest) return DSDK_OK;
  return dsdk_fail(sink, DSDK_INVALID_ARGUMENT,
                   "the option %s must be a whole number from 1 to %" PRIu64 ", not \"%s\"", key,
                   highest, text);
}

static uint64_t physical_memory(void) {
  long pages = sysconf(_SC_PHYS_PAGES), page_bytes = sysconf(_SC_PAGESIZE);
  return pages > 0 && page_bytes > 0 ? (uint64_t)pages * (uint64_t)page_bytes : INT64_MAX;
}

/* The processes that torchrun has started on this machine, or 1. */
static int local_ranks(void) {
  const char *text = getenv("LOCAL_WORLD_SIZE");
  long count = text ? strtol(text, NULL, 10) : 1;
  return count < 1 ? 1 : count < MAX_DEVICES ? (int)count : MAX_DEVICES;
}

dsdk_status options_parse(const dsdk_config *config, options *parsed, dsdk_sink *sink) {
  int ranks = local_ranks(), cpus = available_cpus() / ranks;
  if (cpus < 1) cpus = 1;
  *parsed = (options){.devices = ranks,
                      .threads = cpus < MAX_THREADS ? cpus : MAX_THREADS,
                      .memory_limit = physical_memory(),
                      .packing_limit = PACKING_LIMIT};
  TRY(parse_count(config, "devices", MAX_DEVICES, &parsed->devices, sink));
  TRY(parse_count(config, "threads", MAX_THREADS, &parsed->threads, sink));
  TRY(parse_count(config, "memory_limit", INT64_MAX, &parsed->memory_limit, sink));
  TRY(parse_count(config, "packing_limit", INT64_MAX, &parsed->packing_limit, sink));
  return choose_path(dsdk_find_option(config, "simd", "auto"), &parsed->simd, sink);
}
