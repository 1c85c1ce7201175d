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

# Everything but the binding.
file(GLOB operator_sources CONFIGURE_DEPENDS operators/*.cpp)
add_library(jitquant_kernels STATIC isa.cpp packing.cpp ${operator_sources})
jitquant_runtime_options(jitquant_kernels)
set_target_properties(jitquant_kernels PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# These have loops that the compiler is to vectorize.
set_source_files_properties(packing.cpp operators/copy.cpp operators/norm.cpp
                            PROPERTIES COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3>)

# Adds the kernels for one ISA to `target`; the other arguments are its compiler flags. isa.cpp lists the
# runtime's names.
function(jitquant_isa target name)
  add_library(jitquant_isa_${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels/table.cpp)
  jitquant_runtime_options(jitquant_isa_${name})
  target_compile_definitions(jitquant_isa_${name} PRIVATE JITQUANT_KERNELS=${name})
  target_compile_options(jitquant_isa_${name} PRIVATE ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:jitquant_isa_${name}>)
endfunction()

jitquant_isa(jitquant_kernels portable -DJITQUANT_PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  jitquant_isa(jitquant_kernels avx2 ${avx2})
  jitquant_isa(jitquant_kernels avx2_vnni ${avx2} -mavxvnni)
  jitquant_isa(jitquant_kernels avx512 ${avx512})
  jitquant_isa(jitquant_kernels avx512_vnni ${avx512} -mavx512vnni -DJITQUANT_AMX_KERNELS=amx)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  jitquant_isa(jitquant_kernels neon -march=armv8-a)
  jitquant_isa(jitquant_kernels neon_dot -march=armv8.2-a+dotprod)
  # g++ would move all loads of a loop to its start, and then lack registers for the accumulators.
  jitquant_isa(jitquant_kernels neon_i8mm -march=armv8.2-a+dotprod+i8mm $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

if(NOT JITQUANT_KERNELS_ONLY)
  add_subdirectory(binding)
endif()
