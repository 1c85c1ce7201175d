#include "runtime/ops/results.h"

namespace jitquant::runtime {
namespace {

bool liesChannelsLast(const Tensor& tensor, const ImageShape& shape) {
  if (shape.dims == 0) return tensor.is_contiguous();
  const Sizes wanted = shape.channelsLastStrides();
  const SizesView strides = stridesOf(tensor);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (shape.sizes[i] > 1 && strides[i] != wanted[i]) return false;
  }
  return true;
}

bool hasSizes(const Tensor& tensor, const Sizes& sizes) {
  return std::ranges::equal(sizesOf(tensor), sizes);
}

bool isGateOf(const Tensor& gate, const ImageShape& shape) {
  return hasSizes(gate, shape.with(shape.channels, {1, 1, 1}).sizes);
}

// The other operand must need no broadcasting that `run` cannot do.
Tensor produceFitting(const ImageShape& shape, const Ending& ending,
                      const std::function<void(const Epilogue&)>& run) {
  Epilogue epilogue{ending.activation, ending.alpha, ending.beta, ending.combine};
  std::optional<Image> other;
  if (ending.combine != Combine::None)
    epilogue.other = other.emplace(*ending.other, ending.otherGrid, shape.dims).source;
  const bool isPlanar = ending.planar && !ending.outputGrid && shape.dims > 0;
  const Tensor result =
      allocate(shape.sizes, isPlanar ? contiguousStrides(shape.sizes) : shape.channelsLastStrides(),
               ending.outputGrid ? ScalarType::Byte : ScalarType::Float);
  epilogue.target = {result.mutable_data_ptr(), shape.channels, gridOf(ending.outputGrid, shape.channels),
                     isPlanar ? shape.pixels() : 0};
  if (result.numel() > 0) run(epilogue);
  return result;
}

// The operand in floats, with all of the elements that broadcasting gives it.
Tensor expanded(const Tensor& tensor, const OptionalTensor& grid, const ImageShape& shape) {
  if (!grid && tensor.dim() > 0) checkDtype(tensor, ScalarType::Float, "an operand");
  Tensor result = allocate(shape.sizes, shape.channelsLastStrides(), ScalarType::Float);
  return torch::stable::copy_(result, grid ? finish(tensor, grid, shape.dims, {}) : tensor);
}

void checkOther(const Ending& ending) {
  check(ending.combine == Combine::None || ending.other, "the operand to combine with is missing");
}

}  // namespace

ImageShape::ImageShape(SizesView all, int64_t spatialDims)
    : sizes(all.begin(), all.end()), dims(spatialDims) {
  check(dims >= 0 && dims <= kAxes, "a tensor cannot have ", dims, " dimensions after its channels");
  check(std::ssize(all) > dims, "expected a tensor with at least ", dims + 1,
        " dimensions, but its sizes are ", Shown{all});
  images = productOf(all.first(all.size() - dims - 1));
  channels = all[all.size() - dims - 1];
  std::ranges::copy(all.last(dims), extents.end() - dims);
}

ImageShape ImageShape::with(int64_t otherChannels, const Extents& otherExtents) const {
  ImageShape shape = *this;
  shape.sizes.end()[-dims - 1] = shape.channels = otherChannels;
  shape.extents = otherExtents;
  std::copy(otherExtents.end() - dims, otherExtents.end(), shape.sizes.end() - dims);
  return shape;
}

Sizes ImageShape::channelsLastStrides() const {
  Sizes order = sizes;
  std::rotate(order.end() - dims - 1, order.end() - dims, order.end());
  Sizes strides = contiguousStrides(order);
  std::rotate(strides.end() - dims - 1, strides.end() - 1, strides.end());
  return strides;
}

Image::Image(const Tensor& given, const OptionalTensor& grid, int64_t dims)
    : shape(sizesOf(given), dims), tensor(given), grid(grid) {
  const ScalarType dtype = grid ? ScalarType::Byte : ScalarType::Float;
  checkDtype(given, dtype, "the input");
  if (!liesChannelsLast(given, shape)) {
    const bool isPlanar = !grid && given.is_contiguous();
    tensor =
        isPlanar ? finish(given, {}, dims, {}) : allocate(shape.sizes, shape.channelsLastStrides(), dtype);
    if (!isPlanar) torch::stable::copy_(tensor, given);
  }
  source = {tensor.const_data_ptr(), shape.channels, gridOf(grid, shape.channels)};
}

Tensor produce(const ImageShape& shape, const Ending& ending,
               const std::function<void(const Epilogue&)>& run) {
  checkOther(ending);
  if (ending.combine == Combine::None || hasSizes(*ending.other, shape.sizes))
    return produceFitting(shape, ending, run);
  return finish(produceFitting(shape, {}, run), {}, shape.dims, ending);
}

Tensor finish(const Tensor& input, const OptionalTensor& grid, int64_t dims, const Ending& ending) {
  checkOther(ending);
  const ImageShape shape(sizesOf(input), dims);
  const bool fits = ending.combine == Combine::None || hasSizes(*ending.other, shape.sizes);
  if (!fits && !isGateOf(*ending.other, shape)) {
    Sizes sizes = shape.sizes;
    broadcast(sizes, sizesOf(*ending.other));
    const ImageShape whole(sizes, dims);
    const bool commutes = ending.combine == Combine::AddBefore || ending.activation == Activation::None;
    Ending same = ending;
    if (commutes && hasSizes(*ending.other, sizes) && isGateOf(input, whole)) {
      std::tie(same.other, same.otherGrid) = std::pair(input, grid);
      return finish(*ending.other, ending.otherGrid, dims, same);
    }
    same.other = expanded(*ending.other, ending.otherGrid, whole);
    same.otherGrid.reset();
    return sizes == shape.sizes ? finish(input, grid, dims, same)
                                : finish(expanded(input, grid, whole), {}, dims, same);
  }

  const bool isPlanar = !grid && input.is_contiguous() && !liesChannelsLast(input, shape);
  if (isPlanar) checkDtype(input, ScalarType::Float, "the input");
  const auto image = isPlanar ? std::nullopt : std::optional<Image>(std::in_place, input, grid, dims);
  return produceFitting(shape, ending, [&](const Epilogue& epilogue) {
    ElementwiseJob job{image ? image->source : Source{input.const_data_ptr()},
                       shape.images,
                       shape.pixels(),
                       shape.channels,
                       isPlanar,
                       !fits,
                       epilogue};
    if (fits && !isPlanar) job.pixels *= std::exchange(job.images, 1);
    kernels().elementwise(job, torchThreads());
  });
}

}  // namespace jitquant::runtime
