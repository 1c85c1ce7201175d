#include "runtime/operators/pointwise.h"

#include <algorithm>

#include "runtime/operators/calls.h"
#include "runtime/operators/copy.h"

namespace jitquant::runtime {

// A slot is free again after the last instruction that reads it. That instruction's own result goes
// elsewhere, since it may overwrite a constant that it still needs.
CompiledProgram::CompiledProgram(const Program& program, int64_t operands, int64_t constants) {
  const int64_t count = std::ssize(program.instructions);
  check(count > 0, "a program needs an instruction");
  std::array<int64_t, kMaxInstructions> lastReaders{}, busyUntil;
  for (int64_t i = 0; i < count; ++i) {
    const auto& [opcode, arguments] = program.instructions[i];
    check(opcode != Opcode::Operand || arguments[0] < operands, "the program's operand ", arguments[0],
          " is missing");
    check(opcode != Opcode::Channel || arguments[0] < constants, "the program's constant ", arguments[0],
          " is missing");
    for (int64_t j = 0; j < arityOf(opcode); ++j) lastReaders[arguments[j]] = i;
  }
  steps_.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    Step step{program.instructions[i], 0};
    for (int64_t& argument : std::span(step.instruction.arguments, arityOf(step.instruction.opcode)))
      argument = steps_[argument].slot;
    while (step.slot < slots_ && busyUntil[step.slot] >= i) ++step.slot;
    slots_ = std::max(slots_, step.slot + 1);
    busyUntil[step.slot] = lastReaders[i];
    steps_.push_back(step);
  }
}

InputRows stridedRows(Context& context, const void* data, std::vector<Dim> dims, int64_t channelStride) {
  std::ranges::reverse(dims);
  size_t kept = 0;
  for (const Dim dim : dims) {
    if (dim.size == 1) continue;
    if (kept > 0 && dim.stride == dims[kept - 1].size * dims[kept - 1].stride) {
      dims[kept - 1].size *= dim.size;
    } else {
      dims[kept++] = dim;
    }
  }
  InputRows rows{data, kept > 0 ? dims[0].stride : 0, {}, channelStride};
  if (kept > 1) rows.dims = context.keep(std::move(dims)).data(), rows.rank = static_cast<int64_t>(kept);
  return rows;
}

const Pointwise& Pointwise::identity() {
  static const Pointwise copy{{Program{{{Opcode::Operand}}}, 1, 0}};
  return copy;
}

Sizes Pointwise::outputShape(std::span<const Tensor> operands) {
  Sizes sizes;
  for (const Tensor& operand : operands) broadcast(sizes, operand.sizes);
  return sizes;
}

// The kernel's channels are the output's innermost dimensions, as far as every operand has one stride for
// them.
Launch<PointwiseParams> Pointwise::prepare(Context& context, std::span<const Tensor> operands,
                                           const Tensor& output) const {
  const int64_t rank = output.rank();
  Sizes order = memoryOrderOf(output);
  std::erase_if(order, [&](int64_t dim) { return output.sizes[dim] == 1; });
  const int64_t innermost = order.empty() ? 0 : order.back();
  const auto channelStrideOf = [&](const Tensor& operand) {
    return rank == 0 ? 0 : broadcastStride(operand, innermost, rank);
  };
  int64_t channels = 1;
  while (!order.empty() && std::ranges::all_of(operands, [&](const Tensor& operand) {
    return broadcastStride(operand, order.back(), rank) == channels * channelStrideOf(operand);
  })) {
    channels *= output.sizes[order.back()];
    order.pop_back();
  }
  PointwiseParams params{program.params(), output.numel() / channels, channels, output.as<float>()};
  for (size_t i = 0; i < operands.size(); ++i) {
    std::vector<Dim> dims;
    for (const int64_t dim : order)
      dims.push_back({output.sizes[dim], broadcastStride(operands[i], dim, rank)});
    params.program.operands[i] =
        stridedRows(context, operands[i].data, std::move(dims), channelStrideOf(operands[i]));
  }
  return {context.kernels.pointwise, params, context.threads.count};
}

Results calls::pointwise(Context& context, Arguments& arguments) {
  std::vector<Tensor> operands;
  for (int64_t i = 0; i < kMaxPointwiseOperands; ++i) {
    const OptionalTensor operand = arguments.optionalTensor();
    check(!operand || i == std::ssize(operands), "the program's operand ", operands.size(), " is missing");
    if (operand) operands.push_back(asFloats(context, *operand, "an operand", Accepts::Promoted));
  }
  const Pointwise op{{Program::from(arguments.list()), std::ssize(operands), 0}};
  const Sizes sizes = op.outputShape(operands);
  const auto whole =
      arguments.flag()
          ? operands.end()
          : std::ranges::find_if(operands, [&](const Tensor& operand) { return operand.hasSizes(sizes); });
  const Tensor result =
      whole == operands.end()
          ? context.result(sizes)
          : context.allocate(sizes, denseStrides(sizes, memoryOrderOf(*whole)), DType::Float);
  if (result.numel() > 0) op.prepare(context, operands, result).run(context.threads);
  return {result};
}

}  // namespace jitquant::runtime
