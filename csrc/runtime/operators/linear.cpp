#include "runtime/operators/linear.h"

#include "runtime/operators/epilogue.h"

namespace jitquant::runtime {

Weights linearWeights(const Tensor& weight, const Tensor& channels, int64_t width) {
  check(width > 0 && width <= kMaxK, "a layer cannot have ", width, " inputs");
  const int64_t outputs = channels.numel() / kChannelRows;
  check(outputs > 0, "the layer's channel table is empty");
  const auto [type, dtype] = weight.dtype == DType::UInt8   ? std::pair(WeightType::Int4, DType::UInt8)
                             : weight.dtype == DType::Float ? std::pair(WeightType::Float32, DType::Float)
                                                            : std::pair(WeightType::Int8, DType::Int8);
  return {packedData(weight, dtype, packedBytes(outputs, width, type) / bytesOf(dtype), "the packed weight"),
          type,
          outputs,
          width,
          packedFloats(channels, kChannelRows * outputs, "the channel table"),
          outputs,
          type == WeightType::Float32};
}

Normalization normalizationOf(Norm kind, const OptionalTensor& affine, float epsilon, int64_t width) {
  if (!affine) return {kind, epsilon};
  check(affine->rank() == 2, "a norm's gains and offsets must be a matrix");
  check(affine->size(1) == width, "expected an input with ", affine->size(1),
        " features in its last dimension, but it has ", width);
  const float* gains = packedFloats(*affine, 2 * width, "a norm's gains and offsets");
  return {kind, epsilon, gains, gains + width};
}

ImageShape Linear::outputShape(const ImageShape& input) const {
  return input.with(weights.n, input.extents);
}

Launch<LinearParams> Linear::prepare(const Image& input, const Epilogue& epilogue, const Cpu& cpu) const {
  return {cpu.kernels.linear,
          {input.rows, input.shape.rows(), norm, qparams, weights, epilogue},
          cpu.threads.count};
}

Results calls::linear(Context& context, Arguments& arguments) {
  const Tensor input = arguments.tensor();
  const OptionalTensor inputQParams = arguments.optionalTensor();
  const bool isQuantized = arguments.flag();
  const Tensor weight = arguments.tensor(), channels = arguments.tensor();
  const int64_t width = arguments.integer();
  const auto norm = arguments.choice<Norm>("norm");
  const OptionalTensor affine = arguments.optionalTensor();
  Linear op{linearWeights(weight, channels, width), qparamsOf(inputQParams, width),
            normalizationOf(norm, affine, arguments.real(), width)};
  const auto epilogue = EpilogueArguments::read(arguments);
  op.weights.takesFloats |= arguments.flag();

  check(!isQuantized || (inputQParams && !affine && norm == Norm::None),
        "a rounded input needs a grid, and cannot be normalized");
  check(op.weights.type != WeightType::Int4 || (!inputQParams && !op.weights.takesFloats),
        "4-bit weights need a range for each row");
  check(!inputQParams || !op.weights.takesFloats, "a layer that multiplies floats has no grid");
  check(input.rank() > 0 && input.size(-1) == width, "shapes cannot be multiplied: the input has sizes ",
        Shown{input.sizes}, ", and the linear layer takes ", width, " features");
  return {produce(
      context, op,
      imageOf(context, {input, isQuantized ? inputQParams : std::nullopt}, 0, Needs::AdjoiningChannels),
      epilogue)};
}

}  // namespace jitquant::runtime
