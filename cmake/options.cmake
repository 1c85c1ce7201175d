# How every target is compiled.
include_guard(GLOBAL)

option(JITQUANT_WERROR "Treat warnings as errors" OFF)
option(JITQUANT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

# Without this sloppiness, ccache passes over whatever uses a precompiled header.
find_program(JITQUANT_CCACHE ccache)
if(JITQUANT_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # From the checkout's root, so that the runtime's kernels are compiled once for all build folders.
  cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH checkout)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_SLOPPINESS=pch_defines,time_macros
      "CCACHE_BASEDIR=${checkout}" ${JITQUANT_CCACHE})
endif()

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
