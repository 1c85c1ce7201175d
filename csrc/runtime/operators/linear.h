#pragma once

#include "runtime/operators/image.h"

namespace jitquant::runtime {

// Checks the sizes of a linear layer's packed weight, whose dtype tells its type.
Weights linearWeights(const Tensor& weight, const Tensor& channels, int64_t width);

// `affine` is [2, width]: gains, then offsets.
Normalization normalizationOf(Norm kind, const OptionalTensor& affine, float epsilon, int64_t width);

struct Linear {
  ImageShape outputShape(const ImageShape& input) const;
  Launch<LinearParams> prepare(const Image& input, const Epilogue& epilogue, const Cpu& cpu) const;

  Weights weights;
  QParams qparams = {};  // see LinearParams
  Normalization norm = {};
};

}  // namespace jitquant::runtime
