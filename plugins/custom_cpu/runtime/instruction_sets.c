#include "runtime/instruction_sets.h"

#if defined(WITH_X86_PATHS)
#include <cpuid.h>
#endif

/* Each includes those before it. */
typedef enum { PORTABLE, AVX2, AVX512, AVX512_VNNI, AVX512_BF16, LEVEL_COUNT } level;

static const struct {
  const char *name, *needs;
} levels[LEVEL_COUNT] = {
    [PORTABLE] = {"portable", ""},
    [AVX2] = {"avx2", "AVX2, FMA and F16C"},
    [AVX512] = {"avx512", "AVX-512 F, BW, DQ and VL"},
    [AVX512_VNNI] = {"avx512_vnni", "AVX-512 VNNI"},
    [AVX512_BF16] = {"avx512_bf16", "AVX-512 VNNI and BF16"},
};

#if defined(WITH_X86_PATHS)

/* The compiler's tests also ask whether the system saves the wider registers. */
static level highest_level(void) {
  unsigned eax, ebx, ecx, edx;
  bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return PORTABLE;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return AVX2;
  }
  if (!__builtin_cpu_supports("avx512vnni")) return AVX512;
  return __builtin_cpu_supports("avx512bf16") ? AVX512_BF16 : AVX512_VNNI;
}

static simd_path path_for(level chosen) {
  simd_path path = chosen >= AVX512 ? avx512_path : chosen == AVX2 ? avx2_path : portable_path;
  if (chosen >= AVX512_VNNI) {
    path.integers = &avx512_vnni_integers;
    path.nbits_int8 = &avx512_vnni_nbits_int8;
  }
  if (chosen >= AVX512_BF16) path.pairs = &avx512_bf16_pairs;
  return path;
}

#else

static level highest_level(void) { return PORTABLE; }

static simd_path path_for(level chosen) { return portable_path; }

#endif

dsdk_status choose_path(const char *name, simd_path *path, dsdk_sink *sink) {
  level highest = highest_level(), chosen = PORTABLE;
  if (strcmp(name, "auto") == 0) name = levels[highest].name;
  while (chosen < LEVEL_COUNT && strcmp(name, levels[chosen].name) != 0) chosen++;
  if (chosen == LEVEL_COUNT) {
    return dsdk_fail(sink, DSDK_INVALID_ARGUMENT,
                     "the option simd must be " INSTRUCTION_SETS ", not \"%s\"", name);
  }
  if (chosen > highest) {
    return dsdk_fail(sink, DSDK_INVALID_ARGUMENT,
                     "simd=%s needs a CPU with %s; the best that this one has is simd=%s", name,
                     levels[chosen].needs, levels[highest].name);
  }
  *path = path_for(chosen);
  path->name = levels[chosen].name;
  return DSDK_OK;
}
