// How the values of a feature map vary together: across its channels, and from one pixel to the next. These
// are sums over a sample of the pixels, so those of two streams can be added.
#pragma once

#include <ATen/core/Tensor.h>

namespace jitquant {

class Covariance {
 public:
  // Channels are compared only within blocks of up to this many, so that the cost is linear in their number.
  static constexpr int64_t kMaxBlockWidth = 128;

  // Of a float32 batch of 2-D or 3-D images that is not empty.
  static Covariance of(const at::Tensor& images);

  // `table` is from `table()`.
  explicit Covariance(at::Tensor table) : table_(std::move(table)) {}

  // Both must have as many channels.
  Covariance merged(const Covariance& other) const { return Covariance(table_ + other.table_); }

  int64_t channels() const { return table_.size(0); }
  double count() const;  // of the pixels in the sample

  // [blocks, width, width]: the mean products of the channels, once each is divided by its factor. The means
  // are not taken off. The last block is padded with zeros.
  at::Tensor secondMoments(const at::Tensor& factors) const;

  // Of neighbours along the depth, the height and the width, in a typical channel. It is 0 without any.
  std::array<double, 3> neighbourCorrelations() const;

  const at::Tensor& table() const { return table_; }

 private:
  at::Tensor table_;  // doubles, with a row for each channel
};

}  // namespace jitquant
