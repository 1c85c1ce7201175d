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

  const Geometry& geometry() const { return parameters_.geometry; }
  ImageShape outputShape(const ImageShape& input) const;
  // A transposed convolution has a launch for each phase. The input is NHWC.
  ConvParams paramsFor(const InputRows& input, int64_t images, const Extents& extents,
                       const Epilogue& epilogue, int64_t phase = 0) const;
  Launch<ConvParams> prepare(ConvParams params, const Cpu& cpu) const;
  void run(const Image& input, const Epilogue& epilogue, const Cpu& cpu) const;

 private:
  Parameters parameters_;
  std::vector<uint8_t> zeros_;
};

// These check an op's arguments.
Conv::Parameters convParameters(const Geometry& geometry, const Tensor& weight, const Tensor& channels,
                                const OptionalTensor& inputQParams);
// With qparams, a float input is quantized first.
Image convInput(Context& context, const Geometry& geometry, Operand input, bool isQuantized);

}  // namespace jitquant::runtime
