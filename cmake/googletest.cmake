# GoogleTest from the system, or else its own release, downloaded and built with the tests.
include(FetchContent)
set(BUILD_GMOCK OFF)
set(INSTALL_GTEST OFF)
find_package(GTest 1.12 QUIET)
if(NOT GTest_FOUND)
  message(STATUS "Downloading GoogleTest. To build offline, install it (libgtest-dev or gtest-devel).")
  FetchContent_Declare(googletest
    URL https://github.com/google/googletest/releases/download/v1.17.0/googletest-1.17.0.tar.gz
    URL_HASH SHA256=65fab701d9829d38cb77c14acdc431d2108bfdbf8979e40eb8ae567edf10b27c
    SYSTEM)
  FetchContent_MakeAvailable(googletest)
endif()
