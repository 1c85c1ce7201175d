#include "runtime/paths.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/check.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace jitquant::runtime {

extern const Kernels portable, avx2, avx2_vnni, avx512, avx512_vnni, neon_dot;

std::vector<Path> allPaths() {
#if defined(__x86_64__)
  const bool hasAvx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool hasAvx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  return {{"portable", &portable, true},
          {"avx2", &avx2, hasAvx2},
          {"avx2_vnni", &avx2_vnni, hasAvx2 && (features & bit_AVXVNNI)},
          {"avx512", &avx512, hasAvx512},
          {"avx512_vnni", &avx512_vnni, hasAvx512 && __builtin_cpu_supports("avx512vnni")}};
#elif defined(__aarch64__) && defined(__APPLE__)
  int hasDot = 0;
  size_t size = sizeof(hasDot);
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &hasDot, &size, nullptr, 0);
  return {{"portable", &portable, true}, {"neon_dot", &neon_dot, hasDot != 0}};
#elif defined(__aarch64__)
  return {{"portable", &portable, true}, {"neon_dot", &neon_dot, (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0}};
#else
  return {{"portable", &portable, true}};
#endif
}

Path choosePath(const std::vector<Path>& paths, std::string_view cap) {
  auto path = cap.empty() ? paths.end() - 1 : std::ranges::find(paths, cap, &Path::name);
  if (path == paths.end()) {
    std::string names;
    for (const Path& known : paths) names.append(names.empty() ? "" : ", ").append(known.name);
    refuse("JITQUANT_ISA is '", cap, "', but on this kind of CPU it must be one of ", names);
  }
  while (!path->runsHere) --path;
  return *path;
}

const Path& activePath() {
  static const Path path = [] {
    const char* cap = std::getenv("JITQUANT_ISA");
    return choosePath(allPaths(), cap ? cap : "");
  }();
  return path;
}

}  // namespace jitquant::runtime
