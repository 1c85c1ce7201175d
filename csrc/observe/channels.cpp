#include "observe/channels.h"

namespace jitquant {
namespace {

enum Row { kLow, kHigh, kSum, kSquares, kCount, kRows };

// One pass over a run of values, in as many lanes as every CPU has.
void addRun(const float* values, int64_t size, double& low, double& high, double& sum) {
  using Lanes = float __attribute__((vector_size(16), aligned(4)));
  constexpr int64_t kWidth = 4, kUnroll = 2;
  Lanes lows[kUnroll], highs[kUnroll], sums[kUnroll] = {};
  for (int j = 0; j < kUnroll; ++j) lows[j] = highs[j] = Lanes{} + values[0];
  int64_t i = 0;
  for (; i + kWidth * kUnroll <= size; i += kWidth * kUnroll) {
#pragma GCC unroll 2
    for (int j = 0; j < kUnroll; ++j) {
      Lanes x;
      std::memcpy(&x, values + i + j * kWidth, sizeof(x));
      lows[j] = x < lows[j] ? x : lows[j];
      highs[j] = x > highs[j] ? x : highs[j];
      sums[j] += x;
    }
  }
  const auto add = [&](double least, double most, double total) {
    low = std::min(low, least);
    high = std::max(high, most);
    sum += total;
  };
  const Lanes least = lows[0] < lows[1] ? lows[0] : lows[1], most = highs[0] > highs[1] ? highs[0] : highs[1],
              total = sums[0] + sums[1];
  for (int lane = 0; lane < kWidth; ++lane) add(least[lane], most[lane], total[lane]);
  for (; i < size; ++i) add(values[i], values[i], values[i]);
}

}  // namespace

ChannelStats ChannelStats::of(const at::Tensor& values, ChannelAxis axis) {
  const int64_t channels = values.size(static_cast<int64_t>(axis));
  const at::Tensor dense = values.contiguous(), table = at::zeros({kRows, channels}, at::kDouble);
  const auto row = [&](Row index) { return table.data_ptr<double>() + index * channels; };
  double *low = row(kLow), *high = row(kHigh), *sum = row(kSum), *squares = row(kSquares);
  std::fill_n(low, channels, std::numeric_limits<double>::infinity());
  std::fill_n(high, channels, -std::numeric_limits<double>::infinity());
  std::fill_n(row(kCount), channels, static_cast<double>(values.numel() / channels));

  const int64_t run = axis == ChannelAxis::Last ? 1 : values.numel() / channels / values.size(0);
  for (const float *next = dense.const_data_ptr<float>(), *end = next + dense.numel(); next != end;) {
    for (int64_t c = 0; c < channels; ++c, next += run) {
      if (axis == ChannelAxis::Second) {
        addRun(next, run, low[c], high[c], sum[c]);
        continue;
      }
      const double value = *next;
      low[c] = std::min(low[c], value);
      high[c] = std::max(high[c], value);
      sum[c] += value;
      squares[c] += value * value;
    }
  }
  return ChannelStats(table);
}

ChannelStats ChannelStats::merged(const ChannelStats& other) const {
  const at::Tensor table = table_ + other.table_;
  const auto own = table_.accessor<double, 2>(), others = other.table_.accessor<double, 2>();
  auto result = table.accessor<double, 2>();
  for (int64_t c = 0; c < channels(); ++c) {
    result[kLow][c] = std::min(own[kLow][c], others[kLow][c]);
    result[kHigh][c] = std::max(own[kHigh][c], others[kHigh][c]);
  }
  return ChannelStats(table);
}

ChannelStats ChannelStats::transformed(const at::Tensor& shift, const at::Tensor& factor) const {
  const at::Tensor squares = (meanSquare() - 2 * shift * mean() + shift.square()).clamp_min(0);
  return ChannelStats(
      at::stack({(low() - shift) / factor, (high() - shift) / factor, (mean() - shift) / factor * count(),
                 squares / factor.square() * count(), table_[kCount]}));
}

double ChannelStats::count() const {
  return table_[kCount][0].item<double>();
}

at::Tensor ChannelStats::low() const {
  return table_[kLow];
}

at::Tensor ChannelStats::high() const {
  return table_[kHigh];
}

at::Tensor ChannelStats::mean() const {
  return table_[kSum] / count();
}

at::Tensor ChannelStats::meanSquare() const {
  return table_[kSquares] / count();
}

}  // namespace jitquant
