cmake_minimum_required(VERSION 3.22)
project(jitquant LANGUAGES CXX)

option(JITQUANT_PYTHON "Build the Python extension" OFF)
option(JITQUANT_TESTS "Build the C++ tests and examples" OFF)
option(JITQUANT_WERROR "Treat warnings as errors" OFF)
option(JITQUANT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

include(cmake/libtorch.cmake)

function(jitquant_compile_options target)
  # At -O1, g++ 12 warns wrongly about the reference counts in libtorch's headers.
  target_compile_options(${target} PRIVATE -Wall -Wextra $<$<NOT:$<CONFIG:Debug>>:-O2>
                         $<$<BOOL:${JITQUANT_WERROR}>:-Werror>)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  if(JITQUANT_SANITIZE)
    # The vptr check needs type information that libtorch does not export.
    target_compile_options(${target} PRIVATE -fsanitize=address,undefined -fno-sanitize=vptr
                           -fno-sanitize-recover=all -O0 -g1)
    target_link_options(${target} PUBLIC -fsanitize=address,undefined)
  endif()
endfunction()

file(GLOB core_sources CONFIGURE_DEPENDS csrc/*/*.cpp)
add_library(jitquant_core STATIC ${core_sources})
add_library(jitquant::core ALIAS jitquant_core)
target_include_directories(jitquant_core PUBLIC csrc/include PRIVATE csrc)
target_link_libraries(jitquant_core PUBLIC jitquant::libtorch)
target_precompile_headers(jitquant_core PRIVATE csrc/precompiled.h)
jitquant_compile_options(jitquant_core)

if(JITQUANT_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  # pybind11 is the copy among torch's headers: no other can exchange Modules and Graphs with torch.
  Python_add_library(_C MODULE WITH_SOABI csrc/bindings.cpp)
  target_link_libraries(_C PRIVATE jitquant::core)
  target_include_directories(_C PRIVATE csrc)
  jitquant_compile_options(_C)
  # torch is imported first, so its libraries are loaded wherever it is installed.
  set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)
endif()

if(JITQUANT_TESTS)
  add_subdirectory(tests/cpp)
  add_subdirectory(examples)
endif()
