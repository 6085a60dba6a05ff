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
target_link_libraries(turnout_python PRIVATE turnout_shared turnout_dlpack)
add_dependencies(turnout_python turnout_nccl)
target_link_options(turnout_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(turnout_python PROPERTIES
  OUTPUT_NAME _core INSTALL_RPATH $ORIGIN/lib BUILD_WITH_INSTALL_RPATH ON)
turnout_join_folders(turnout_python)

if(SKBUILD)
  set(module_folder ${CMAKE_CURRENT_BINARY_DIR})
  install(TARGETS turnout_python LIBRARY DESTINATION turnout COMPONENT python)
  install(FILES ${module_folder}/_core.pyi DESTINATION turnout COMPONENT python)
else()
  # Beside the Python sources, where PYTHONPATH=python and mypy find it.
  set(module_folder ${CMAKE_CURRENT_SOURCE_DIR}/turnout)
  set_target_properties(turnout_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${module_folder})
endif()
# As in a wheel, so that the package's folder is whole wherever it is copied.
set_target_properties(turnout_shared PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${module_folder}/lib)
set_target_properties(turnout_nccl PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${module_folder}/lib/turnout)

# Each link writes the stub. That imports the module, so the build fails if this machine cannot
# load it, as when cross-compiling.
set(write_stub ${CMAKE_CURRENT_SOURCE_DIR}/write_stub.py)
set_property(TARGET turnout_python APPEND PROPERTY LINK_DEPENDS
  ${write_stub} ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt)
add_custom_command(TARGET turnout_python POST_BUILD
  COMMAND ${Python_EXECUTABLE} ${write_stub} $<TARGET_FILE:turnout_python> ${module_folder}/_core.pyi
  BYPRODUCTS ${module_folder}/_core.pyi VERBATIM)
