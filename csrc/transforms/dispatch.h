// Rewrites of calls that make their target plain.
#pragma once

#include "analysis/static_values.h"

namespace jitquant {

// Whether the receiver of a CallMethod is chosen at run time from known submodules.
bool canDispatch(Node* call, StaticValues& statics);

//   m = self.layers[i]; m(x)      becomes      self.layers[0](x) if i == 0 else self.layers[1](x)
void dispatch(Node* call, StaticValues& statics);

// Older files call F.linear as a function, whose body spells it with addmm and matmul.
void replaceByLinear(Node* call);

}  // namespace jitquant
