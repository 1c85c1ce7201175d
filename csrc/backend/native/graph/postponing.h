#pragma once

#include "backend/native/graph/graph.h"

namespace jitquant::native {

// The nodes between `first` and `last`, in program order, that must move behind `last` if `values` are to be
// made there: their readers, and the nodes that would then pass a read or a write of the same state. A node
// for which `isExempt` holds does not count as a reader.
std::vector<Node*> nodesToPostpone(Node* first, Node* last, std::unordered_set<Value*> values,
                                   const std::function<bool(Node*)>& isExempt, NativeGraph& graph);

}  // namespace jitquant::native
