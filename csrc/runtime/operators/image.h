// Tensors with a channel dimension, as the kernels read them. The rows of a linear layer are images too, with
// no dimension after the channels.
#pragma once

#include "runtime/operators/context.h"

namespace jitquant::runtime {

using Extents = std::array<int64_t, kAxes>;

// Sizes of the form [..., channels, then `dims` more].
struct ImageShape {
  ImageShape(SizesView sizes, int64_t dims);

  int64_t channelDim() const { return std::ssize(sizes) - dims - 1; }
  int64_t pixels() const { return extents[0] * extents[1] * extents[2]; }
  int64_t rows() const { return images * pixels(); }
  ImageShape with(int64_t otherChannels, const Extents& otherExtents) const;
  // NHWC, with `pixelStride` elements from one pixel to the next.
  Sizes nhwcStrides(int64_t pixelStride) const;

  Sizes sizes;
  int64_t dims, images, channels;
  Extents extents{1, 1, 1};
};

// A tensor of floats, or of uint8 values with their qparams.
struct Operand {
  Tensor tensor;
  OptionalTensor qparams = {};
};

struct Image {
  ImageShape shape;
  InputRows rows;
};

void checkImageRank(const Tensor& input, int64_t dims, bool needsBatch);

// The operand where it lies, broadcast to `shape`. A float one must have been through `asFloats`.
InputRows rowsOf(Context& context, const Operand& operand, const ImageShape& shape);

// What a kernel needs of its input's layout.
enum class Needs { Any, AdjoiningChannels, Nhwc };

// Checks the dtype, and copies the operand if it lies otherwise.
Image imageOf(Context& context, Operand operand, int64_t dims, Needs needs);

}  // namespace jitquant::runtime
