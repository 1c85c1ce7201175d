#include "runtime/operators/calls.h"
#include "runtime/operators/stacked.h"

namespace jitquant::runtime {

Results calls::rotate(Context& context, Arguments& arguments) {
  const Stacked input = Stacked::ofRows(context, arguments.tensor(), 1, "the input");
  const Tensor cosines = arguments.tensor(), sines = arguments.tensor();
  const bool isInterleaved = arguments.flag(), hasFactorPerPair = arguments.flag();
  const int64_t width = input.size(-1), factorWidth = hasFactorPerPair ? width / 2 : width;
  // The kernel reads whole rows, so factors that are broadcast along a row are written out.
  const auto rowsOf = [&](const Tensor& factors, const char* role) {
    Sizes sizes = copyOf(factors.sizes);
    broadcast(sizes, std::array{factorWidth});
    if (factors.hasSizes(sizes)) return Stacked::ofRows(context, factors, 1, role);
    const Tensor copy = context.temporary(sizes);
    copyElements(asFloats(context, factors, role, Accepts::Promoted), copy);
    return Stacked{copy, 1};
  };
  const std::array operands{input, rowsOf(cosines, "the cosines"), rowsOf(sines, "the sines")};
  Sizes sizes;
  for (const Stacked& operand : operands) {
    check((&operand == operands.data() || operand.size(-1) == factorWidth) && width % 2 == 0,
          "a rotation needs rows of one even width, but got ", width, " and ", operand.size(-1));
    broadcast(sizes, operand.outer());
  }
  sizes.push_back(width);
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
  runKernel(context.kernels.rope, {rows.data(), std::ssize(rows), width, isInterleaved, hasFactorPerPair},
            context.threads);
  return {result};
}

}  // namespace jitquant::runtime
