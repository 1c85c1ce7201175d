#include "runtime/ops/ops.h"
#include "runtime/packing.h"
#include "runtime/resampling.h"

namespace jitquant::runtime::ops {
namespace {

void checkImageRank(const Tensor& input, int64_t dims, bool needsBatch) {
  const int64_t rank = input.dim();
  if (rank == dims + 2 || (rank == dims + 1 && !needsBatch)) return;
  refuse("expected an input with ", dims + 2, " dimensions",
         needsBatch ? "" : ", or one fewer if it has no batch", ", but its sizes are ",
         Shown{sizesOf(input)});
}

template <typename TapsOf>
Tensor resample(const Image& image, Resampling kind, const Ending& ending, const TapsOf& tapsOf) {
  const ImageShape& shape = image.shape;
  check(shape.channels > 0 && shape.pixels() > 0,
        "the input can be empty only in its batch dimension, but its sizes are ", Shown{shape.sizes});
  const auto axisOf = [&](int64_t axis) {
    const int64_t own = axis - (kAxes - shape.dims);
    return own < 0 ? AxisTaps::resize(Resampling::Nearest, 1, 1) : tapsOf(own, shape.extents[axis]);
  };
  const std::array axes{axisOf(0), axisOf(1), axisOf(2)};
  ResampleJob job{image.source,
                  shape.images,
                  shape.channels,
                  {axes[0].taps(), axes[1].taps(), axes[2].taps()},
                  kind == Resampling::Max || (kind == Resampling::Nearest && image.grid),
                  {}};
  return produce(shape.with(shape.channels, {job.axes[0].outputs, job.axes[1].outputs, job.axes[2].outputs}),
                 ending, [&](const Epilogue& epilogue) {
                   job.epilogue = epilogue;
                   kernels().resample(job, torchThreads());
                 });
}

// The epilogue of a part that starts at `channel`.
Epilogue fromChannel(Epilogue epilogue, int64_t channel) {
  const auto skip = [&](ChannelGrid& grid) {
    if (!grid.scales) return channel * static_cast<int64_t>(sizeof(float));
    grid = {grid.scales + channel, grid.zeroPoints + channel};
    return channel;
  };
  Target& target = epilogue.target;
  target.data = static_cast<uint8_t*>(target.data) + skip(target.grid) * std::max<int64_t>(target.plane, 1);
  if (epilogue.other.data)
    epilogue.other.data = static_cast<const uint8_t*>(epilogue.other.data) + skip(epilogue.other.grid);
  return epilogue;
}

}  // namespace

Tensor conv(Tensor input, OptionalTensor grid, bool isRounded, Tensor weight, Tensor channels, Sizes fields,
            OptionalTensor gains, JITQUANT_EPILOGUE_PARAMETERS) {
  const Geometry geometry = Geometry::from(fields);
  check(grid || (!isRounded && !geometry.isDepthwise()), "the convolution needs a grid for its input");
  checkImageRank(input, geometry.dims, geometry.batched);
  const int64_t found = input.size(input.dim() - geometry.dims - 1);
  check(found == geometry.inputChannels, "expected an input with ", geometry.inputChannels,
        " channels, but its sizes are ", Shown{sizesOf(input)});
  const bool isFloat = !grid && weight.scalar_type() == ScalarType::Float;
  check(!gains || (!grid && !isFloat && geometry.groups == 1),
        "only a convolution that rounds each window has gains");
  const int64_t bits = isFloat ? 32 : 8;
  const int64_t bytes =
      geometry.isDepthwise()
          ? geometry.taps() * geometry.groups
          : productOf(Sizes{geometry.phases() * geometry.matrices(),
                            packedBytes(geometry.gemmN(), geometry.gemmK(), WeightType(bits))});
  const auto* packed = static_cast<const uint8_t*>(packedData(
      weight, isFloat ? ScalarType::Float : ScalarType::Char, bytes * 8 / bits, "the packed weight"));
  const float* table =
      packedFloats(channels, kChannelRows * geometry.phases() * geometry.outputChannels, "the channel table");

  const Image image(grid && !isRounded ? finish(input, {}, geometry.dims, {.outputGrid = grid}) : input, grid,
                    geometry.dims);
  const ImageShape& shape = image.shape;
  return produce(shape.with(geometry.outputChannels, outputExtents(geometry, shape.extents)),
                 JITQUANT_EPILOGUE, [&](const Epilogue& epilogue) {
                   convolve(
                       {geometry, image.source, shape.images, shape.extents, packed, table, epilogue, bits,
                        gains ? packedFloats(*gains, geometry.inputChannels, "the gains") : nullptr},
                       kernels(), torchThreads());
                 });
}

Tensor elementwise(Tensor input, OptionalTensor grid, int64_t dims, JITQUANT_EPILOGUE_PARAMETERS) {
  return finish(input, grid, dims, JITQUANT_EPILOGUE);
}

Tensor groupNorm(Tensor input, OptionalTensor grid, int64_t dims, int64_t groups, Tensor affine,
                 double epsilon, JITQUANT_EPILOGUE_PARAMETERS) {
  checkImageRank(input, dims, true);
  const Image image(input, grid, dims);
  const ImageShape& shape = image.shape;
  check(groups == 0 || (groups > 0 && shape.channels % groups == 0), shape.channels, " channels do not make ",
        groups, " groups");
  const float* gains = packedFloats(affine, 2 * shape.channels, "a norm's gains and offsets");
  const Normalization norm{Norm::Layer, static_cast<float>(epsilon), gains, gains + shape.channels};
  return produce(shape, JITQUANT_EPILOGUE, [&](const Epilogue& epilogue) {
    kernels().groupNorm({image.source, shape.images, shape.pixels(), shape.channels, groups, norm, epilogue},
                        torchThreads());
  });
}

Tensor pool(Tensor input, OptionalTensor grid, int64_t kind, Sizes windows, bool ceilMode,
            JITQUANT_EPILOGUE_PARAMETERS) {
  const auto resampling = enumOf<Resampling>(kind, "pool");
  check(resampling <= Resampling::AverageInside, "there is no pool ", kind);
  windows.insert(windows.begin(), {false, false, 1, 1, 1});
  const Geometry geometry = Geometry::from(windows);
  checkImageRank(input, geometry.dims, false);
  return resample(
      Image(input, grid, geometry.dims), resampling, JITQUANT_EPILOGUE, [&](int64_t axis, int64_t inputs) {
        return AxisTaps::pool(resampling, inputs, geometry.windows[kAxes - geometry.dims + axis], ceilMode);
      });
}

Tensor resize(Tensor input, OptionalTensor grid, int64_t dims, int64_t kind, Sizes sizes, bool areFactors,
              bool likeInterpolate, JITQUANT_EPILOGUE_PARAMETERS) {
  const auto resampling = enumOf<Resampling>(kind, "way to resize");
  check(resampling >= Resampling::Adaptive, "there is no way to resize ", kind);
  check(std::ssize(sizes) == dims, "expected ", dims, " sizes, but got ", Shown{sizes});
  // F.interpolate takes the channels of an image without a batch for one, and its first axis for channels.
  const bool keepsFirstAxis =
      likeInterpolate && resampling == Resampling::Nearest && dims > 1 && input.dim() == dims + 1;
  checkImageRank(input, dims, resampling != Resampling::Adaptive && !keepsFirstAxis);
  if (keepsFirstAxis) sizes[0] = areFactors ? 1 : input.size(1);
  return resample(Image(input, grid, dims), resampling, JITQUANT_EPILOGUE, [&](int64_t axis, int64_t inputs) {
    return AxisTaps::resize(resampling, inputs,
                            areFactors ? productOf(std::array{inputs, sizes[axis]}) : sizes[axis]);
  });
}

Tensor cat(Tensor part0, OptionalTensor part1, OptionalTensor part2, OptionalTensor part3,
           OptionalTensor part4, OptionalTensor part5, OptionalTensor part6, OptionalTensor part7,
           OptionalTensor grid, int64_t dims, int64_t dim, JITQUANT_EPILOGUE_PARAMETERS) {
  std::vector parts{part0};
  for (const OptionalTensor& part : {part1, part2, part3, part4, part5, part6, part7}) {
    if (part) parts.push_back(*part);
  }
  // The grid holds those of the uint8 parts, side by side.
  int64_t taken = 0;
  const auto gridAt = [&](size_t i) -> OptionalTensor {
    if (parts[i].scalar_type() != ScalarType::Byte || !grid) return std::nullopt;
    const int64_t first = std::exchange(taken, taken + ImageShape(sizesOf(parts[i]), dims).channels);
    check(grid->dim() == 2 && taken <= grid->size(1), "the grid has too few channels for the parts");
    return dense(torch::stable::narrow(*grid, 1, first, taken - first), ScalarType::Float, "a grid");
  };
  if (dim != -dims - 1 &&
      dim != parts[0].dim() - dims - 1) {  // as without a batch, where 1 is not the channels
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = finish(parts[i], gridAt(i), dims, {});
    std::array stack{torch::stable::detail::from(parts), torch::stable::detail::from(dim)};
    check(torch_call_dispatcher("aten::cat", "", stack.data(), TORCH_ABI_VERSION) == AOTI_TORCH_SUCCESS,
          "sizes of tensors must match except in dimension ", dim);
    return finish(torch::stable::detail::to<Tensor>(stack[0]), {}, dims, JITQUANT_EPILOGUE);
  }
  std::vector<Image> images;
  int64_t channels = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const ImageShape& shape = images.emplace_back(parts[i], gridAt(i), dims).shape;
    const ImageShape& first = images[0].shape;
    check(shape.with(first.channels, shape.extents).sizes == first.sizes,
          "sizes of tensors must match except in their channels, but got ", Shown{first.sizes}, " and ",
          Shown{shape.sizes});
    channels += shape.channels;
  }
  const ImageShape& first = images[0].shape;
  return produce(first.with(channels, first.extents), JITQUANT_EPILOGUE, [&](const Epilogue& epilogue) {
    int64_t channel = 0;
    for (const Image& image : images) {
      kernels().elementwise({image.source, 1, first.images * first.pixels(), image.shape.channels, false,
                             false, fromChannel(epilogue, channel)},
                            torchThreads());
      channel += image.shape.channels;
    }
  });
}

}  // namespace jitquant::runtime::ops
