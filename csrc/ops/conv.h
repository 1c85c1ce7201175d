// One view of the many spellings of a convolution.
#pragma once

#include "analysis/static_values.h"
#include "ir/builder.h"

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

// How many elements stand before and after a tensor in one dimension.
struct Margin {
  int64_t before = 0, after = 0;
};

// `margins` are those of the last dimensions.
Value* insertZeroPad(Builder& builder, Value* input, const std::vector<Margin>& margins);

// Whether the node is a 1-D convolution that is one matrix product with the windows of its input.
bool canBeProduct(Node* node, StaticValues& statics);

}  // namespace jitquant
