#pragma once

#include "runtime/geometry.h"
#include "runtime/operators/image.h"

namespace jitquant::runtime {

// Refuses an input that is too small.
Extents outputExtents(const Geometry& geometry, const Extents& input);

// From torch's layout to [phase][matrix][output][tap][input].
void arrangeWeight(const Geometry& geometry, const float* weight, float* matrices);

class Conv {
 public:
  struct Parameters {
    Geometry geometry;
    const uint8_t* packed;
    const float* channels;
    WeightType type = WeightType::Int8;
    bool takesFloats = false;
    QParams qparams = {};          // of the input, if it is quantized
    const float* gains = nullptr;  // see ConvParams
    PaddingMode paddingMode = PaddingMode::Zeros;
  };

  explicit Conv(const Parameters& parameters);

  ImageShape outputShape(const ImageShape& input) const;
  // A transposed convolution has a launch for each phase. The input is NHWC.
  Launch<ConvParams> prepare(const Image& input, const Epilogue& epilogue, const Cpu& cpu,
                             int64_t phase = 0) const;
  void run(const Image& input, const Epilogue& epilogue, const Cpu& cpu) const;

 private:
  Parameters parameters_;
  std::vector<uint8_t> zeros_;
};

}  // namespace jitquant::runtime
