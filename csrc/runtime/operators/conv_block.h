// Convolutions that feed each other, such as expand, depthwise and project. They run band by band, so that
// the tensors between them stay in the cache. The result has the same bits as that of separate calls.
#pragma once

#include "runtime/operators/conv.h"

namespace jitquant::runtime {

class ConvBlock {
 public:
  // All are static, not transposed, padded with zeros, and have the same number of axes.
  struct Stage {
    Conv conv;
    Epilogue epilogue;  // its activation and its output's qparams; the last stage's is given to `run`
  };

  // `tileBytes` is the room for the tensors between the stages.
  explicit ConvBlock(std::vector<Stage> stages, int64_t tileBytes = cacheSizes().l2 / 4)
      : stages_(std::move(stages)), tileBytes_(tileBytes) {}

  ImageShape outputShape(const ImageShape& input) const;
  void run(const Image& input, const Epilogue& epilogue, const Cpu& cpu) const;

 private:
  std::vector<Stage> stages_;
  int64_t tileBytes_;
};

}  // namespace jitquant::runtime
