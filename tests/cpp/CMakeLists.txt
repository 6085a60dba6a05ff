include(${PROJECT_SOURCE_DIR}/cmake/googletest.cmake)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_support PUBLIC turnout GTest::gtest)
turnout_join_folders(test_support)

# One program per folder of tests.
foreach(area base format cuda cpu plan ops checkpoint)
  file(GLOB sources CONFIGURE_DEPENDS ${area}/*.cpp)
  add_executable(test_${area} ${sources})
  target_link_libraries(test_${area} PRIVATE test_support GTest::gtest_main)
  # GoogleTest's macros take far longer to optimize than the tests take to run.
  target_compile_options(test_${area} PRIVATE -Og)
  turnout_join_folders(test_${area})
  add_test(NAME ${area} COMMAND test_${area} --gtest_brief=1)
endforeach()

# `ops` took the fastest path. A processor that lacks one of the others skips it.
set(TURNOUT_PATH_TESTS "Cpu/*" CACHE STRING "The operator tests to run on each other CPU path")
foreach(isa avx512 avx2 portable)
  add_test(NAME ops_${isa} COMMAND test_ops --gtest_brief=1 --gtest_filter=${TURNOUT_PATH_TESTS})
  set_tests_properties(ops_${isa} PROPERTIES ENVIRONMENT TURNOUT_CPU_ISA=${isa}
                       SKIP_REGULAR_EXPRESSION "this processor runs only")
endforeach()

# A project of its own builds the example against the installed package, and runs it.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component cpp
                              --prefix ${prefix})
add_test(NAME example COMMAND ${CMAKE_CTEST_COMMAND}
  --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp ${CMAKE_CURRENT_BINARY_DIR}/example
  --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
  --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
                  -DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}
  --test-command moe_layer)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(example PROPERTIES FIXTURES_REQUIRED installed)
