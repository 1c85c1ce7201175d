# Programs that serve native files, built as a user's would be: against an installed runtime.
cmake_minimum_required(VERSION 3.22)
project(hosts LANGUAGES C CXX)

include(../../../cmake/libtorch.cmake)
add_executable(unmodified unmodified.cpp)
target_link_libraries(unmodified PRIVATE jitquant::libtorch)

find_package(jitquant_runtime REQUIRED)
add_executable(linked linked.c)
target_link_libraries(linked PRIVATE jitquant::runtime)
# As a plain -ljitquant_runtime is on most systems: only the call keeps the library.
set_target_properties(jitquant::runtime PROPERTIES INTERFACE_LINK_OPTIONS "")
target_link_options(linked PRIVATE LINKER:--as-needed "LINKER:-rpath-link,${JITQUANT_TORCH_DIR}/lib")
