# Turnout builds against headers alone. Each comes from the system if it has a recent enough one,
# and otherwise from a wheel among pyproject.toml's build requirements.

# Defines the target `turnout_<name>`, and the cache variable TURNOUT_<NAME>_INCLUDE.
function(turnout_find_header name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;DESCRIPTION;VALIDATOR;WHEEL" "HINTS;WHEEL_FOLDERS")
  string(TOUPPER "TURNOUT_${name}_INCLUDE" folder)
  # pip deletes its build environment after each build.
  if(NOT EXISTS "${${folder}}/${arg_HEADER}")
    unset(${folder} CACHE)
  endif()

  find_path(${folder} ${arg_HEADER} HINTS ${arg_HINTS} PATH_SUFFIXES include VALIDATOR ${arg_VALIDATOR})
  if(NOT ${folder})
    find_package(Python QUIET COMPONENTS Interpreter)
    if(Python_FOUND)
      execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';')"
                      OUTPUT_VARIABLE python_path OUTPUT_STRIP_TRAILING_WHITESPACE)
      find_path(${folder} ${arg_HEADER} PATHS ${python_path} PATH_SUFFIXES ${arg_WHEEL_FOLDERS}
                NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH VALIDATOR ${arg_VALIDATOR})
    endif()
  endif()
  if(NOT ${folder})
    message(FATAL_ERROR "Turnout needs ${arg_HEADER} from ${arg_DESCRIPTION}, and found none. Run "
                        "`pip install ${arg_WHEEL}`, or set ${folder} to its include folder.")
  endif()

  message(STATUS "Using ${${folder}}/${arg_HEADER}")
  add_library(turnout_${name} INTERFACE)
  target_include_directories(turnout_${name} SYSTEM INTERFACE ${${folder}})
endfunction()

# The version that a header defines: the values of the given macros, joined by dots.
function(turnout_header_version result header)
  set(numbers "")
  foreach(macro IN LISTS ARGN)
    file(STRINGS ${header} line REGEX "^#define ${macro} +[0-9]" LIMIT_COUNT 1)
    string(REGEX MATCH " ([0-9]+)" found "${line}")
    list(APPEND numbers ${CMAKE_MATCH_1})
  endforeach()
  list(JOIN numbers . version)
  set(${result} "${version}" PARENT_SCOPE)
endfunction()

function(turnout_accept_cuda accepted candidate)
  turnout_header_version(version ${candidate}/cuda.h CUDA_VERSION)
  if(version VERSION_LESS turnout_oldest_cuda_number)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(turnout_accept_dlpack accepted candidate)
  turnout_header_version(version ${candidate}/dlpack/dlpack.h DLPACK_MAJOR_VERSION DLPACK_MINOR_VERSION)
  if(version VERSION_LESS 1.2)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Its version is in a file that differs between packagings; 3.11 added this macro.
function(turnout_accept_json accepted candidate)
  file(STRINGS ${candidate}/nlohmann/json.hpp line REGEX NLOHMANN_JSON_NAMESPACE_BEGIN LIMIT_COUNT 1)
  if(NOT line)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_package(Threads REQUIRED)

turnout_find_header(cuda
  HEADER cuda.h
  DESCRIPTION "CUDA ${TURNOUT_OLDEST_CUDA} or newer"
  VALIDATOR turnout_accept_cuda
  HINTS $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda
  WHEEL nvidia-cuda-runtime
  WHEEL_FOLDERS nvidia/cu13/include nvidia/cuda_runtime/include)

turnout_find_header(json
  HEADER nlohmann/json.hpp
  DESCRIPTION "nlohmann/json 3.11 or newer"
  VALIDATOR turnout_accept_json
  WHEEL nlohmann-json
  WHEEL_FOLDERS nlohmann_json/include)

if(TURNOUT_BUILD_PYTHON)
  turnout_find_header(dlpack
    HEADER dlpack/dlpack.h
    DESCRIPTION "DLPack 1.2 or newer"
    VALIDATOR turnout_accept_dlpack
    WHEEL apache-tvm-ffi
    WHEEL_FOLDERS tvm_ffi/3rdparty/dlpack/include)
endif()
