# Links `target` so that it exports what cmake/<map>.map names, and always calls its own functions:
# another copy of Turnout in the process cannot replace them. It stays loaded, as its threads may run.
function(turnout_export_only target map)
  set(script ${PROJECT_SOURCE_DIR}/cmake/${map}.map)
  target_link_options(${target} PRIVATE LINKER:--version-script=${script} LINKER:-Bsymbolic
                      LINKER:-z,nodelete)
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${script})
endfunction()

# NCCL's C interface. It has NCCL's own soname, so once it is loaded the loader looks for no other.
file(GLOB nccl_sources CONFIGURE_DEPENDS src/nccl/*.cpp)
add_library(turnout_nccl SHARED ${nccl_sources})
add_library(turnout::nccl ALIAS turnout_nccl)
set_target_properties(turnout_nccl PROPERTIES EXPORT_NAME nccl OUTPUT_NAME nccl SUFFIX .so.2)
target_include_directories(turnout_nccl PRIVATE src
                           INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include/turnout/nccl>)
target_compile_options(turnout_nccl PRIVATE -Wall -Wextra)
target_link_libraries(turnout_nccl PRIVATE turnout_comm)
turnout_export_only(turnout_nccl nccl)
turnout_join_folders(turnout_nccl)

if(TURNOUT_BUILD_PYTHON)
  # The whole library once more, from the same objects. The Python module and the programs that are
  # built against a wheel share it.
  file(GENERATE OUTPUT no_source.cpp CONTENT "")
  add_library(turnout_shared SHARED ${PROJECT_BINARY_DIR}/no_source.cpp)
  set_target_properties(turnout_shared PROPERTIES EXPORT_NAME turnout OUTPUT_NAME turnout)
  target_compile_features(turnout_shared PUBLIC cxx_std_20)
  target_include_directories(turnout_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(turnout_shared PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,turnout>)
  turnout_export_only(turnout_shared turnout)

  add_library(turnout_shared_comm INTERFACE)
  set_target_properties(turnout_shared_comm PROPERTIES EXPORT_NAME comm)
  target_link_libraries(turnout_shared_comm INTERFACE turnout_shared)
endif()
