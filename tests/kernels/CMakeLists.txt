# The tests of the runtime's kernels. They need no torch, so they also build alone, for another CPU.
cmake_minimum_required(VERSION 3.22)
project(jitquant_kernel_tests LANGUAGES C CXX)

if(PROJECT_IS_TOP_LEVEL)
  set(GOOGLETEST_SOURCE /usr/src/googletest CACHE PATH "The source of GoogleTest")
  option(BUILD_GMOCK "" OFF)
  option(JITQUANT_KERNELS_ONLY "" ON)
  add_subdirectory(${GOOGLETEST_SOURCE} googletest)
  add_subdirectory(../../csrc/runtime runtime)
else()
  find_package(GTest REQUIRED)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(jitquant_kernel_tests ${sources})
target_link_libraries(jitquant_kernel_tests PRIVATE jitquant_kernels GTest::gtest_main)
jitquant_runtime_options(jitquant_kernel_tests)
set_target_properties(jitquant_kernel_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# Many CPUs have AVX-512 VNNI but not AVX-VNNI. They can run those kernels with their dot product encoded their way.
if(TARGET jitquant_isa_avx2_vnni)
  jitquant_isa(jitquant_kernel_tests avx2_vnni_evex
    $<TARGET_PROPERTY:jitquant_isa_avx2_vnni,COMPILE_OPTIONS> -DJITQUANT_DOT_ENCODING="evex")
  # They also run the AMX microkernel on a software model of its instructions, whose accesses ASan sees.
  jitquant_isa(jitquant_kernel_tests amx_model_base $<TARGET_PROPERTY:jitquant_isa_avx512,COMPILE_OPTIONS> -mavx512vnni
    -DJITQUANT_AMX_KERNELS=amx_model -DJITQUANT_AMX_MODEL="${CMAKE_CURRENT_SOURCE_DIR}/amx_model.h")
endif()
