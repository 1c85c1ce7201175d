# The runtime of native files. It builds alone too: cmake -S csrc/runtime -B build-runtime
cmake_minimum_required(VERSION 3.22)
project(jitquant_runtime LANGUAGES CXX)
include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/options.cmake)
option(JITQUANT_KERNELS_ONLY "Leave out the binding, and so need no libtorch" OFF)

function(jitquant_runtime_options target)
  jitquant_compile_options(${target})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/..)
  target_compile_features(${target} PRIVATE cxx_std_20)
  # A sum that is fused in one loop and not in another would make a row's result depend on its place.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math)
endfunction()

add_library(jitquant_kernels STATIC convolution.cpp packing.cpp paths.cpp recurrence.cpp resampling.cpp)
jitquant_runtime_options(jitquant_kernels)
set_source_files_properties(packing.cpp PROPERTIES COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3>)

# Adds the kernels for one instruction set to `target`; the other arguments are its compiler flags.
# paths.cpp lists the runtime's names.
function(jitquant_path target name)
  add_library(jitquant_path_${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels/path.cpp)
  jitquant_runtime_options(jitquant_path_${name})
  target_compile_definitions(jitquant_path_${name} PRIVATE JITQUANT_KERNELS=${name})
  target_compile_options(jitquant_path_${name} PRIVATE ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:jitquant_path_${name}>)
endfunction()

jitquant_path(jitquant_kernels portable -DJITQUANT_PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  jitquant_path(jitquant_kernels avx2 ${avx2})
  jitquant_path(jitquant_kernels avx2_vnni ${avx2} -mavxvnni)
  jitquant_path(jitquant_kernels avx512 ${avx512})
  jitquant_path(jitquant_kernels avx512_vnni ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  jitquant_path(jitquant_kernels neon_dot -march=armv8.2-a+dotprod)
endif()

if(NOT JITQUANT_KERNELS_ONLY)
  include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/libtorch.cmake)
  file(GLOB op_sources CONFIGURE_DEPENDS ops/*.cpp)
  add_library(jitquant_runtime SHARED ${op_sources})
  add_library(jitquant::runtime ALIAS jitquant_runtime)
  jitquant_runtime_options(jitquant_runtime)
  target_compile_definitions(jitquant_runtime PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  target_link_libraries(jitquant_runtime PRIVATE jitquant_kernels jitquant::libtorch)
  # torch is loaded first, wherever it is installed.
  set_target_properties(jitquant_runtime PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 SKIP_BUILD_RPATH ON)
  # A program names none of its symbols, so the linker would leave it out.
  target_link_options(jitquant_runtime INTERFACE $<$<PLATFORM_ID:Linux>:LINKER:--no-as-needed>)
endif()
