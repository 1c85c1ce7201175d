#include "runtime/isa.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "runtime/check.h"

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace jitquant::runtime {

extern const Kernels portable, avx2, avx2_vnni, avx512, avx512_vnni, amx, neon, neon_dot, neon_i8mm;

namespace {

bool always() {
  return true;
}

#if defined(__x86_64__)

struct ExtendedFeatures {
  explicit ExtendedFeatures(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }

  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool hasAvx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool hasAvxVnni() {
  return hasAvx2() && (ExtendedFeatures(1).eax & bit_AVXVNNI);
}

bool hasAvx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool hasAvx512Vnni() {
  return hasAvx512() && __builtin_cpu_supports("avx512vnni");
}

// Linux lets a process use the tile registers only on request. An old kernel or a small signal stack makes it
// refuse, and a tile instruction would then be fatal.
bool hasAmx() {
#ifdef __linux__
  constexpr unsigned kTileAndInt8 = 3U << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return hasAvx512Vnni() && (ExtendedFeatures(0).edx & kTileAndInt8) == kTileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0 && agreeOnOneGemm(amx, avx512_vnni);
#else
  return false;
#endif
}

#elif defined(__aarch64__) && defined(__APPLE__)

bool hasFeature(const char* name) {
  int value = 0;
  size_t size = sizeof(value);
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
}

bool hasDotProduct() {
  return hasFeature("hw.optional.arm.FEAT_DotProd");
}

bool hasI8mm() {
  return hasDotProduct() && hasFeature("hw.optional.arm.FEAT_I8MM");
}

#elif defined(__aarch64__) && defined(__linux__)

bool hasDotProduct() {
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}

bool hasI8mm() {
  return hasDotProduct() && (getauxval(AT_HWCAP2) & HWCAP2_I8MM);
}

#elif defined(__aarch64__)

// We know no way to ask this system.
bool hasDotProduct() {
  return false;
}

bool hasI8mm() {
  return false;
}

#endif

}  // namespace

// The sizes leave a partial tile in each dimension.
bool agreeOnOneGemm(const Kernels& first, const Kernels& second) {
  constexpr int64_t kRows = 40, kN = 40, kK = 72;
  std::vector<uint8_t> packed(packedBytes(kN, kK, WeightType::Int8)), input(kRows * kK);
  std::iota(packed.begin(), packed.end(), uint8_t{0});
  std::iota(input.begin(), input.end(), uint8_t{0});
  const std::vector<float> scales(kK, 1), zeroPoints(kK);
  const auto productWith = [&](const Kernels& kernels) {
    std::vector<float> output(kRows * kN);
    const LinearParams params{.input = {input.data(), kK, {scales.data(), zeroPoints.data()}},
                              .rows = kRows,
                              .weights = {packed.data(), WeightType::Int8, kN, kK},
                              .epilogue = {.output = {output.data(), kN}}};
    const Schedule schedule = kernels.linear.schedule(params, 1);
    struct alignas(kCacheLine) Line {};
    std::vector<Line> workspace(ceilDiv(schedule.workspaceBytes, kCacheLine));
    kernels.linear.run(params, schedule, workspace.data(), {0, schedule.tasks});
    return output;
  };
  return productWith(first) == productWith(second);
}

std::vector<Isa> allIsas() {
  return {
      {"portable", &portable, always},
#if defined(__x86_64__)
      {"avx2", &avx2, hasAvx2},        {"avx2_vnni", &avx2_vnni, hasAvxVnni},
      {"avx512", &avx512, hasAvx512},  {"avx512_vnni", &avx512_vnni, hasAvx512Vnni},
      {"amx", &amx, hasAmx},
#elif defined(__aarch64__)
      {"neon", &neon, always},
      {"neon_dot", &neon_dot, hasDotProduct},
      {"neon_i8mm", &neon_i8mm, hasI8mm},
#endif
  };
}

Isa chooseIsa(const std::vector<Isa>& isas, std::string_view cap) {
  auto isa = cap.empty() ? isas.end() - 1 : std::ranges::find(isas, cap, &Isa::name);
  if (isa == isas.end()) {
    std::string names;
    for (const Isa& known : isas) names.append(names.empty() ? "" : ", ").append(known.name);
    refuse("JITQUANT_ISA is '", cap, "', but on this kind of CPU it must be one of ", names);
  }
  while (!isa->isUsable()) --isa;
  return *isa;
}

const Isa& activeIsa() {
  static const Isa isa = [] {
    const char* cap = std::getenv("JITQUANT_ISA");
    return chooseIsa(allIsas(), cap ? cap : "");
  }();
  return isa;
}

// Where the system does not tell, these are the sizes of a recent server core.
const CacheSizes& cacheSizes() {
  static const CacheSizes sizes = [] {
    CacheSizes found{32 << 10, 1 << 20};
#ifdef _SC_LEVEL2_CACHE_SIZE
    const int64_t l1 = sysconf(_SC_LEVEL1_DCACHE_SIZE), l2 = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (l1 > 0 && l2 > 0) found = {l1, l2};
#endif
    return found;
  }();
  return sizes;
}

}  // namespace jitquant::runtime
