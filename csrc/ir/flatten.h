// Turns each method into one graph without calls, whose nodes know their module paths.
//
// Branches that the module's attributes decide are resolved, as in eval mode. A call on a submodule
// that is chosen at run time becomes a branch over the candidates. `program.state` is filled in.
#pragma once

#include "ir/program.h"

namespace jitquant {

constexpr size_t kMaxNesting = 200;
constexpr size_t kMaxInlinedNodes = 2'000'000;

// With `markHelperCalls`, a call of another public method of the root leaves a mark with its arguments.
void flatten(Program& program, Warnings& warnings, bool markHelperCalls = false);

// The name of the method whose call left this mark, or empty.
std::string markedHelperCall(Node* node);

// Resolves what has become static since flatten, such as branches in an inlined snippet.
void simplify(Program& program);

}  // namespace jitquant
