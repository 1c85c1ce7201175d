// Tensors with a channel dimension, and the epilogue that makes them.
#pragma once

#include <functional>

#include "runtime/convolution.h"
#include "runtime/ops/tensors.h"

// Every op with an epilogue ends in these arguments.
#define JITQUANT_EPILOGUE_SCHEMA                                                                      \
  "int activation, float alpha, float beta, int combine, Tensor? other, Tensor? other_grid, Tensor? " \
  "output_grid, bool planar"
#define JITQUANT_EPILOGUE_PARAMETERS                                                    \
  int64_t activation, double alpha, double beta, int64_t combine, OptionalTensor other, \
      OptionalTensor otherGrid, OptionalTensor outputGrid, bool planar
#define JITQUANT_EPILOGUE                                                                              \
  Ending {                                                                                             \
    enumOf<Activation>(activation, "activation"), static_cast<float>(alpha), static_cast<float>(beta), \
        enumOf<Combine>(combine, "combination"), std::move(other), std::move(otherGrid),               \
        std::move(outputGrid), planar                                                                  \
  }

namespace jitquant::runtime {

// Sizes of the form [..., channels, then `dims` more].
struct ImageShape {
  ImageShape(SizesView sizes, int64_t dims);

  int64_t pixels() const { return extents[0] * extents[1] * extents[2]; }
  ImageShape with(int64_t otherChannels, const Extents& otherExtents) const;
  Sizes channelsLastStrides() const;

  Sizes sizes;
  int64_t dims, images, channels;
  Extents extents{1, 1, 1};
};

// A tensor that lies channels last, as floats or as levels of a grid.
struct Image {
  // Copies the tensor if it lies otherwise.
  Image(const Tensor& given, const OptionalTensor& grid, int64_t dims);

  ImageShape shape;
  Tensor tensor;
  OptionalTensor grid;
  Source source;
};

struct Ending {
  Activation activation = Activation::None;
  float alpha = 0, beta = 0;
  Combine combine = Combine::None;
  OptionalTensor other = {}, otherGrid = {}, outputGrid = {};
  bool planar = false;  // float results are contiguous, and not channels last
};

// Allocates a result, and has `run` fill it through an epilogue.
Tensor produce(const ImageShape& shape, const Ending& ending,
               const std::function<void(const Epilogue&)>& run);

// The ending alone. Its other operand broadcasts as in torch.
Tensor finish(const Tensor& input, const OptionalTensor& grid, int64_t dims, const Ending& ending);

}  // namespace jitquant::runtime
