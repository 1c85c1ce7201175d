#include "support.h"

namespace jitquant::runtime {
namespace {

TEST(Gates, StepEachKindOfCell) {
  onEveryIsa(60, [](const Kernels& kernels, Dice& dice) {
    const auto cell = dice.any<Cell>();
    const int64_t rows = dice.between(1, 4), width = dice.between(1, 70), gates = gatesOf(cell) * width;
    const float reach = dice.oneIn(4) ? 200 : 3;
    const Floats x = dice.reals(rows * gates, -reach, reach), h = dice.reals(rows * gates);
    Floats hidden = dice.reals(rows * width), memory = dice.reals(rows * width);
    Doubles nextHidden, nextMemory(memory.begin(), memory.end());
    for (int64_t i = 0; i < rows * width; ++i) {
      const auto at = [&](int64_t gate) { return i / width * gates + gate * width + i % width; };
      const auto sum = [&](int64_t gate) { return double{x[at(gate)]} + h[at(gate)]; };
      const auto open = [&](int64_t gate) { return 1 / (1 + std::exp(-sum(gate))); };
      if (cell == Cell::Lstm) {
        nextMemory[i] = open(1) * memory[i] + open(0) * std::tanh(sum(2));
        nextHidden.push_back(open(3) * std::tanh(nextMemory[i]));
      } else if (cell == Cell::Gru) {
        nextHidden.push_back((1 - open(1)) * std::tanh(x[at(2)] + open(0) * h[at(2)]) + open(1) * hidden[i]);
      } else {
        nextHidden.push_back(cell == Cell::Tanh ? std::tanh(sum(0)) : std::max(0.0, sum(0)));
      }
    }
    runKernel(kernels.gates, {cell, rows, width, x.data(), h.data(), hidden.data(), memory.data()},
              threadsOf(1));
    expectNear(nextHidden, hidden, 1e-4);
    expectNear(nextMemory, memory, 1e-4);
  });
}

}  // namespace
}  // namespace jitquant::runtime
