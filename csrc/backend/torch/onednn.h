// Detours around the convolutions that oneDNN computes wrongly or slowly on a CPU with AMX. A file chooses
// neither its CPU nor its input sizes, so every file has them. docs/torch-kernels.md lists the cases.
//
//   packed = prepack(weight(w), bias, packed().stride, packed().padding, ...)
//   x = prepare(x)
//   y = crop(kernel(enlarge(x), packed), x) if isSmall(x) else kernel(x, packed)
#pragma once

#include "ops/conv.h"

namespace jitquant {

// The same quantized weight with a zero point other than 0, for which the x86 engine picks FBGEMM.
Value* withZeroPoint(Builder& builder, Value* quantizedWeight);
// For a transposed convolution, whose weight has per-tensor qparams and must keep them.
Value* withOneZeroPoint(Builder& builder, Value* quantizedWeight);

// Why this forward convolution needs FBGEMM, which the onednn engine does not have.
Reason whyOneDnnCannotRun(const Conv& conv);

class OneDnnDetours {
 public:
  struct Options {
    at::QEngine engine;
    bool isLong = false;        // a 1-D input may be so long that padding slows oneDNN down
    bool isNarrow = false;      // and has so few channels that oneDNN is slower than float in any case
    bool followsTorch = false;  // a convolution without stride, dilation or groups gets no branch
  };

  // `input` is quantized.
  OneDnnDetours(const Conv& conv, Value* input, const Options& options, StaticValues& statics);

  Value* weight(Builder& builder, Value* quantized) const;

  // Does the padding and the striding that packed() leaves out.
  Value* prepare(Builder& builder, Value* input) const;

  // Whether the result of prepare() is too small for oneDNN. Null if it never is.
  Value* isSmall(Builder& builder, Value* input) const;
  // For such an input: appends zeros to it, and removes the outputs that they added.
  Value* enlarge(Builder& builder, Value* input) const;
  Value* crop(Builder& builder, Value* result, Value* input) const;

  // The convolution that the kernel runs.
  const Conv& packed() const { return packed_; }

 private:
  Conv packed_;
  bool usesFbgemm_ = false;
  int64_t planeStep_ = 1;
  std::vector<int64_t> explicitPadding_;  // for each axis
  std::map<int64_t, int64_t> minSizes_;   // by axis
};

}  // namespace jitquant
