cmake_minimum_required(VERSION 3.20)
project(custom_cpu VERSION 1.0.0 LANGUAGES C)

set(DSDK_INCLUDE_DIR "${CMAKE_CURRENT_SOURCE_DIR}/../../device_sdk/include"
    CACHE PATH "The folder that holds device_sdk.h")
option(DSDK_WERROR "Treat warnings as errors" OFF)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

add_library(custom_cpu_options INTERFACE)
target_include_directories(custom_cpu_options INTERFACE
  "${CMAKE_CURRENT_SOURCE_DIR}" "${DSDK_INCLUDE_DIR}")
target_compile_definitions(custom_cpu_options INTERFACE
  _GNU_SOURCE PLUGIN_VERSION="${PROJECT_VERSION}")
target_compile_options(custom_cpu_options INTERFACE
  -Wall -Wextra $<$<BOOL:${DSDK_WERROR}>:-Werror>
  -fno-strict-aliasing)  # device memory and staging buffers hold one type after another

add_library(custom_cpu SHARED
  runtime/memory.c
  runtime/options.c
  runtime/packed.c
  runtime/plugin.c
  runtime/pool.c
  runtime/stream.c
  runtime/thread.c
  runtime/trace.c
  kernels/activation.c
  kernels/attention.c
  kernels/convolution.c
  kernels/elementwise.c
  kernels/format.c
  kernels/gemm.c
  kernels/generators.c
  kernels/indexing.c
  kernels/kernel.c
  kernels/mapping.c
  kernels/matmul.c
  kernels/movement.c
  kernels/nest.c
  kernels/normalisation.c
  kernels/panels.c
  kernels/planes.c
  kernels/pooling.c
  kernels/reductions.c
  kernels/registry.c
  kernels/scans.c
  kernels/staged.c
  kernels/tile.c
  kernels/window.c
  kernels/integer/convolution.c
  kernels/integer/epilogue.c
  kernels/integer/gemm.c
  kernels/integer/matmul.c
  kernels/integer/panels.c
  kernels/integer/quantise.c
  graph/compiler.c
  graph/layout.c
  graph/run.c
  graph/translate.c)
file(GLOB collectives CONFIGURE_DEPENDS collectives/*.c)
target_sources(custom_cpu PRIVATE ${collectives})
target_link_libraries(custom_cpu PRIVATE custom_cpu_options Threads::Threads m)

# Compiles the inner loops once more, with the further arguments as compiler flags.
function(custom_cpu_add_simd_path name)
  add_library(custom_cpu_${name} OBJECT
    kernels/simd/convert.c
    kernels/simd/copy.c
    kernels/simd/fold.c
    kernels/simd/integer.c
    kernels/simd/map.c
    kernels/simd/normalise.c
    kernels/simd/path.c
    kernels/simd/product.c
    kernels/simd/quantise.c
    kernels/simd/unfold.c
    kernels/simd/window.c)
  target_compile_definitions(custom_cpu_${name} PRIVATE SIMD_PATH=${name})
  # Nothing reads errno or the exception flags, and keeping them exact prevents vectorisation.
  target_compile_options(custom_cpu_${name} PRIVATE
    -fno-math-errno -fno-trapping-math -ffp-contract=fast
    $<$<C_COMPILER_ID:Clang>:-Wno-pass-failed> ${ARGN})
  target_link_libraries(custom_cpu_${name} PRIVATE custom_cpu_options)
  target_link_libraries(custom_cpu PRIVATE custom_cpu_${name})
endfunction()

# Polynomials are long chains of dependent steps. Only with these does GCC interleave two chains.
set_source_files_properties(kernels/simd/map.c kernels/simd/normalise.c PROPERTIES
  COMPILE_OPTIONS "$<$<C_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

custom_cpu_add_simd_path(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  custom_cpu_add_simd_path(avx2 -mavx2 -mfma -mf16c)
  target_compile_definitions(custom_cpu PRIVATE WITH_AVX2)
endif()

install(TARGETS custom_cpu LIBRARY DESTINATION device_sdk_custom_cpu)
