include(${PROJECT_SOURCE_DIR}/cmake/googletest.cmake)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_support PUBLIC turnout GTest::gtest)
target_compile_options(test_support PRIVATE -O3)  # The references do most of the arithmetic.
turnout_join_folders(test_support)

if(CMAKE_CXX_FLAGS MATCHES sanitize=address)
  # These checks double the time that GoogleTest's macros and the references take, and it is the
  # library that is under test.
  target_compile_options(test_support PUBLIC -fno-sanitize-address-use-after-scope
                         -fno-sanitize=pointer-overflow,null,object-size,vptr)
  set_source_files_properties(support/random.cpp support/reference.cpp support/values.cpp PROPERTIES
    COMPILE_OPTIONS -fno-sanitize=all)
endif()
if(CMAKE_CXX_FLAGS MATCHES sanitize)
  set_source_files_properties(support/collective_values.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
endif()

# One program per folder of tests.
foreach(area base quant runtime cpu plan ops checkpoint comm)
  file(GLOB sources CONFIGURE_DEPENDS ${area}/*.cpp)
  add_executable(test_${area} ${sources})
  target_link_libraries(test_${area} PRIVATE test_support GTest::gtest_main)
  # GoogleTest's macros take far longer to optimize than the tests take to run.
  target_compile_options(test_${area} PRIVATE -Og)
  turnout_join_folders(test_${area})
  add_test(NAME ${area} COMMAND test_${area} --gtest_brief=1)
endforeach()

turnout_embed(test_comm test include/turnout/comm.hpp tests/cpp/comm/*.cuh)
target_link_libraries(test_comm PRIVATE turnout::nccl)
# So that no NCCL in LD_LIBRARY_PATH comes before it.
target_link_options(test_comm PRIVATE LINKER:--disable-new-dtags)
target_link_libraries(test_comm PRIVATE turnout_cuda)  # For a stand-in driver.
target_compile_definitions(test_comm PRIVATE TURNOUT_OLDEST_CUDA=${turnout_oldest_cuda_number})
target_link_libraries(test_runtime PRIVATE turnout_cuda)

set_tests_properties(ops comm PROPERTIES COST 100)  # The longest start first.

# `ops` took the fastest path.
set(TURNOUT_PATH_TESTS "Cpu/*:-*_1000:*_3000:Cpu/Repeats.*_300"
    CACHE STRING "The operator tests to run on each other CPU path")
foreach(isa avx512bf16 avx512 avx2 portable)
  add_test(NAME ops_${isa} COMMAND test_ops --gtest_brief=1 --gtest_filter=${TURNOUT_PATH_TESTS})
  set_tests_properties(ops_${isa} PROPERTIES SKIP_RETURN_CODE 77
                       ENVIRONMENT "TURNOUT_CPU_ISA=${isa};TURNOUT_TEST_ONLY_OTHER_PATHS=1")
endforeach()

if(NOT CMAKE_CXX_FLAGS MATCHES sanitize)
  # A project of its own builds the examples against the installed package, and runs them.
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
  add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component cpp
                                --prefix ${prefix})
  set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
  set(built ${CMAKE_CURRENT_BINARY_DIR}/comm_examples)
  add_test(NAME comm_examples COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${PROJECT_SOURCE_DIR}/examples/comm ${built}
    --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
    --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
                    "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror" -DCMAKE_CUDA_ARCHITECTURES=90
                    "-DCMAKE_CUDA_FLAGS=-Werror all-warnings"
    --test-command ${CMAKE_CURRENT_SOURCE_DIR}/run_comm_examples.sh ${built})
  set_tests_properties(comm_examples PROPERTIES FIXTURES_REQUIRED installed)
elseif(CMAKE_CXX_FLAGS MATCHES sanitize=thread)
  set(header ${PROJECT_SOURCE_DIR}/include/turnout/comm/atomics.hpp)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
  file(READ ${header} text)
  string(REPLACE __ATOMIC_RELEASE __ATOMIC_RELAXED text "${text}")
  file(GENERATE OUTPUT weakened/turnout/comm/atomics.hpp CONTENT "${text}")
  add_executable(weakened_ordering weakened_ordering.cpp)
  target_include_directories(weakened_ordering BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/weakened .)
  target_link_libraries(weakened_ordering PRIVATE turnout::comm)
  add_test(NAME weakened_ordering COMMAND weakened_ordering)
  set_tests_properties(weakened_ordering PROPERTIES PASS_REGULAR_EXPRESSION "data race")
endif()
