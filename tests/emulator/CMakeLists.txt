# One library stands in for both the driver and NVRTC.
add_library(emulator SHARED EXCLUDE_FROM_ALL compiler.cpp driver.cpp scheduler.cpp tensor_cores.cpp)
set_target_properties(emulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_compile_features(emulator PRIVATE cxx_std_20)
target_include_directories(emulator PRIVATE .. ${PROJECT_SOURCE_DIR}/src)
target_include_directories(emulator SYSTEM PRIVATE ${TURNOUT_CUDA_INCLUDE})
target_link_libraries(emulator PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(emulator PRIVATE
  TURNOUT_HOST_COMPILER="${CMAKE_CXX_COMPILER}"
  TURNOUT_TESTS="${PROJECT_SOURCE_DIR}/tests"
  TURNOUT_EMULATOR="$<TARGET_FILE:emulator>")
