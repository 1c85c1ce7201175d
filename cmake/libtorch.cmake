# Defines jitquant::libtorch. find_package(Torch) is avoided: with a CUDA wheel it demands a CUDA toolkit.
include_guard(GLOBAL)

set(JITQUANT_TORCH_DIR "" CACHE PATH "A libtorch folder, or the folder of the Python package torch")
if(NOT JITQUANT_TORCH_DIR AND CMAKE_CROSSCOMPILING)
  message(FATAL_ERROR "To cross-compile, set JITQUANT_TORCH_DIR to a libtorch for ${CMAKE_SYSTEM_PROCESSOR}")
elseif(NOT JITQUANT_TORCH_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE JITQUANT_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${JITQUANT_TORCH_DIR}/include/torch/csrc/jit/ir/ir.h")
  message(FATAL_ERROR "libtorch was not found: install torch, or set JITQUANT_TORCH_DIR")
endif()

function(jitquant_torch_library variable name)
  set(${variable}
      "${JITQUANT_TORCH_DIR}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}${name}${CMAKE_SHARED_LIBRARY_SUFFIX}"
      PARENT_SCOPE)
endfunction()
jitquant_torch_library(torch_cpu_library torch_cpu)
jitquant_torch_library(c10_library c10)

# The header moved in torch 2.10.
file(GLOB version_headers "${JITQUANT_TORCH_DIR}/include/torch/headeronly/version.h"
     "${JITQUANT_TORCH_DIR}/include/torch/csrc/api/include/torch/version.h")
set(version_parts "")
foreach(header ${version_headers})
  file(STRINGS "${header}" lines REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
  list(APPEND version_parts ${numbers})
endforeach()
list(JOIN version_parts . version)
set(JITQUANT_TORCH_VERSION ${version} CACHE INTERNAL "")

add_library(jitquant_libtorch INTERFACE)
add_library(jitquant::libtorch ALIAS jitquant_libtorch)
target_include_directories(jitquant_libtorch SYSTEM INTERFACE "${JITQUANT_TORCH_DIR}/include"
                           "${JITQUANT_TORCH_DIR}/include/torch/csrc/api/include")
target_link_libraries(jitquant_libtorch INTERFACE "${torch_cpu_library}" "${c10_library}")
target_compile_features(jitquant_libtorch INTERFACE cxx_std_20)

# pip's torch up to 2.6, and the libtorch archives without "cxx11-abi" in their name, use libstdc++'s old ABI.
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  file(STRINGS "${c10_library}" tagged_symbols REGEX "^_ZN3c10.*cxx11" LIMIT_COUNT 1)
  if(NOT tagged_symbols)
    target_compile_definitions(jitquant_libtorch INTERFACE _GLIBCXX_USE_CXX11_ABI=0)
  endif()
endif()
