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
  -Wno-unused-parameter  # the ABI and the tables of routines fix the signatures
  -fno-strict-aliasing)  # device memory and staging buffers hold one type after another

file(GLOB sources CONFIGURE_DEPENDS
  runtime/*.c kernels/*.c kernels/integer/*.c kernels/nbits/*.c graph/*.c collectives/*.c)
add_library(custom_cpu SHARED ${sources})
target_link_libraries(custom_cpu PRIVATE custom_cpu_options Threads::Threads m)

file(GLOB inner_loops CONFIGURE_DEPENDS kernels/simd/*.c)
list(FILTER inner_loops EXCLUDE REGEX "/pairs[.]c$")

# Compiles `files` of the inner loops once more, with the further arguments as compiler flags.
function(custom_cpu_add_simd_path name vector_bytes files)
  add_library(custom_cpu_${name} OBJECT ${files})
  target_compile_definitions(custom_cpu_${name} PRIVATE
    SIMD_PATH=${name} VECTOR_BYTES=${vector_bytes})
  # Nothing reads errno or the exception flags, and keeping them exact prevents vectorisation.
  target_compile_options(custom_cpu_${name} PRIVATE
    -fno-math-errno -fno-trapping-math -ffp-contract=fast
    $<$<C_COMPILER_ID:Clang>:-Wno-pass-failed> ${ARGN})
  target_link_libraries(custom_cpu_${name} PRIVATE custom_cpu_options)
  target_link_libraries(custom_cpu PRIVATE custom_cpu_${name})
endfunction()

# Polynomials are long chains of dependent steps. Only with these does GCC interleave two chains.
set_source_files_properties(kernels/simd/map.c kernels/simd/normalize.c PROPERTIES
  COMPILE_OPTIONS "$<$<C_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

custom_cpu_add_simd_path(portable 16 "${inner_loops}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  # A test replaces these, to emulate the instructions that its machine lacks.
  set(AVX512_FLAGS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl" CACHE STRING "For AVX-512")
  set(VNNI_FLAGS -mavx512vnni CACHE STRING "For AVX-512 VNNI")
  set(BF16_FLAGS -mavx512bf16 CACHE STRING "For AVX-512 BF16")
  set(avx512 ${avx2} ${AVX512_FLAGS} -mprefer-vector-width=512)
  custom_cpu_add_simd_path(avx2 32 "${inner_loops}" ${avx2})
  custom_cpu_add_simd_path(avx512 64 "${inner_loops}" ${avx512})
  custom_cpu_add_simd_path(avx512_vnni 64 "kernels/simd/integer.c;kernels/simd/nbits_int8.c"
    ${avx512} ${VNNI_FLAGS} -DWITH_VNNI)
  custom_cpu_add_simd_path(avx512_bf16 64 kernels/simd/pairs.c ${avx512} ${BF16_FLAGS})
  target_compile_definitions(custom_cpu PRIVATE WITH_X86_PATHS)
endif()

install(TARGETS custom_cpu LIBRARY DESTINATION device_sdk_custom_cpu)
