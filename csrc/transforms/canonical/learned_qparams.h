// Quantization-aware training leaves ops that round with the qparams that it learned. On an activation, such
// an op becomes a clamp to its range, and the qparams are noted for the layers around it. On a weight it
// stays, as a static value.
#pragma once

#include "analysis/static_values.h"
#include "layers/formats.h"

namespace jitquant {

class LearnedRanges {
 public:
  // Returns whether there were any.
  bool replaceFakeQuantization(Program& program);

  // The qparams of an activation: those of the last such op, if only exact ops came after it.
  std::optional<LearnedQParams> of(Value* value) const;

  bool empty() const { return !found_; }

 private:
  void replace(Node* node, StaticValues& statics);

  bool found_ = false;
  std::map<std::pair<const Graph*, size_t>, LearnedQParams> byValue_;
};

}  // namespace jitquant
