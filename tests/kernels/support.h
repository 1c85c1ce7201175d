// Seeded draws, and the ISAs and threads that each kernel is tried on.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "runtime/isa.h"
#include "runtime/operators/launch.h"

namespace jitquant::runtime {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;
using Bytes = std::vector<uint8_t>;

class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % (high - low + 1));
  }
  bool oneIn(int64_t count) { return between(1, count) == 1; }
  float real(float low, float high) {
    return low + (high - low) * static_cast<float>(between(0, 1 << 20)) / (1 << 20);
  }
  int64_t among(std::initializer_list<int64_t> values) {
    return values.begin()[between(0, std::ssize(values) - 1)];
  }

  template <typename Enum>
  Enum any() {
    return static_cast<Enum>(between(0, static_cast<int64_t>(Enum::Count) - 1));
  }

  Floats reals(int64_t count, float low = -1, float high = 1) {
    Floats values(count);
    for (float& value : values) value = real(low, high);
    return values;
  }

  // At times all of one size and sign, which is the worst for sums of 16 bits.
  Floats weights(int64_t count) { return oneIn(5) ? Floats(count, oneIn(2) ? 1.F : -1.F) : reals(count); }

  Bytes values(int64_t count) {
    Bytes values(count, 255);
    if (!oneIn(5)) std::ranges::generate(values, [&] { return between(0, 255); });
    return values;
  }

 private:
  std::mt19937_64 engine_;
};

inline ThreadPool threadsOf(int64_t count) {
  return {count, [](int64_t tasks, ThreadPool::Body body, void* context) {
            std::vector<std::jthread> workers;
            for (int64_t task = 0; task < tasks; ++task) workers.emplace_back(body, task, task + 1, context);
          }};
}

extern const Kernels avx2_vnni_evex, amx_model;

// The runtime's ISAs, and two that CMakeLists.txt builds for any CPU with AVX-512 VNNI.
inline std::vector<Isa> testedIsas() {
  std::vector<Isa> isas = allIsas();
#ifdef __x86_64__
  const auto hasAvx512Vnni = std::ranges::find(isas, "avx512_vnni", &Isa::name)->isUsable;
  isas.push_back({"avx2_vnni_evex", &avx2_vnni_evex, hasAvx512Vnni});
  isas.push_back({"amx_model", &amx_model, hasAvx512Vnni});
#endif
  return isas;
}

// Calls `trial(kernels, dice)` with each seed, on each ISA that this CPU has.
template <typename Trial>
void onEveryIsa(int seeds, const Trial& trial) {
  for (const Isa& isa : testedIsas()) {
    if (!isa.isUsable()) continue;
    for (int seed = 0; seed < seeds && !testing::Test::HasFailure(); ++seed) {
      SCOPED_TRACE(testing::Message() << isa.name << ", seed " << seed);
      Dice dice(seed);
      trial(*isa.kernels, dice);
    }
  }
}

// Expects the same bits from `resultOf(kernels, dice)` on AVX-512 VNNI as on AMX and on its software model.
template <typename ResultOf>
void expectAmxLikeVnni(int seeds, const ResultOf& resultOf) {
  const std::vector<Isa> isas = testedIsas();
  const auto vnni = std::ranges::find(isas, "avx512_vnni", &Isa::name);
  if (vnni == isas.end() || !vnni->isUsable()) GTEST_SKIP() << "needs AVX-512 VNNI";
  for (const Isa& isa : isas) {
    for (int seed = 0; isa.name.starts_with("amx") && isa.isUsable() && seed < seeds; ++seed) {
      Dice first(seed), second(seed);
      ASSERT_TRUE(resultOf(*vnni->kernels, first) == resultOf(*isa.kernels, second))
          << isa.name << ", seed " << seed;
    }
  }
}

inline double largestOf(const Doubles& values) {
  double largest = 0;
  for (const double value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

inline void expectNear(const Doubles& want, const Floats& got, double tolerance) {
  ASSERT_EQ(want.size(), got.size());
  for (size_t i = 0; i < want.size(); ++i) {
    if (!std::isnan(want[i]) || !std::isnan(got[i])) {
      ASSERT_NEAR(want[i], got[i], tolerance) << "at " << i;
    }
  }
}

}  // namespace jitquant::runtime
