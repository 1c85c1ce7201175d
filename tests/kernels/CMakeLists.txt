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

# Many CPUs have AVX-512 VNNI but not AVX-VNNI. They can run that path with its dot product encoded their way.
if(TARGET jitquant_path_avx2_vnni)
  jitquant_path(jitquant_kernel_tests avx2_vnni_evex
    $<TARGET_PROPERTY:jitquant_path_avx2_vnni,COMPILE_OPTIONS> -DJITQUANT_DOT_ENCODING="evex")
endif()
