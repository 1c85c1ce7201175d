#include "quant/rounding.h"

#include <span>

namespace jitquant {
namespace {

constexpr float kMinScale = 1e-12F;
constexpr float kLargestPair = 127;  // each of the two can round up by a half
constexpr size_t kShortRow = 64;
constexpr int kCandidates = 24;

float minSafeScale(std::span<const float> row) {
  float high = 0, nextHigh = 0, low = 0, nextLow = 0;
  for (const float weight : row) {
    if (weight > nextHigh) {
      nextHigh = std::min(weight, high);
      high = std::max(weight, high);
    } else if (weight < nextLow) {
      nextLow = std::max(weight, low);
      low = std::min(weight, low);
    }
  }
  return std::max(std::max(high + nextHigh, -low - nextLow) / kLargestPair, kMinScale);
}

double squaredError(std::span<const float> row, float scale) {
  double total = 0;
  for (const float weight : row) total += std::pow(weight - std::nearbyint(weight / scale) * scale, 2);
  return total;
}

// Few weights, as in a depthwise kernel, often round much better with a slightly larger scale.
float bestScale(std::span<const float> row) {
  const float smallest = minSafeScale(row);
  if (row.size() > kShortRow) return smallest;
  std::pair best{squaredError(row, smallest), smallest};
  for (int i = 1; i < kCandidates; ++i) {
    const float scale = smallest * (1 + 0.01F * static_cast<float>(i));
    best = std::min(best, {squaredError(row, scale), scale});
  }
  return best.second;
}

// For each position in the window, the share of outputs at which it reads the input and not the padding.
at::Tensor tapCoverage(const Conv& conv, const std::vector<int64_t>& extent) {
  at::Tensor coverage = at::ones({1});
  for (int64_t d = 0; d < conv.dims; ++d) {
    const int64_t lastStart =
        std::max(extent[d] + conv.padding[d] - conv.dilation[d] * (conv.window[d] - 1) - 1, -conv.padding[d]);
    const at::Tensor positions = at::arange(conv.window[d]).unsqueeze(1) * conv.dilation[d] +
                                 at::arange(-conv.padding[d], lastStart + 1, conv.stride[d]);
    coverage =
        at::outer(coverage, ((positions >= 0) & (positions < extent[d])).to(at::kFloat).mean(1)).flatten();
  }
  return coverage;
}

// The largest scale of which all weights are int8 multiples, or 0 if there is none.
float existingScale(std::span<const float> row) {
  constexpr float kTolerance = 2e-3F;  // of a step
  const auto [low, high] = std::ranges::minmax(row);
  if (low == 0 && high == 0) return kMinScale;
  for (int qmax = 1; qmax <= (-low > high ? 128 : 127); ++qmax) {
    const float scale = std::max(-low, high) / static_cast<float>(qmax);
    const auto isMultiple = [&](float weight) {
      return std::abs(weight / scale - std::nearbyint(weight / scale)) < kTolerance;
    };
    // A large scale has no room for the bias, so it is divided as far as 7 bits allow.
    if (std::ranges::all_of(row, isMultiple)) return scale / static_cast<float>(std::max(1, 63 / qmax));
  }
  return 0;
}

QParams symmetricRows(const at::Tensor& weight, float (*scaleOf)(std::span<const float>)) {
  const at::Tensor rows = weight.detach().flatten(1).contiguous();
  const at::Tensor scale = at::empty({rows.size(0)}, at::kFloat);
  const auto width = static_cast<size_t>(rows.size(1));
  for (int64_t row = 0; row < rows.size(0); ++row)
    scale.data_ptr<float>()[row] = scaleOf({rows.const_data_ptr<float>() + row * width, width});
  return {scale, at::zeros_like(scale, at::kInt)};
}

}  // namespace

QParams pairSafeRows(const at::Tensor& weight) {
  return symmetricRows(weight, bestScale);
}

QParams fullRangeRows(const at::Tensor& weight) {
  return symmetricRows(weight, [](std::span<const float> row) {
    const auto [low, high] = std::ranges::minmax(row);
    return std::max(std::max(-low, high) / 127, kMinScale);
  });
}

std::optional<QParams> existingRowScales(const at::Tensor& weight) {
  const QParams qparams = symmetricRows(weight, existingScale);
  return qparams.scale.all().item<bool>() ? std::optional(qparams) : std::nullopt;
}

at::Tensor meanRoundingError(const at::Tensor& weight, const at::Tensor& scale, const SeenChannels& input,
                             const Conv& conv) {
  const at::Tensor taps = weight.detach().flatten(2), steps = scale.view({-1, 1, 1});
  const at::Tensor errors =
      ((taps / steps).round_().mul_(steps).sub_(taps)).matmul(tapCoverage(conv, input.extent));
  return at::bmm(errors.view({conv.groups, -1, errors.size(1)}),
                 input.stats.mean().to(at::kFloat).view({conv.groups, -1, 1}))
      .flatten();
}

}  // namespace jitquant
