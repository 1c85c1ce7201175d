// Inlines a method's calls and gives each node its module's path. Unlike flatten, it rewrites nothing else,
// so the ops are those that the file runs.
#pragma once

#include "ir/program.h"

namespace jitquant {

// A forked call then runs in its caller. A call through an interface stays.
void inlineCalls(Method& method);

}  // namespace jitquant
