# Compiles each folder of a target as one unit. Most of a file's time goes into the standard
# headers and their templates, so this is about three times as fast.
function(turnout_join_folders target)
  if(NOT TURNOUT_UNITY)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # GCC takes an included source for a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  # Each of these enables an instruction set of its own.
  list(FILTER sources EXCLUDE REGEX /cpu/vector/)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    if(group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()
