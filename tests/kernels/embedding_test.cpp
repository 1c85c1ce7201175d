#include "runtime/packing.h"
#include "support.h"

namespace jitquant::runtime {
namespace {

TEST(Bags, ReduceRowsOfEitherWidth) {
  onEveryIsa(100, [](const Kernels& kernels, Dice& dice) {
    const int64_t bits = dice.among({4, 8}), rows = dice.between(1, 20), width = dice.between(2, 90),
                  bags = dice.between(0, 9), rowBytes = tableRowBytes(width, WeightType(bits)),
                  skipped = dice.between(-1, 1), top = (1 << bits) - 1;
    // A row that spans whole values packs without loss.
    Floats table;
    Bytes packed(rows * rowBytes);
    for (int64_t row = 0; row < rows; ++row) {
      const float step = dice.real(0.001F, 0.01F), lowest = dice.real(-1, 1);
      for (int64_t i = 0; i < width; ++i)
        table.push_back(lowest + step * static_cast<float>(i < 2 ? i * top : dice.between(0, top)));
      packTableRow(&table[row * width], width, WeightType(bits), &packed[row * rowBytes]);
    }
    const auto mode = dice.any<BagMode>();
    const bool areSingle = dice.oneIn(4), hasFactors = mode == BagMode::Sum && dice.oneIn(2);
    std::vector<int64_t> indices, starts{0};
    Floats factors, got(bags * width, NAN);
    Doubles want(bags * width);
    for (int64_t bag = 0; bag < bags; ++bag) {
      double size = 0;
      for (int64_t left = areSingle ? 1 : dice.between(0, 25); left > 0; --left) {
        indices.push_back(dice.between(0, rows - 1));
        factors.push_back(hasFactors ? dice.real(-2, 2) : 1);
        size += indices.back() != skipped;
        for (int64_t i = 0; indices.back() != skipped && i < width; ++i) {
          const double x = table[indices.back() * width + i] * factors.back();
          double& sum = want[bag * width + i];
          sum = size == 1               ? x
                : mode == BagMode::Max  ? std::max(sum, x)
                : mode == BagMode::Mean ? sum + (x - sum) / size
                                        : sum + x;
        }
      }
      starts.push_back(std::ssize(indices));
    }
    runKernel(kernels.embedding,
              {packed.data(), WeightType(bits), width, rowBytes, indices.data(),
               areSingle ? nullptr : starts.data(), bags, skipped, hasFactors ? factors.data() : nullptr,
               mode, got.data()},
              threadsOf(3));
    expectNear(want, got, 1e-4);
  });
}

}  // namespace
}  // namespace jitquant::runtime
