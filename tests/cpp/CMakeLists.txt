find_package(GTest REQUIRED)

# One program per folder of tests.
foreach(area base format cuda cpu plan ops checkpoint)
  file(GLOB sources CONFIGURE_DEPENDS ${area}/*.cpp)
  if(sources)
    add_executable(test_${area} ${sources})
    target_include_directories(test_${area} PRIVATE . ${PROJECT_SOURCE_DIR}/src)
    target_link_libraries(test_${area} PRIVATE turnout GTest::gtest_main)
    add_test(NAME ${area} COMMAND test_${area})
  endif()
endforeach()
