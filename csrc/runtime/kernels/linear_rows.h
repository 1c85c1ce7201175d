// The M blocks of a linear layer: its input's rows, normalized and quantized if need be.
#pragma once

#include "runtime/kernels/common/short_rows.h"
#include "runtime/kernels/gemm.h"

namespace jitquant::runtime {
namespace {

class LinearRows {
 public:
  using Params = LinearParams;

  static int64_t rowsOf(const Params& params) { return params.rows; }
  static int64_t matricesOf(const Params& params) { return params.batches; }

  LinearRows(const Params& params, int64_t blockRows, int64_t tileRows, Workspace& workspace)
      : params_(params),
        input_(params.input),
        blockRows_(blockRows),
        tileRows_(tileRows),
        width_(params.weights.k),
        stride_(rowStrideOf(params.weights)),
        groups_(params.weights.type == WeightType::Int4 ? ceilDiv(width_, kInt4GroupSize) : 0),
        isPerRow_(!input_.qparams.scales && !params.qparams.scales && !params.weights.takesFloats),
        readsInPlace_(!tileRows &&
                      (params.weights.takesFloats ? params.norm.kind == Norm::None && !params.norm.gains
                                                  : input_.qparams.scales && width_ % kKAlignment == 0)),
        copies_(workspace.take<uint8_t>(readsInPlace_ ? 0 : rowBufferBytes(blockRows, stride_, tileRows))),
        starts_(workspace.take<const uint8_t*>(blockRows)),
        qparams_(workspace.take<RowQParams>(isPerRow_ ? blockRows : 0)),
        normalized_(workspace.take<float>(max(width_, ShortRows::kMaxElements))),
        inverseScales_(workspace.take<float>(params.qparams.scales ? width_ : 0)),
        groupSums_(workspace.take<float>(blockRows * groups_)) {}

  RowLayout layout() const { return {ceilDiv(params_.rows, blockRows_), 1, isPerRow_}; }

  RowBlock pack(int64_t batch, int64_t block) {
    const int64_t first = batch * params_.rows + block * blockRows_,
                  count = min(blockRows_, params_.rows - block * blockRows_);
    if (params_.qparams.scales && !input_.qparams.scales) {
      forVectors(width_, [&](int64_t start, int64_t lanes) {
        store(inverseScales_ + start, 1 / load(params_.qparams.scales + start, lanes), lanes);
      });
    }
    if (!readsInPlace_) pointAtRows(copies_, count, stride_, tileRows_, starts_);
    for (int64_t done = 0; done < count;) {
      const EvenRows even = evenRowsAt(input_, first + done, count - done);
      const int64_t bytes = elementBytesOf(input_.qparams), step = even.stride * bytes;
      const uint8_t* row = static_cast<const uint8_t*>(input_.data) + even.offset * bytes;
      const int64_t last = done + even.count;
      for (int64_t some; isPerRow_ && (some = ShortRows::countFor(width_, last - done)) > 0;
           done += some, row += some * step)
        quantizeShortRows(reinterpret_cast<const float*>(row), even.stride, some, done);
      for (; done < last; ++done, row += step) {
        if (readsInPlace_) {
          starts_[done] = row;
        } else if (input_.qparams.scales) {
          copyBytes(copies_ + done * stride_, row, width_);
        } else {
          convert(reinterpret_cast<const float*>(row),
                  reinterpret_cast<const float*>(done + 1 < last ? row + step : row), done);
        }
      }
    }
    run_ = {0, count, first};
    return {count, starts_, stride_, &run_, 1, isPerRow_ ? qparams_ : nullptr, groupSums_};
  }

 private:
  void convert(const float* row, const float* next, int64_t index) {
    uint8_t* copy = copies_ + index * stride_;
    if (params_.weights.takesFloats)
      return normalizeRow(row, reinterpret_cast<float*>(copy), width_, params_.norm);
    if (!isPerRow_) {
      normalizeRow(row, normalized_, width_, params_.norm);
      return quantizeRow(normalized_, copy, width_, inverseScales_, params_.qparams.zeroPoints);
    }
    qparams_[index] = quantizePerRow(row, next, normalized_, copy, width_, params_.norm);
    sumGroups(index);
  }

  [[gnu::noinline, gnu::flatten]] void quantizeShortRows(const float* first, int64_t stride, int64_t count,
                                                         int64_t index) {
    ShortRows(first, stride, count, width_, params_.norm)
        .quantizeInto(copies_ + index * stride_, stride_, qparams_ + index, normalized_);
    for (int64_t i = 0; i < count; ++i) sumGroups(index + i);
  }

  void sumGroups(int64_t index) {
    const uint8_t* copy = copies_ + index * stride_;
    for (int64_t group = 0; group < groups_; ++group, copy += kInt4GroupSize) {
      const int64_t size = min(kInt4GroupSize, width_ - group * kInt4GroupSize);
      Floats sums{};
      forVectors(size, [&](int64_t start, int64_t lanes) { sums += load(copy + start, lanes); });
      groupSums_[index * groups_ + group] = sumOf(sums) - static_cast<float>(kActivationOffset * size);
    }
  }

  const Params& params_;
  const InputRows& input_;
  const int64_t blockRows_, tileRows_, width_, stride_, groups_;
  const bool isPerRow_, readsInPlace_;
  uint8_t* copies_;
  const uint8_t** starts_;
  RowQParams* qparams_;
  float *normalized_, *inverseScales_, *groupSums_;
  RowRun run_{};
};

}  // namespace
}  // namespace jitquant::runtime
