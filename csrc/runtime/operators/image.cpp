#include "runtime/operators/image.h"

#include <algorithm>

#include "runtime/operators/copy.h"
#include "runtime/operators/pointwise.h"

namespace jitquant::runtime {

ImageShape::ImageShape(SizesView all, int64_t spatialDims) : sizes(copyOf(all)), dims(spatialDims) {
  check(dims >= 0 && dims <= kAxes, "a tensor cannot have ", dims, " dimensions after its channels");
  check(std::ssize(all) > dims, "expected a tensor with at least ", dims + 1,
        " dimensions, but its sizes are ", Shown{all});
  images = productOf(all.first(channelDim()));
  channels = all[channelDim()];
  std::ranges::copy(all.last(dims), extents.end() - dims);
}

ImageShape ImageShape::with(int64_t otherChannels, const Extents& otherExtents) const {
  ImageShape shape = *this;
  shape.sizes[channelDim()] = shape.channels = otherChannels;
  shape.extents = otherExtents;
  std::copy(otherExtents.end() - dims, otherExtents.end(), shape.sizes.end() - dims);
  return shape;
}

Sizes ImageShape::nhwcStrides(int64_t pixelStride) const {
  productOf(sizes);
  Sizes strides(sizes.size(), 1);
  for (int64_t dim = std::ssize(sizes) - 1, stride = std::max<int64_t>(pixelStride, 1); dim >= 0; --dim) {
    if (dim == channelDim()) continue;
    strides[dim] = stride;
    stride *= std::max<int64_t>(sizes[dim], 1);
  }
  return strides;
}

void checkImageRank(const Tensor& input, int64_t dims, bool needsBatch) {
  check(input.rank() == dims + 2 || (input.rank() == dims + 1 && !needsBatch), "expected an input with ",
        dims + 2, " dimensions", needsBatch ? "" : ", or one fewer if it has no batch",
        ", but its sizes are ", Shown{input.sizes});
}

InputRows rowsOf(Context& context, const Operand& operand, const ImageShape& shape) {
  const Tensor& tensor = operand.tensor;
  const int64_t rank = std::ssize(shape.sizes), channelDim = shape.channelDim();
  std::vector<Dim> dims;
  dims.reserve(rank);
  for (int64_t dim = 0; dim < rank; ++dim) {
    if (dim != channelDim) dims.push_back({shape.sizes[dim], broadcastStride(tensor, dim, rank)});
  }
  InputRows rows = stridedRows(context, tensor.data, std::move(dims),
                               shape.channels == 1 ? 1 : broadcastStride(tensor, channelDim, rank));
  if (shape.rows() == 1) rows.stride = shape.channels;
  if (!operand.qparams) return rows;
  checkDtype(tensor, DType::UInt8, "an operand with a grid");
  const int64_t channels = ImageShape(tensor.sizes, shape.dims).channels;
  check(channels == 1 || rows.channelStride > 0, "a uint8 operand cannot be expanded along its channels");
  rows.qparams = qparamsOf(operand.qparams, channels);
  return rows;
}

Image imageOf(Context& context, Operand operand, int64_t dims, Needs needs) {
  Image image{{operand.tensor.sizes, dims}, {}};
  const ImageShape& shape = image.shape;
  if (!operand.qparams) operand.tensor = asFloats(context, operand.tensor, "the input");
  image.rows = rowsOf(context, operand, shape);
  const bool fits =
      needs == Needs::Any || (image.rows.channelStride == 1 && (needs != Needs::Nhwc || !image.rows.dims));
  if (fits || operand.tensor.numel() == 0) return image;
  const Tensor copy = context.temporary(shape.sizes, shape.nhwcStrides(shape.channels), operand.tensor.dtype);
  if (operand.qparams) {
    copyElements(operand.tensor, copy);
  } else {
    Pointwise::identity().prepare(context, {&operand.tensor, 1}, copy).run(context.threads);
  }
  image.rows = {copy.data, shape.channels, image.rows.qparams};
  return image;
}

}  // namespace jitquant::runtime
