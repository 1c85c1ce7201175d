cmake_minimum_required(VERSION 3.22)
project(jitquant LANGUAGES CXX)

option(JITQUANT_PYTHON "Build the Python extension" OFF)
option(JITQUANT_TESTS "Build the C++ tests and examples" OFF)

include(cmake/options.cmake)
include(cmake/libtorch.cmake)

add_subdirectory(csrc/runtime)

file(GLOB core_sources CONFIGURE_DEPENDS csrc/*/*.cpp csrc/*/*/*.cpp csrc/*/*/*/*.cpp)
list(FILTER core_sources EXCLUDE REGEX /csrc/runtime/)
add_library(jitquant_core STATIC ${core_sources})
# Most of a file's time goes into libtorch's templates, so a folder is compiled as one file. An edit then
# costs one folder. Names in unnamed namespaces must differ within it.
set_target_properties(jitquant_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source ${core_sources})
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME group)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()
# It gives the same weights on every CPU only if no product is fused with a sum. It needs nothing of libtorch.
set_source_files_properties(csrc/quant/weight_rounding.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON
                            COMPILE_OPTIONS "-ffp-contract=off;-fno-math-errno;-fno-trapping-math;$<$<NOT:$<CONFIG:Debug>>:-O3>")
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
  target_precompile_headers(_C REUSE_FROM jitquant_core)
  jitquant_compile_options(_C)
  add_dependencies(_C jitquant_runtime)
  # torch is imported first, so its libraries are loaded wherever it is installed.
  set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON DEFINE_SYMBOL "")
endif()

if(JITQUANT_TESTS)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/kernels)
  add_subdirectory(examples)
endif()
