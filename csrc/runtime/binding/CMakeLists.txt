# The shared library: the kernels, and the binding that fits the release of torch.
include(GNUInstallDirs)
include(${CMAKE_CURRENT_LIST_DIR}/../../../cmake/libtorch.cmake)
option(JITQUANT_STATIC_LIBSTDCXX "Link libstdc++ into the runtime, for systems that have an older one" OFF)

if(JITQUANT_TORCH_VERSION VERSION_GREATER_EQUAL 2.10)
  add_library(jitquant_binding OBJECT stable_abi.cpp)
  target_compile_definitions(jitquant_binding PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  message(STATUS "The jitquant runtime will serve torch 2.10 and later")
elseif(JITQUANT_TORCH_VERSION VERSION_GREATER_EQUAL 2.1)
  add_library(jitquant_binding OBJECT torch_library.cpp)
  message(STATUS "The jitquant runtime will serve torch ${JITQUANT_TORCH_VERSION} only")
else()
  message(FATAL_ERROR "The jitquant runtime needs torch 2.1 or later, but ${JITQUANT_TORCH_DIR} holds "
                      "torch ${JITQUANT_TORCH_VERSION}")
endif()
jitquant_runtime_options(jitquant_binding)
target_link_libraries(jitquant_binding PRIVATE jitquant::libtorch)
target_compile_definitions(jitquant_kernels PRIVATE $<TARGET_PROPERTY:jitquant_libtorch,INTERFACE_COMPILE_DEFINITIONS>)

add_library(jitquant_runtime SHARED entry.cpp)
add_library(jitquant::runtime ALIAS jitquant_runtime)
jitquant_runtime_options(jitquant_runtime)
cmake_path(SET public_headers NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../../include)
target_include_directories(jitquant_runtime PUBLIC $<BUILD_INTERFACE:${public_headers}>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(jitquant_runtime PRIVATE jitquant_kernels)
if(JITQUANT_STATIC_LIBSTDCXX)
  # Before libtorch, which exports some of the same symbols in one release and not in another.
  target_link_libraries(jitquant_runtime PRIVATE -l:libstdc++.a)
  target_link_options(jitquant_runtime PRIVATE -static-libstdc++)
endif()
target_link_libraries(jitquant_runtime PRIVATE jitquant::libtorch)
# torch is loaded first, wherever it is installed.
set_target_properties(jitquant_runtime PROPERTIES SKIP_BUILD_RPATH ON EXPORT_NAME runtime)
if(NOT CMAKE_LIBRARY_OUTPUT_DIRECTORY)
  set_target_properties(jitquant_runtime PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # With weak references, the library still loads beside a torch that lacks those symbols, and can say which
  # torch it needs. The loader alone would name some mangled symbol.
  set(torch_symbols aoti_torch_* torch_* _Z*2at* _Z*3c10* _Z*5torch* _Z*6caffe2*)
  list(TRANSFORM torch_symbols PREPEND --weaken-symbol=)
  set_target_properties(jitquant_binding PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF)
  add_custom_command(OUTPUT weak_binding.o
                     COMMAND ${CMAKE_OBJCOPY} --wildcard ${torch_symbols} $<TARGET_OBJECTS:jitquant_binding> weak_binding.o
                     DEPENDS jitquant_binding $<TARGET_OBJECTS:jitquant_binding> VERBATIM)
  target_sources(jitquant_runtime PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/weak_binding.o)
  # Weak references do not make this library depend on libtorch. Nor does a program depend on this one, unless
  # it calls jitquant_runtime_init.
  target_link_options(jitquant_runtime PUBLIC LINKER:--no-as-needed
                      PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
else()
  target_sources(jitquant_runtime PRIVATE $<TARGET_OBJECTS:jitquant_binding>)
endif()

# The wheel takes only the first component.
install(TARGETS jitquant_runtime EXPORT jitquant_runtime COMPONENT library)
install(FILES ${public_headers}/jitquant/runtime.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/jitquant)
install(EXPORT jitquant_runtime NAMESPACE jitquant:: FILE jitquant_runtime-config.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/jitquant_runtime)
