// Prints what one core can do at most: int8 multiply-adds a second on registers alone, and bytes a second
// from memory.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <vector>

#include "runtime/vec/vec.h"

#if defined(__AMX_INT8__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime/vec/amx.h"
#endif

using namespace jitquant::runtime;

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

constexpr int kSteps = 1 << 16;  // short enough that some round is not interrupted

// 0 without AMX.
double tileRate() {
#if defined(__AMX_INT8__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) return 0;
  const TileScope scope;
  return bestRate(4.0 * kTileRows * kTileBytes * kSteps, [] {
    for (int step = 0; step < kSteps; ++step)
      multiplyTiles<0, 4, 6>(), multiplyTiles<1, 4, 7>(), multiplyTiles<2, 5, 6>(), multiplyTiles<3, 5, 7>();
  });
#else
  return 0;
#endif
}

double vectorRate() {
  constexpr int kSums = kRegisters / 2 + 2;
  return bestRate(8.0 * kLanes * kSums * kSteps, [] {
    Ints sums[kSums] = {};
    const Ints first = sink, second = sink;
    for (int step = 0; step < kSteps; ++step) {
      // Where a product takes several instructions, the compiler would do one for equal operands only once.
      JITQUANT_UNROLL
      for (Ints& sum : sums)
        sum = kHasDot4 ? dot(sum, first, second, second, first) : dot(sum, sum, first, sum, second);
    }
    for (const Ints& sum : sums) sink = sum;
  });
}

}  // namespace

int main() {
  std::cout << std::max(vectorRate(), tileRate()) << "\n";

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
