// One view of the many spellings of a convolution.
#pragma once

#include "ir/builder.h"
#include "ir/static_values.h"

namespace jitquant {

struct Conv {
  int64_t dims = 0;
  bool transposed = false;
  bool batched = false;  // this spelling refuses an input without a batch dimension
  std::vector<int64_t> window, stride, padding, dilation, outputPadding;
  std::string paddingMode;  // "same" or "valid" in place of `padding`
  int64_t groups = 1, inputChannels = 0, outputChannels = 0;

  bool isDepthwise() const { return groups > 1 && groups == inputChannels; }
  int64_t fanIn() const { return inputChannels / groups * c10::multiply_integers(window); }
};

// Empty unless the node is a convolution whose weight and geometry are static.
std::optional<Conv> convOf(Node* node, StaticValues& statics);

// Inserts a forward convolution with this geometry, and the weight and bias of `like`.
Value* insertConv(Builder& builder, Value* input, Node* like, const Conv& conv);

// Whether the node is a 1-D convolution that is one matrix product with the windows of its input.
bool canBeProduct(Node* node, StaticValues& statics);

// Whether FBGEMM has a kernel made for this shape. Other grouped shapes run slower than in float.
bool hasFastKernel(const Conv& conv);

}  // namespace jitquant
