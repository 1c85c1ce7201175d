#include "runtime/ops/ops.h"
#include "runtime/packing.h"

namespace jitquant::runtime::ops {
namespace {

Normalization normalizationOf(int64_t kind, const OptionalTensor& affine, double epsilon, int64_t width) {
  Normalization norm{enumOf<Norm>(kind, "norm"), static_cast<float>(epsilon)};
  if (!affine) return norm;
  check(affine->dim() == 2, "a norm's gains and offsets must be a matrix");
  check(affine->size(1) == width, "expected an input with ", affine->size(1),
        " features in its last dimension, but it has ", width);
  norm.gains = packedFloats(*affine, 2 * width, "a norm's gains and offsets");
  norm.offsets = norm.gains + width;
  return norm;
}

}  // namespace

Weights weightsOf(const Tensor& weight, const Tensor& channels, int64_t width) {
  check(width > 0 && width <= kMaxK, "a layer cannot have ", width, " inputs");
  const int64_t outputs = channels.numel() / kChannelRows,
                bits = weight.scalar_type() == ScalarType::Byte ? 4 : 8;
  check(outputs > 0, "the layer's channel table is empty");
  const void* packed = packedData(weight, bits == 4 ? ScalarType::Byte : ScalarType::Char,
                                  packedBytes(outputs, width, WeightType(bits)), "the packed weight");
  return {static_cast<const uint8_t*>(packed),
          bits,
          outputs,
          width,
          packedFloats(channels, kChannelRows * outputs, "the channel table"),
          outputs};
}

Tensor linear(Tensor input, OptionalTensor grid, bool isRounded, Tensor weight, Tensor channels,
              int64_t width, int64_t norm, OptionalTensor affine, double epsilon,
              JITQUANT_EPILOGUE_PARAMETERS) {
  const Weights weights = weightsOf(weight, channels, width);
  check(!isRounded || (grid && !affine && norm == 0),
        "a rounded input needs a grid, and cannot be normalized");
  check(!grid || weights.bits == 8, "4-bit weights need a range for each row");
  const SizesView sizes = sizesOf(input);
  check(!sizes.empty() && sizes.back() == width, "shapes cannot be multiplied: the input has sizes ",
        Shown{sizes}, ", and the linear layer takes ", width, " features");
  const Image rows(input, isRounded ? grid : std::nullopt, 0);
  LinearJob job{rows.source,         rows.shape.images, normalizationOf(norm, affine, epsilon, width),
                gridOf(grid, width), weights,           {}};
  return produce(rows.shape.with(weights.outputs, {1, 1, 1}), JITQUANT_EPILOGUE,
                 [&](const Epilogue& epilogue) {
                   job.epilogue = epilogue;
                   kernels().linear(job, torchThreads());
                 });
}

Tensor norm(Tensor input, int64_t norm, OptionalTensor affine, double epsilon) {
  const Image rows(input, {}, 0);
  const Normalization normalization = normalizationOf(norm, affine, epsilon, rows.shape.channels);
  const Tensor result = allocate(rows.shape.sizes);
  kernels().norm({dataOf<float>(rows.tensor), mutableDataOf<float>(result), rows.shape.images,
                  rows.shape.channels, normalization},
                 torchThreads());
  return result;
}

}  // namespace jitquant::runtime::ops
