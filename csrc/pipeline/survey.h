// What must be known of a float module to run it, and to judge another by it.
#pragma once

#include "ir/program.h"

namespace jitquant {

// What the code shows of one tensor that a method returns.
struct OutputFacts {
  enum class Kind {
    Values,
    Logits,         // from a linear class head, or log-probabilities
    ChannelLogits,  // from a convolutional class head
    Probabilities,  // over the axis
    Odds,           // each a probability of its own, from a sigmoid
    Projection,     // from any other linear layer or convolution
  };

  std::string method;
  std::vector<std::string> position;  // the indices and keys that lead to it; "*" stands for any
  Kind kind = Kind::Values;
  int64_t axis = -1;        // of the classes
  bool isSelected = false;  // the number or the order of its rows depends on the data
};

struct Survey {
  std::optional<Module>
      ported;  // a module that runs and saves on the CPU, if this one was made for something else
  bool hasState = false;
  bool differentiates = false;  // so it cannot run without gradients
  std::vector<OutputFacts> outputs = {};
  Warnings warnings = {};
};

// `keep` is as in TunedOptions.
Survey survey(const Module& module, const std::vector<std::string>& keep);

}  // namespace jitquant
