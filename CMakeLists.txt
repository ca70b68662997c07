cmake_minimum_required(VERSION 3.18)
project(device_sdk C)

option(DSDK_WERROR "Treat compiler warnings as errors" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

file(GLOB host_sources CONFIGURE_DEPENDS device_sdk/native/*.c)
file(GLOB binding_sources CONFIGURE_DEPENDS device_sdk/native/python/*.c)

# The host is compiled without Python's headers, which keeps it free of the GIL.
add_library(dsdk_host OBJECT ${host_sources})
python_add_library(_native MODULE WITH_SOABI ${binding_sources} $<TARGET_OBJECTS:dsdk_host>)
target_compile_definitions(dsdk_host PRIVATE _POSIX_C_SOURCE=200809L)
target_compile_options(_native PRIVATE -Wno-unused-parameter) # CPython fixes the signatures
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
# An eager op passes through many small functions in several files.
include(CheckIPOSupported)
check_ipo_supported(RESULT can_optimize_across_files)
foreach(target dsdk_host _native)
  set_target_properties(${target} PROPERTIES
    C_STANDARD 11 C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON
    INTERPROCEDURAL_OPTIMIZATION_RELEASE ${can_optimize_across_files})
  target_include_directories(${target} PRIVATE device_sdk/include)
  target_compile_options(${target} BEFORE PRIVATE
    -Wall -Wextra -Wshadow $<$<BOOL:${DSDK_WERROR}>:-Werror>)
endforeach()
install(TARGETS _native DESTINATION device_sdk)

add_subdirectory(plugins/custom_cpu)

# Python reads it at start-up only from the top of site-packages.
install(FILES device_sdk_paddle/device_sdk_paddle.pth DESTINATION .)

# The library that ONNX Runtime loads. It needs neither that project's headers nor Python's.
file(GLOB provider_sources CONFIGURE_DEPENDS framework_core/bridges/onnxruntime/native/*.c)
add_library(device_sdk_provider MODULE ${provider_sources})
set_target_properties(device_sdk_provider PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_include_directories(device_sdk_provider PRIVATE .)
target_compile_options(device_sdk_provider PRIVATE # ONNX Runtime fixes the signatures
  -Wall -Wextra -Wshadow -Wno-unused-parameter $<$<BOOL:${DSDK_WERROR}>:-Werror>)
target_link_libraries(device_sdk_provider PRIVATE Threads::Threads)
target_link_options(device_sdk_provider PRIVATE -Wl,-z,nodelete)
install(TARGETS device_sdk_provider DESTINATION framework_core/bridges/onnxruntime)

# The template travels as package data, with a real copy of the header in place of its link.
install(DIRECTORY templates DESTINATION device_sdk
  PATTERN device_sdk.h EXCLUDE PATTERN __pycache__ EXCLUDE)
install(FILES device_sdk/include/device_sdk.h
  DESTINATION "device_sdk/templates/{{cookiecutter.name}}/include")
