find_package(GTest REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_support PUBLIC turnout GTest::gtest)

# One program per folder of tests.
foreach(area base format cuda cpu plan ops checkpoint)
  file(GLOB sources CONFIGURE_DEPENDS ${area}/*.cpp)
  if(sources)
    add_executable(test_${area} ${sources})
    target_link_libraries(test_${area} PRIVATE test_support GTest::gtest_main)
    add_test(NAME ${area} COMMAND test_${area})
  endif()
endforeach()
