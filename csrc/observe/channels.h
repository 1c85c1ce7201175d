// Streaming statistics for each channel of an activation. Those of two streams can be merged.
#pragma once

#include <ATen/core/Tensor.h>

namespace jitquant {

// A convolution has its channels in the second dimension, and a linear layer in the last.
enum class ChannelAxis { Second = 1, Last = -1 };

class ChannelStats {
 public:
  // Over the values of a finite float32 tensor that is not empty. Squares are summed for the last axis only.
  static ChannelStats of(const at::Tensor& values, ChannelAxis axis);

  // `table` is from `table()`.
  explicit ChannelStats(at::Tensor table) : table_(std::move(table)) {}

  // Both must have as many channels.
  ChannelStats merged(const ChannelStats& other) const;

  // Those of (x - shift) / factor, where the factors are positive.
  ChannelStats transformed(const at::Tensor& shift, const at::Tensor& factor) const;

  int64_t channels() const { return table_.size(1); }
  double count() const;  // of values in each channel
  at::Tensor low() const;
  at::Tensor high() const;
  at::Tensor mean() const;
  at::Tensor meanSquare() const;

  const at::Tensor& table() const { return table_; }

 private:
  at::Tensor table_;  // doubles, with a column for each channel
};

}  // namespace jitquant
