cmake_minimum_required(VERSION 3.18)
project(device_sdk_{{cookiecutter.name}} LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS driver/*.c runtime/*.c kernels/*.c)
add_library(plugin SHARED ${sources})
set_target_properties(plugin PROPERTIES
  OUTPUT_NAME "{{cookiecutter.name}}" C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_include_directories(plugin PRIVATE . include)
target_compile_options(plugin PRIVATE -Wall -Wextra -Wno-unused-parameter)
# A missing function is an error when linking, not when the host loads the plugin.
target_link_options(plugin PRIVATE -Wl,--no-undefined)
target_link_libraries(plugin PRIVATE Threads::Threads m)

install(TARGETS plugin LIBRARY DESTINATION device_sdk_{{cookiecutter.name}})
