#include "runtime/recurrence.h"

#include <algorithm>
#include <memory>
#include <numeric>

namespace jitquant::runtime {

void recur(const Recurrence& recurrence, const Kernels& kernels, const Threads& threads) {
  const auto& [cell, fromInput, fromHidden, input, batchSizes, reverses, hidden, memory, output,
               outputStride] = recurrence;
  const int64_t width = fromHidden.depth, gates = fromHidden.outputs, steps = std::ssize(batchSizes);
  const int64_t rows = std::accumulate(batchSizes.begin(), batchSizes.end(), int64_t{0});
  const auto sums = std::make_unique_for_overwrite<float[]>((rows + batchSizes[0]) * gates);
  float* hiddenSums = sums.get() + rows * gates;
  kernels.linear({.input = {input, fromInput.depth},
                  .rows = rows,
                  .weights = fromInput,
                  .epilogue = {.target = {sums.get(), gates}}},
                 threads);

  LinearJob product{
      .input = {hidden, width}, .weights = fromHidden, .epilogue = {.target = {hiddenSums, gates}}};
  for (int64_t i = 0, done = 0; i < steps; ++i, done += product.rows) {
    product.rows = batchSizes[reverses ? steps - 1 - i : i];
    product.backwards = i % 2 != 0;
    kernels.linear(product, threads);
    const int64_t first = reverses ? rows - done - product.rows : done;
    kernels.gates({cell, product.rows, width, sums.get() + first * gates, hiddenSums, hidden, memory});
    for (int64_t row = 0; output && row < product.rows; ++row)
      std::copy_n(hidden + row * width, width, output + (first + row) * outputStride);
  }
}

}  // namespace jitquant::runtime
