find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_DIR)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(nanobind 3 CONFIG REQUIRED)

file(GLOB python_sources CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(turnout_python NB_SUPPRESS_WARNINGS ${python_sources})
target_compile_options(turnout_python PRIVATE -Wall -Wextra)
target_include_directories(turnout_python PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(turnout_python PRIVATE turnout turnout_dlpack)
# The library's symbols stay inside the module, so another copy in the process cannot replace them.
target_link_options(turnout_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(turnout_python PROPERTIES OUTPUT_NAME _core)
turnout_join_folders(turnout_python)

if(SKBUILD)
  install(TARGETS turnout_python LIBRARY DESTINATION turnout COMPONENT python)
else()
  # Beside the Python sources, where PYTHONPATH=python finds it.
  set_target_properties(turnout_python PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/turnout)
endif()
