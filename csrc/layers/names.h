// Names for the ops of a model that has no submodules left to name them by, as after torch.jit.freeze.
#pragma once

#include "layers/layer.h"

namespace jitquant {

// Other names that a layer answers to, each with the name that it has now.
using Aliases = std::map<std::string, std::string>;

// Whether an op stands for its whole module, as a convolution does and a sum does not.
bool standsForModule(Node* node);

// The module that owned the op's weight before freezing. Saving loses this, and then it is empty.
std::string pathBeforeFreezing(Node* node);

// What survives a save: the line of the model's source, the op, and the sizes of its weight, as in
// `resnet.py:92:conv2d:64x3x7x7`. The line is left out if the file does not have it.
std::string nameFromSource(Node* node, const std::optional<at::Tensor>& weight);

// Renames the layers of a frozen module, which findLayers can only number. Those numbered names stay valid as
// aliases, and so do the names that the layers would have after a save.
Aliases giveReadableNames(Layers& layers, const Module& root, StaticValues& statics);

Choices withCurrentNames(const Choices& choices, const Aliases& aliases);

void storeAliases(Module& bookkeeping, const Aliases& aliases);
Aliases aliasesIn(const Module& bookkeeping);

}  // namespace jitquant
