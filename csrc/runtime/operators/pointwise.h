#pragma once

#include "runtime/operators/context.h"
#include "runtime/program.h"

namespace jitquant::runtime {

// A program whose values have been given slots in the interpreter's workspace.
class CompiledProgram {
 public:
  // The program can read the operands below `operands`, and the channel constants below `constants`.
  CompiledProgram(const Program& program, int64_t operands, int64_t constants);

  ProgramParams params() const { return {steps_.data(), std::ssize(steps_), slots_}; }

 private:
  std::vector<Step> steps_;
  int64_t slots_ = 0;
};

// A program over float tensors of any strides, which broadcast.
struct Pointwise {
  static const Pointwise& identity();

  static Sizes outputShape(std::span<const Tensor> operands);
  // `output` is dense, with its dimensions in any order, and not empty.
  Launch<PointwiseParams> prepare(Context& context, std::span<const Tensor> operands,
                                  const Tensor& output) const;

  CompiledProgram program;
};

// The rows that these dimensions span, given from the outermost on. Neighbours that continue each other are
// merged.
InputRows stridedRows(Context& context, const void* data, std::vector<Dim> dims, int64_t channelStride);

}  // namespace jitquant::runtime
