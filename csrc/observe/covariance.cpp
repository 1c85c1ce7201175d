#include "observe/covariance.h"

#include <numbers>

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

// Steps of the golden ratio cover an image evenly. A whole step could divide its width, and meet few columns.
at::Tensor sampledPixels(int64_t images, int64_t pixelsPerImage) {
  const int64_t all = images * pixelsPerImage;
  if (pixelsPerImage <= kSampledPixelsPerImage) return at::arange(all);
  const at::Tensor steps = at::arange(1, images * kSampledPixelsPerImage + 1, at::kDouble);
  return std::get<0>(((steps * std::numbers::phi).frac() * all).to(at::kLong).sort());
}

// From [channels, ...] to [blocks, width, ...], with blocks of equal width.
at::Tensor inBlocks(const at::Tensor& rows, double padding) {
  const int64_t channels = rows.size(0), blocks = (channels - 1) / Covariance::kMaxBlockWidth + 1,
                width = (channels - 1) / blocks + 1;
  return at::constant_pad_nd(rows, {0, 0, 0, blocks * width - channels}, padding).view({blocks, width, -1});
}

}  // namespace

Covariance Covariance::of(const at::Tensor& images) {
  const int64_t channels = images.size(1), pixelsPerImage = images[0][0].numel();
  const at::Tensor byChannel = images.flatten(2).transpose(0, 1),
                   pixels = sampledPixels(images.size(0), pixelsPerImage);
  const auto valuesAt = [&](const at::Tensor& some) {
    return byChannel.index({std::nullopt, some.floor_divide(pixelsPerImage), some % pixelsPerImage})
        .to(at::kDouble);
  };
  const at::Tensor values = valuesAt(pixels), blocks = inBlocks(values, 0),
                   table = at::zeros({channels, kProducts + blocks.size(1)}, at::kDouble);
  table.select(1, kPixels).fill_(pixels.numel());
  table.select(1, kValues).copy_(values.sum(1));
  table.select(1, kSquaredValues).copy_(values.square().sum(1));
  table.slice(1, kProducts).copy_(blocks.bmm(blocks.mT()).flatten(0, 1).narrow(0, 0, channels));
  for (int64_t dim = images.dim() - 1, axis = 2, stride = 1; dim >= 2; stride *= images.size(dim--), --axis) {
    const at::Tensor hasNext = pixels.floor_divide(stride) % images.size(dim) < images.size(dim) - 1;
    table.select(1, kPairs + axis).copy_(hasNext.sum());
    table.select(1, kDifferences + axis)
        .copy_((valuesAt(pixels + hasNext * stride) - values).square_().sum(1));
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
