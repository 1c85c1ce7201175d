# What a device runs: it links libtorch alone.
add_executable(quantize_on_device quantize_on_device.cpp)
target_link_libraries(quantize_on_device PRIVATE jitquant::libtorch)
jitquant_compile_options(quantize_on_device)

add_executable(quantize_file quantize_file.cpp)
target_link_libraries(quantize_file PRIVATE jitquant::core)
jitquant_compile_options(quantize_file)

# What a server runs for a native file.
add_executable(serve_native serve_native.cpp)
target_link_libraries(serve_native PRIVATE jitquant::libtorch jitquant::runtime)
jitquant_compile_options(serve_native)
