// From an op's epilogue arguments to its result.
#pragma once

#include <functional>

#include "runtime/operators/calls.h"
#include "runtime/operators/image.h"

namespace jitquant::runtime {

struct EpilogueArguments {
  static EpilogueArguments read(Arguments& arguments);

  // It does nothing but store the result.
  bool isPlain() const {
    return activation == Activation::None && combine == Combine::None && program.empty();
  }

  Activation activation = Activation::None;
  float alpha = 0, beta = 0;
  Combine combine = Combine::None;
  std::optional<Operand> other = {};
  OptionalTensor outputQParams = {};
  bool isNchw = false;  // a float result is contiguous, and not NHWC

  SizesView program = {};
  OptionalTensor constants = {};
  std::optional<Operand> operands[kMaxEpilogueOperands] = {};

  // If `total` is not 0, the result is part of a buffer with that many channels, from `offset` on.
  OptionalTensor into = {};
  int64_t offset = 0, total = 0;

  bool isTemporary = false;
  bool containsInto = false;  // it is a `cat`, whose parts in the buffer stay as they are
};

// Allocates the result, and has `run` fill it through the epilogue. Its operands broadcast as in torch.
Tensor produce(Context& context, const ImageShape& shape, EpilogueArguments arguments,
               const std::function<void(const Epilogue&)>& run);

template <typename Operator>
Tensor produce(Context& context, const Operator& op, const Image& input, const EpilogueArguments& arguments) {
  return produce(context, op.outputShape(input.shape), arguments, [&](const Epilogue& epilogue) {
    op.prepare(input, epilogue, context).run(context.threads);
  });
}

// The epilogue alone, after an optional scale and bias for each channel.
struct Elementwise {
  static ImageShape outputShape(const ImageShape& input) { return input; }
  Launch<ElementwiseParams> prepare(const Image& input, const Epilogue& epilogue, const Cpu& cpu) const;

  const float* affine = nullptr;  // see ElementwiseParams
  int64_t affineStride = 0;
};

Tensor applyEpilogue(Context& context, Operand input, int64_t dims, EpilogueArguments arguments);

}  // namespace jitquant::runtime
