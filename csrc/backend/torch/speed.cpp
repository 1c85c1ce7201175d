#include "backend/torch/speed.h"

namespace jitquant {
namespace {

// With fewer, too few products share each value that is gathered one by one.
constexpr int64_t kMinOutputsToGather = 64;

// A 1-D convolution is narrow with this many channels on either side, unless it widens them to more than
// kMaxOutputsOfNarrow, as the first layer of a large model does.
constexpr int64_t kNarrowChannels = 64, kMaxOutputsOfNarrow = 256;
// Below these lengths, the kernel's low cost for each call makes up for it: with kNarrowChannels, and with
// fewer on both sides.
constexpr int64_t kMinNarrowLength = 256, kMinVeryNarrowLength = 16;

bool allEqual(const std::vector<int64_t>& values, int64_t expected) {
  return std::ranges::all_of(values, [&](int64_t value) { return value == expected; });
}

}  // namespace

bool hasFastKernel(const Conv& conv) {
  if (conv.groups == 1 || conv.inputChannels / conv.groups >= 16) return true;
  const int64_t window = conv.window[0], stride = conv.stride[0];
  const bool regular = !conv.transposed && conv.dims == 2 && allEqual(conv.window, window) && stride <= 2 &&
                       allEqual(conv.stride, stride) && allEqual(conv.dilation, 1) &&
                       allEqual(conv.padding, window / 2);
  if (conv.isDepthwise()) {
    return regular && (window == 3 || window == 5 || window == 7) && conv.groups % 8 == 0 &&
           conv.outputChannels <= 2 * conv.inputChannels;
  }
  const auto width = static_cast<uint64_t>(conv.inputChannels / conv.groups);
  return regular && window == 3 && conv.inputChannels == conv.outputChannels && std::has_single_bit(width) &&
         conv.inputChannels % 16 == 0;
}

bool gathersTooSlowly(const Conv& conv) {
  if (conv.transposed && !allEqual(conv.stride, 1)) return true;  // most of what it gathers is zeros
  const bool oneByOne = (conv.transposed || !allEqual(conv.dilation, 1)) && !allEqual(conv.window, 1);
  return oneByOne && conv.dims < 3 && conv.outputChannels / conv.groups < kMinOutputsToGather;
}

bool isNarrowLine(const Conv& conv, int64_t outputLength) {
  const auto [fewer, more] = std::minmax(conv.inputChannels, conv.outputChannels);
  return conv.dims == 1 && fewer <= kNarrowChannels && conv.outputChannels <= kMaxOutputsOfNarrow &&
         outputLength >= (more < kNarrowChannels ? kMinVeryNarrowLength : kMinNarrowLength);
}

}  // namespace jitquant
