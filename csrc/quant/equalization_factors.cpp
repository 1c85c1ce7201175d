#include "quant/equalization_factors.h"

namespace jitquant {
namespace {

// A channel that calibration saw little of may be larger on other inputs, so it counts as at least this share
// of the median channel.
constexpr double kMinShareOfTypical = 0.25;
// The typical channel must grow by these factors. A layer that sums over channels loses in its weights much
// of what its input gains.
constexpr double kMinGrowth = 1.5, kMinGrowthIfSummed = 3;
// For a model's output it is enough that one channel grows by this factor.
constexpr double kMinGrowthOfOutput = 8;

bool isSummed(const ChannelBalance& balance) {
  return balance.energies.any().item<bool>();
}

at::Tensor proposeFactors(const ChannelBalance& balance) {
  const at::Tensor isSeen = balance.shares > 0;
  const double typical = balance.shares.masked_select(isSeen).median().item<double>();
  const at::Tensor shares = at::where(isSeen, balance.shares, typical)
                                .clamp_min(balance.isModelOutput ? 1e-6 : typical * kMinShareOfTypical);
  const at::Tensor factors = (shares * kChannelHeadroom).clamp_max(1);
  // A layer that sums over channels has one scale for their weights, so it takes half of the imbalance.
  return isSummed(balance) ? at::maximum(factors, shares.sqrt()) : factors;
}

bool gainsEnough(const ChannelBalance& balance, const at::Tensor& factors) {
  if (balance.isModelOutput && factors.min().item<double>() * kMinGrowthOfOutput <= 1) return true;
  const at::Tensor& energies = balance.energies;
  const at::Tensor noise = isSummed(balance) ? ((energies * factors.square()).sum() / energies.sum()).sqrt()
                                             : factors.log().mean().exp();
  return balance.valuesSeen >= kMinValuesOfChannel &&
         1 / noise.item<double>() >= (isSummed(balance) ? kMinGrowthIfSummed : kMinGrowth);
}

}  // namespace

std::optional<at::Tensor> equalizationFactors(const ChannelBalance& balance) {
  const at::Tensor factors = proposeFactors(balance);
  return gainsEnough(balance, factors) ? std::optional(factors) : std::nullopt;
}

}  // namespace jitquant
