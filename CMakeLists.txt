cmake_minimum_required(VERSION 3.25)
project(turnout VERSION 0.1.0 LANGUAGES CXX)

option(TURNOUT_BUILD_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)

file(GLOB_RECURSE turnout_sources CONFIGURE_DEPENDS src/*.cpp)
add_library(turnout STATIC ${turnout_sources})
add_library(turnout::turnout ALIAS turnout)
target_compile_features(turnout PUBLIC cxx_std_20)
target_compile_options(turnout PRIVATE -Wall -Wextra)
target_include_directories(turnout PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_link_libraries(turnout PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(TURNOUT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
