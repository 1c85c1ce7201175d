#include "qdq/rounding.h"

#include <span>

namespace jitquant {
namespace {

constexpr float kLeastScale = 1e-12F;
constexpr float kLargestPair = 127;  // each of the two can round up by a half
constexpr size_t kShortRow = 64;
constexpr int kCandidates = 24;

float leastSafeScale(std::span<const float> row) {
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
  return std::max(std::max(high + nextHigh, -low - nextLow) / kLargestPair, kLeastScale);
}

double squaredError(std::span<const float> row, float scale) {
  double total = 0;
  for (const float weight : row) total += std::pow(weight - std::nearbyint(weight / scale) * scale, 2);
  return total;
}

// Few weights, as in a depthwise kernel, often fall much nearer to a slightly coarser grid.
float bestScale(std::span<const float> row) {
  const float least = leastSafeScale(row);
  if (row.size() > kShortRow) return least;
  std::pair best{squaredError(row, least), least};
  for (int i = 1; i < kCandidates; ++i) {
    const float scale = least * (1 + 0.01F * static_cast<float>(i));
    best = std::min(best, {squaredError(row, scale), scale});
  }
  return best.second;
}

}  // namespace

QParams pairSafeRows(const at::Tensor& weight) {
  const at::Tensor rows = weight.detach().flatten(1).contiguous();
  const at::Tensor scale = at::empty({rows.size(0)}, at::kFloat);
  const auto width = static_cast<size_t>(rows.size(1));
  for (int64_t row = 0; row < rows.size(0); ++row) {
    scale.data_ptr<float>()[row] = bestScale({rows.const_data_ptr<float>() + row * width, width});
  }
  return {scale, at::zeros_like(scale, at::kInt)};
}

at::Tensor meanRoundingError(const at::Tensor& weight, const at::Tensor& scale, const at::Tensor& inputMeans, int64_t groups) {
  const at::Tensor taps = weight.detach().flatten(2), steps = scale.view({-1, 1, 1});
  const at::Tensor errors = ((taps / steps).round_().mul_(steps).sub_(taps)).sum(2);
  return at::bmm(errors.view({groups, -1, errors.size(1)}), inputMeans.view({groups, -1, 1})).flatten();
}

}  // namespace jitquant
