#include "observe/covariance.h"

#include <numbers>

#include "runtime/arithmetic.h"

namespace jitquant {
namespace {

// A row of the table has these, with one pair count and one sum of squared differences for each axis.
enum Column {
  kPixels,
  kValues,
  kSquaredValues,
  kPairs,
  kDifferences = kPairs + 3,
  kProducts = kDifferences + 3
};

constexpr int64_t kSampledPixelsPerImage = 512;

// Offsets in a channel. A pixel that is the last along an axis is its own neighbour there.
struct Pixel {
  int64_t offset;
  std::array<int64_t, 3> neighbours;
};

Pixel pixelAt(int64_t index, const at::Tensor& images) {
  int64_t offset = 0;
  std::array<int64_t, 3> steps{};
  for (int64_t dim = images.dim() - 1, axis = 2; dim >= 2; index /= images.size(dim--), --axis) {
    const int64_t position = index % images.size(dim);
    offset += position * images.stride(dim);
    if (position + 1 < images.size(dim)) steps[axis] = images.stride(dim);
  }
  offset += index * images.stride(0);
  return {offset, {offset + steps[0], offset + steps[1], offset + steps[2]}};
}

// Steps of the golden ratio cover an image evenly. A whole step could divide its width, and meet few columns.
std::vector<Pixel> sampledPixels(const at::Tensor& images) {
  const int64_t all = images.numel() / images.size(1),
                count = std::min(all, images.size(0) * kSampledPixelsPerImage);
  std::vector<Pixel> pixels;
  for (int64_t i = 0; i < count; ++i) {
    const double share = std::fmod(static_cast<double>(i + 1) * std::numbers::phi, 1);
    pixels.push_back(
        pixelAt(count == all ? i : static_cast<int64_t>(share * static_cast<double>(all)), images));
  }
  std::ranges::sort(pixels, {}, &Pixel::offset);
  return pixels;
}

using Sums = std::array<double, kProducts>;  // the columns of a row before the products

// The counts, which are the same for every channel.
Sums countsOf(const std::vector<Pixel>& pixels) {
  Sums counts{};
  for (const Pixel& pixel : pixels) {
    counts[kPixels] += 1;
    for (int axis = 0; axis < 3; ++axis) counts[kPairs + axis] += pixel.neighbours[axis] != pixel.offset;
  }
  return counts;
}

// Copies one channel's sampled values, and returns `sums` with their terms added.
Sums sampleChannel(const float* channel, const std::vector<Pixel>& pixels, Sums sums, double* values) {
  for (const Pixel& pixel : pixels) {
    const double value = *values++ = channel[pixel.offset];
    sums[kValues] += value, sums[kSquaredValues] += value * value;
#pragma GCC unroll 3
    for (int axis = 0; axis < 3; ++axis) {
      const double difference = channel[pixel.neighbours[axis]] - value;
      sums[kDifferences + axis] += difference * difference;
    }
  }
  return sums;
}

// The number of blocks and their common width.
std::pair<int64_t, int64_t> blocksOf(int64_t channels) {
  const int64_t blocks = runtime::ceilDiv(channels, Covariance::kMaxBlockWidth);
  return {blocks, runtime::ceilDiv(channels, blocks)};
}

// From [channels, columns] to [blocks, width, columns].
at::Tensor inBlocks(const at::Tensor& rows, double padding) {
  const auto [blocks, width] = blocksOf(rows.size(0));
  return at::constant_pad_nd(rows, {0, 0, 0, blocks * width - rows.size(0)}, padding)
      .view({blocks, width, -1});
}

}  // namespace

Covariance Covariance::of(const at::Tensor& images) {
  const std::vector<Pixel> pixels = sampledPixels(images);
  const Sums counts = countsOf(pixels);
  const int64_t channels = images.size(1), width = blocksOf(channels).second, count = std::ssize(pixels);
  const at::Tensor table = at::zeros({channels, kProducts + width}, at::kDouble),
                   values = at::empty({width, count}, at::kDouble);
  for (int64_t first = 0; first < channels; first += width) {
    const at::Tensor block = values.narrow(0, 0, std::min(width, channels - first)),
                     rows = table.narrow(0, first, block.size(0));
    for (int64_t c = 0; c < block.size(0); ++c) {
      std::ranges::copy(sampleChannel(images.const_data_ptr<float>() + (first + c) * images.stride(1), pixels,
                                      counts, block.data_ptr<double>() + c * count),
                        rows.data_ptr<double>() + c * rows.stride(0));
    }
    rows.narrow(1, kProducts, block.size(0)).copy_(block.mm(block.t()));
  }
  return Covariance(table);
}

double Covariance::count() const {
  return table_[0][kPixels].item<double>();
}

at::Tensor Covariance::secondMoments(const at::Tensor& factors) const {
  const at::Tensor divisors = inBlocks(factors.to(at::kDouble).unsqueeze(1), 1);
  return inBlocks(table_.slice(1, kProducts), 0) / count() / divisors / divisors.mT();
}

std::array<double, 3> Covariance::neighbourCorrelations() const {
  constexpr double kLeastVariance = 1e-9;  // over the mean square; less is the rounding of a constant channel
  const at::Tensor squares = table_.select(1, kSquaredValues) / count(),
                   variances = squares - (table_.select(1, kValues) / count()).square(),
                   varies = variances > kLeastVariance * squares;
  std::array<double, 3> correlations{};
  for (int64_t axis = 0; axis < 3 && varies.any().item<bool>(); ++axis) {
    const double pairs = table_[0][kPairs + axis].item<double>();
    if (pairs == 0) continue;
    const at::Tensor differences = table_.select(1, kDifferences + axis) / pairs;
    correlations[axis] = 1 - (differences / variances).masked_select(varies).median().item<double>() / 2;
  }
  return correlations;
}

}  // namespace jitquant
