// Prints what one core can do at most: int8 multiply-adds a second on registers alone, and bytes a second
// from memory.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <vector>

#include "runtime/vec/vec.h"

namespace {

template <typename Work>
double bestRate(double amount, Work work) {
  std::vector<double> rates;
  for (int round = 0; round < 21; ++round) {
    const auto start = std::chrono::steady_clock::now();
    work();
    rates.push_back(amount / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return std::ranges::max(rates);
}

volatile Ints sink;

}  // namespace

int main() {
  constexpr int kSums = kRegisters / 2 + 2, kSteps = 1 << 20;
  std::cout << bestRate(8.0 * kLanes * kSums * kSteps, [] {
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

  // One stream alone does not keep the memory busy.
  constexpr size_t kStreams = 8, kLength = (32 << 20) + 576, kBytes = kStreams * kLength, kAhead = 1024;
  const std::vector<char> memory(kBytes + kAhead, 1);
  std::cout << bestRate(kBytes, [&] {
    Ints sum{};
    for (size_t offset = 0; offset < kLength; offset += 64) {
      for (size_t i = offset; i < kBytes; i += kLength) {
        __builtin_prefetch(&memory[i + kAhead], 0, 2);
        sum += loadInts(&memory[i]);
      }
    }
    sink = sum;
  }) << "\n";
}
