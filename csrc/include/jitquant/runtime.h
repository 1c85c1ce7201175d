// What a C or C++ program calls in the runtime of native files. It needs no header of torch's.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

// Returns null if this process can load native files, and else says why not. The library owns the string.
//
// The library registers its ops when it is loaded. A program calls this so that the linker keeps the library,
// and to learn whether it fits the torch in the process. Any thread can call it, any number of times.
__attribute__((visibility("default"))) const char* jitquant_runtime_init(void);

#ifdef __cplusplus
}
#endif
