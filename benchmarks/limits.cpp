// Prints what one core can do at most: int8 multiply-adds a second on registers alone, and bytes a second
// from memory.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <vector>

#include "runtime/vec/vec.h"

namespace {

template <typename Work>
double medianRate(double amount, Work work) {
  std::vector<double> rates;
  for (int round = 0; round < 21; ++round) {
    const auto start = std::chrono::steady_clock::now();
    work();
    rates.push_back(amount / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

volatile Ints sink;

}  // namespace

int main() {
  constexpr int kSums = kRegisters / 2 + 2, kSteps = 1 << 20;
  std::cout << medianRate(8.0 * kLanes * kSums * kSteps, [] {
    Ints sums[kSums] = {};
    const Ints first = sink, second = sink;
    for (int step = 0; step < kSteps; ++step) {
      // Where a product takes several instructions, the compiler would do one for equal operands only once.
      JITQUANT_UNROLL
      for (Ints& sum : sums)
        sum = kDotsOnce ? dot(sum, first, second, second, first) : dot(sum, sum, first, sum, second);
    }
    for (const Ints& sum : sums) sink = sum;
  }) << "\n";

  constexpr size_t kBytes = 256 << 20, kAhead = 4096;
  const std::vector<char> memory(kBytes + kAhead, 1);
  std::cout << medianRate(kBytes, [&] {
    Ints sum{};
    for (size_t i = 0; i < kBytes; i += 64) {
      __builtin_prefetch(&memory[i + kAhead], 0, 2);
      sum += loadInts(&memory[i]);
    }
    sink = sum;
  }) << "\n";
}
