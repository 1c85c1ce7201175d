#include "runtime/operators/calls.h"
#include "runtime/operators/stacked.h"

namespace jitquant::runtime {

Results calls::rotate(Context& context, Arguments& arguments) {
  const Stacked input = Stacked::ofRows(context, arguments.tensor(), 1, "the input");
  const int64_t width = input.size(-1);
  // The kernel reads whole rows, so factors that are broadcast along a row are written out.
  const auto nextFactors = [&](const char* role) {
    const Tensor factors = arguments.tensor();
    Sizes sizes = copyOf(factors.sizes);
    broadcast(sizes, std::array{width});
    if (factors.hasSizes(sizes)) return Stacked::ofRows(context, factors, 1, role);
    const Tensor copy = context.temporary(sizes);
    copyElements(asFloats(context, factors, role, Accepts::Promoted), copy);
    return Stacked{copy, 1};
  };
  const std::array operands{input, nextFactors("the cosines"), nextFactors("the sines")};
  Sizes sizes;
  for (const Stacked& operand : operands) {
    check(operand.size(-1) == width && width % 2 == 0, "a rotation needs rows of one even width, but got ",
          width, " and ", operand.size(-1));
    broadcast(sizes, operand.tensor.sizes);
  }
  const Tensor result = context.result(sizes);
  if (result.numel() == 0) return {result};
  sizes.pop_back();
  const std::array offsets{operands[0].offsetsIn(sizes), operands[1].offsetsIn(sizes),
                           operands[2].offsetsIn(sizes)};
  std::vector<RopeRow> rows(offsets[0].size());
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto rowOf = [&](size_t operand) {
      return operands[operand].tensor.as<float>() + offsets[operand][i];
    };
    rows[i] = {rowOf(0), rowOf(1), rowOf(2), result.as<float>() + i * width};
  }
  runKernel(context.kernels.rope, {rows.data(), std::ssize(rows), width}, context.threads);
  return {result};
}

}  // namespace jitquant::runtime
