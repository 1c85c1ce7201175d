#include "observe/histogram.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace jitquant {
namespace {

constexpr int64_t kRunLength = 16;  // one cache line
constexpr int64_t kMaxRuns = 1024;
constexpr double kGoldenRatio = 0.6180339887498949;

// Counts in integers and without a branch, since which values are zero cannot be predicted.
class Tally {
 public:
  explicit Tally(double reach) : binsPerUnit_(Histogram::kBins / 2 / reach) {}

  int binOf(double value) const {
    return std::min(static_cast<int>(value * binsPerUnit_ + Histogram::kBins / 2), Histogram::kBins - 1);
  }

  void count(const float* values, int64_t size) {
    for (int64_t i = 0; i < size; ++i)
      counts_[binOf(values[i])] += std::bit_cast<uint32_t>(values[i]) << 1 != 0;
  }

  void addTo(Histogram& histogram, double weight) const {
    for (int bin = 0; bin < Histogram::kBins; ++bin) histogram.counts[bin] += counts_[bin] * weight;
  }

 private:
  double binsPerUnit_;
  std::array<int32_t, Histogram::kBins> counts_{};
};

}  // namespace

Histogram Histogram::of(const at::Tensor& values, double low, double high) {
  Histogram result{};
  result.low = std::min(low, 0.0);
  result.high = std::max(high, 0.0);
  if (result.low == result.high) return result;
  result.reach = std::ldexp(1.0, std::ilogb(std::max(-result.low, result.high)) + 1);

  const at::Tensor dense = values.is_non_overlapping_and_dense() ? values : values.contiguous();
  const float* data = dense.const_data_ptr<float>();
  const int64_t size = dense.numel();
  Tally tally(result.reach);
  if (size <= kRunLength * kMaxRuns) {
    tally.count(data, size);
    tally.addTo(result, 1);
    return result;
  }
  // These positions spread evenly, and fall in step with no channel count or row length.
  double position = 0;
  for (int64_t run = 0; run < kMaxRuns; ++run) {
    position += kGoldenRatio;
    position -= position >= 1 ? 1 : 0;
    tally.count(data + static_cast<int64_t>(position * static_cast<double>(size - kRunLength)), kRunLength);
  }
  tally.addTo(result, static_cast<double>(size) / (kRunLength * kMaxRuns));
  for (const double extreme : {low, high}) result.counts[tally.binOf(extreme)] += extreme != 0 ? 1 : 0;
  return result;
}

void Histogram::widen(double newReach) {
  if (reach == newReach) return;
  std::array<double, kBins> merged{};
  for (int bin = 0; bin < kBins; ++bin) {
    merged[static_cast<int>(std::floor((bin + 0.5 - kBins / 2) * (reach / newReach))) + kBins / 2] +=
        counts[bin];
  }
  counts = merged;
  reach = newReach;
}

void Histogram::merge(Histogram other) {
  const double common = std::max(reach, other.reach);
  widen(common);
  other.widen(common);
  for (int bin = 0; bin < kBins; ++bin) counts[bin] += other.counts[bin];
  low = std::min(low, other.low);
  high = std::max(high, other.high);
}

double Histogram::error(double from, double to) const {
  const double step = (to - from) / UInt8QParams::kQMax;
  double total = 0;
  for (int bin = 0; bin < kBins; ++bin) {
    if (counts[bin] == 0) continue;
    const double centre = std::clamp((bin + 0.5 - kBins / 2) * reach / (kBins / 2), low, high);
    const double clipped = centre - std::clamp(centre, from, to);
    total += counts[bin] * (clipped * clipped + step * step / 12);
  }
  return total;
}

double Histogram::shareLost(double scale) const {
  double lost = 0, total = 0;
  for (int bin = 0; bin < kBins; ++bin) {
    total += counts[bin];
    if (std::abs(bin + 0.5 - kBins / 2) * reach / (kBins / 2) < scale / 2) lost += counts[bin];
  }
  return total > 0 ? lost / total : 0;
}

UInt8QParams Histogram::bestQParams() const {
  constexpr int kCandidates = 48;
  constexpr double kShrink = 0.96;
  double from = low, to = high, least = error(from, to);
  const auto consider = [&](double newFrom, double newTo) {
    if (const double candidate = error(newFrom, newTo); candidate < least)
      std::tie(least, from, to) = std::tuple(candidate, newFrom, newTo);
  };
  for (int round = 0; round < (low < 0 && high > 0 ? 2 : 1); ++round) {
    for (int i = 0; high > 0 && i < kCandidates; ++i) consider(from, high * std::pow(kShrink, i));
    for (int i = 0; low < 0 && i < kCandidates; ++i) consider(low * std::pow(kShrink, i), to);
  }
  return UInt8QParams::spanning(from, to);
}

}  // namespace jitquant
