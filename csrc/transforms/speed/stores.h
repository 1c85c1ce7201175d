// Values that a method puts into an attribute, a list or a dict, and reads back.
#pragma once

#include "analysis/static_values.h"

namespace jitquant {

// The place that a node reads or assigns, in whichever object. An attribute's is "." and its name. An
// element's is "[" and its key, or just "[" if that may be any.
std::optional<std::string> slotOf(Node* node);

// Whether the node runs code that the graph does not show.
bool isOpaqueCall(const Node* node);

// Readers take such a value from where it was made, so that passes see through the store. Two arms that both
// end by assigning an attribute do so after their `if`.
//
//   self.k = cat([self.k, k]); y = f(self.k)      becomes      t = cat([self.k, k]); self.k = t; y = f(t)
void forwardStores(Graph& graph, StaticValues& statics);

}  // namespace jitquant
