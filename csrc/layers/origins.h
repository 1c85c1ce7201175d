// Which part of the model each op works for, so that a profile can use the model's own names.
//
// While a graph is lowered, a node's scope says so, and new nodes inherit it. A save loses scopes and keeps
// the order of the ops, so a result stores the origins of each kind of op in that order.
#pragma once

#include "layers/layer.h"

namespace jitquant {

constexpr const char* kOrigins = "_jitquant_origins";

struct Origin {
  std::string name;                 // of its first layer, or else of its module
  std::vector<std::string> layers;  // those whose work it does
  std::string notFused;             // why a backend left this op alone
};

// Whether the node computes a tensor. Other nodes only handle sizes, containers and control flow.
bool computesTensor(Node* node);

// The node, and those that are built in its place, do the work of these layers.
void markWorkOf(Node* node, const std::vector<const Layer*>& layers);

void markNotFused(Node* node, const std::string& note);

// The value of a result's attribute `kOrigins`. It must be taken before assembly, which drops scopes.
IValue recordOrigins(const Program& program, const Layers& layers);
void storeOrigins(Module& result, const IValue& record);

// For the nodes of a method without calls that compute tensors: the stored origins if `root` has them, and
// else those that the nodes' scopes show.
std::vector<std::pair<Node*, Origin>> originsIn(const Method& method, const Module& root);

}  // namespace jitquant
