#include "runtime/operators/norm.h"

#include <cmath>

#include "runtime/operators/epilogue.h"
#include "runtime/operators/linear.h"

namespace jitquant::runtime {
namespace {

Results normalizeChannels(Context& context, const Operand& input, int64_t dims, Arguments& arguments) {
  const auto kind = arguments.choice<Norm>("norm");
  const OptionalTensor affine = arguments.optionalTensor();
  const Image image = imageOf(context, input, dims, Needs::AdjoiningChannels);
  const ChannelNorm op{normalizationOf(kind, affine, arguments.real(), image.shape.channels)};
  return {produce(context, op, image, EpilogueArguments::read(arguments))};
}

}  // namespace

Launch<NormParams> ChannelNorm::prepare(const Image& input, const Epilogue& epilogue, const Cpu& cpu) const {
  return {cpu.kernels.norm,
          {input.rows, input.shape.rows(), input.shape.channels, norm, epilogue},
          cpu.threads.count};
}

// The kernel gives the moments of small chunks in float32, and they are added up here in float64.
GroupNorm::GroupNorm(const Image& image, int64_t groups, const Normalization& norm, const Cpu& cpu) {
  constexpr int64_t kChunkPixels = 32;
  const ImageShape& shape = image.shape;
  const int64_t channels = shape.channels, width = channels / groups, pixels = shape.pixels(),
                chunks = ceilDiv(pixels, kChunkPixels);
  const Buffer buffer(2 * shape.images * chunks * channels * sizeof(float));
  auto* moments = static_cast<float*>(buffer.get());
  runKernel(cpu.kernels.moments, {image.rows, shape.images, pixels, channels, kChunkPixels, moments},
            cpu.threads);

  affines_.resize(2 * shape.images * channels);
  for (float* affine = affines_.data(); affine != affines_.data() + affines_.size(); affine += 2 * channels) {
    std::vector<double> sums(channels), energies(channels);
    for (int64_t chunk = 0; chunk < chunks; ++chunk, moments += 2 * channels) {
      const auto rows = static_cast<double>(std::min(kChunkPixels, pixels - chunk * kChunkPixels));
      for (int64_t c = 0; c < channels; ++c)
        sums[c] += rows * moments[c], energies[c] += rows * moments[c] * moments[c] + moments[channels + c];
    }
    for (int64_t first = 0; first < channels; first += width) {
      const auto size = static_cast<double>(width * pixels);
      double mean = 0, energy = 0;
      for (int64_t c = first; c < first + width; ++c) mean += sums[c] / size, energy += energies[c] / size;
      const double factor = 1 / std::sqrt(std::max(energy - mean * mean, 0.0) + norm.epsilon);
      for (int64_t c = first; c < first + width; ++c) {
        affine[c] = static_cast<float>(factor * norm.gains[c]);
        affine[channels + c] = static_cast<float>(norm.offsets[c] - mean * factor * norm.gains[c]);
      }
    }
  }
}

Launch<ElementwiseParams> GroupNorm::prepare(const Image& input, const Epilogue& epilogue,
                                             const Cpu& cpu) const {
  return Elementwise{affines_.data(), 2 * input.shape.channels}.prepare(input, epilogue, cpu);
}

Results calls::norm(Context& context, Arguments& arguments) {
  return normalizeChannels(context, {arguments.tensor()}, 0, arguments);
}

Results calls::imageNorm(Context& context, Arguments& arguments) {
  const Operand input{arguments.tensor(), arguments.optionalTensor()};
  return normalizeChannels(context, input, arguments.integer(), arguments);
}

Results calls::groupNorm(Context& context, Arguments& arguments) {
  const Operand input{arguments.tensor(), arguments.optionalTensor()};
  const int64_t dims = arguments.integer(), groups = arguments.integer();
  checkImageRank(input.tensor, dims, true);
  const Image image = imageOf(context, input, dims, groups > 0 ? Needs::Nhwc : Needs::Any);
  const int64_t channels = image.shape.channels;
  check(groups == 0 || (groups > 0 && channels % groups == 0), channels, " channels do not make ", groups,
        " groups");
  const float* gains = packedFloats(arguments.tensor(), 2 * channels, "a norm's gains and offsets");
  const Normalization norm{Norm::Layer, arguments.real(), gains, gains + channels};
  const auto epilogue = EpilogueArguments::read(arguments);
  if (groups == 0 || input.tensor.numel() == 0)
    return {produce(context, Elementwise{gains}, image, epilogue)};
  return {produce(context, GroupNorm(image, groups, norm, context), image, epilogue)};
}

}  // namespace jitquant::runtime
