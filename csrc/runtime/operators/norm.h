#pragma once

#include "runtime/operators/image.h"

namespace jitquant::runtime {

// LayerNorm or RMSNorm over the channels.
struct ChannelNorm {
  static ImageShape outputShape(const ImageShape& input) { return input; }
  Launch<NormParams> prepare(const Image& input, const Epilogue& epilogue, const Cpu& cpu) const;

  Normalization norm;
};

// A group or instance norm of one NHWC input that is not empty, whose statistics the constructor finds.
class GroupNorm {
 public:
  GroupNorm(const Image& input, int64_t groups, const Normalization& norm, const Cpu& cpu);

  static ImageShape outputShape(const ImageShape& input) { return input; }
  Launch<ElementwiseParams> prepare(const Image& input, const Epilogue& epilogue, const Cpu& cpu) const;

 private:
  std::vector<float> affines_;  // for each image, the scale of each channel and then its bias
};

}  // namespace jitquant::runtime
