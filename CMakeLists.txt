cmake_minimum_required(VERSION 3.25)
project(turnout VERSION 0.1.0 LANGUAGES CXX)

# The oldest CUDA whose header builds the library and whose NVRTC compiles the kernels. The check at
# run time takes it from here, and a test holds pyproject.toml and the docs to it.
set(TURNOUT_OLDEST_CUDA 12.8)

option(TURNOUT_BUILD_PYTHON "Build the Python module" OFF)
option(TURNOUT_BUILD_TESTS "Build the C++ tests" OFF)
option(TURNOUT_UNITY "Compile a folder at a time: faster from scratch, slower after an edit" ON)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Numbered like CUDA_VERSION: 12.8 is 12080.
string(REPLACE "." " * 1000 + 10 * " turnout_oldest_cuda_number ${TURNOUT_OLDEST_CUDA})
math(EXPR turnout_oldest_cuda_number ${turnout_oldest_cuda_number})

include(cmake/comm_header.cmake)
include(cmake/dependencies.cmake)
include(cmake/kernel_sources.cmake)
include(cmake/unity.cmake)

# Only src/runtime sees cuda.h.
file(GLOB cuda_sources CONFIGURE_DEPENDS src/runtime/*.cpp)
add_library(turnout_cuda_layer OBJECT ${cuda_sources})
target_link_libraries(turnout_cuda_layer PRIVATE turnout_cuda)
target_compile_definitions(turnout_cuda_layer PRIVATE
  TURNOUT_VERSION="${PROJECT_VERSION}" TURNOUT_OLDEST_CUDA=${turnout_oldest_cuda_number})

file(GLOB_RECURSE comm_sources CONFIGURE_DEPENDS src/base/*.cpp src/comm/*.cpp)
add_library(turnout_comm_layer OBJECT ${comm_sources})
set(turnout_comm_headers include/turnout/comm.hpp src/base/*.hpp src/comm/kernels/*.hpp)
set(lower_objects $<TARGET_OBJECTS:turnout_cuda_layer> $<TARGET_OBJECTS:turnout_comm_layer>)

# Each of the two libraries is whole by itself.
add_library(turnout_comm STATIC ${lower_objects})
add_library(turnout::comm ALIAS turnout_comm)
set_target_properties(turnout_comm PROPERTIES EXPORT_NAME comm)
target_link_libraries(turnout_comm PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB_RECURSE turnout_sources CONFIGURE_DEPENDS src/*.cpp)
list(REMOVE_ITEM turnout_sources ${cuda_sources} ${comm_sources})
list(FILTER turnout_sources EXCLUDE REGEX "/src/nccl/[^/]*$")
add_library(turnout STATIC ${turnout_sources} ${lower_objects})
add_library(turnout::turnout ALIAS turnout)
target_link_libraries(turnout PRIVATE $<BUILD_INTERFACE:turnout_json> Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB vector_sources src/backend/cpu/vector/*.cpp)
if(CMAKE_CXX_FLAGS MATCHES sanitize=thread)
  # They see only weights and staged copies, and never what another rank writes.
  set_source_files_properties(${vector_sources} PROPERTIES COMPILE_OPTIONS -fno-sanitize=thread)
elseif(CMAKE_CXX_FLAGS MATCHES sanitize=address)
  # ASan checks the same accesses, and checking them twice doubles the inner loops' time. So do sums
  # that stay in memory, as they do unoptimized, or if their scope is watched.
  set_source_files_properties(${vector_sources} PROPERTIES COMPILE_OPTIONS
    "-O2;-fno-sanitize=pointer-overflow,null,object-size;-fno-sanitize-address-use-after-scope")
endif()

turnout_embed(turnout_comm_layer comm ${turnout_comm_headers})
turnout_embed(turnout kernels ${turnout_comm_headers} src/quant/*.hpp src/backend/common/*.hpp
              src/backend/cuda/kernels/*.hpp src/backend/cuda/kernels/*.cuh
              src/moe/parallel/window_sort_params.hpp src/moe/parallel/*.cuh)

foreach(target turnout turnout_comm turnout_comm_layer turnout_cuda_layer)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_compile_options(${target} PRIVATE -Wall -Wextra)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
  turnout_join_folders(${target})
endforeach()

include(cmake/shared_libraries.cmake)

if(TURNOUT_BUILD_PYTHON)
  add_subdirectory(python)
endif()

include(cmake/install.cmake)

if(TURNOUT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    add_subdirectory(tests/emulator)
  endif()

  add_executable(compile_kernels EXCLUDE_FROM_ALL tools/compile_kernels.cpp tools/covering.cpp)
  target_link_libraries(compile_kernels PRIVATE test_support)
  target_compile_options(compile_kernels PRIVATE -O0)

  add_executable(put EXCLUDE_FROM_ALL bench/put.cpp)
  target_link_libraries(put PRIVATE turnout::comm)

  add_executable(cpu_scaling EXCLUDE_FROM_ALL bench/cpu_scaling.cpp)
  target_include_directories(cpu_scaling PRIVATE src)
  target_link_libraries(cpu_scaling PRIVATE turnout::turnout)

  file(GLOB sweep_sources CONFIGURE_DEPENDS bench/sweep/*.cpp)
  add_executable(sweep EXCLUDE_FROM_ALL ${sweep_sources})
  target_link_libraries(sweep PRIVATE test_support)
  turnout_join_folders(sweep)
endif()
