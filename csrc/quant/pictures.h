// A picture, a depth map or a waveform shows bands or hiss if it has only 256 levels.
#pragma once

#include "analysis/static_values.h"

namespace jitquant {

// The convolutions that turn features into a result of the graph with a few channels, and those that filter
// that result further.
std::unordered_set<Node*> lastConvsOfPictures(Graph& graph, StaticValues& statics);

}  // namespace jitquant
