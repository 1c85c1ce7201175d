// The probes of one module. They are submodules of a bookkeeping, and each layer knows its own by number.
#pragma once

#include "observe/probe.h"
#include "quant/settings.h"

namespace jitquant {

std::string probeName(int64_t probe);

// Calls a probe on each activation that a static layer reads or writes. `bookkeeping` is the root's attribute
// `name`. A method that forward calls shares forward's probes, so that running forward calibrates both.
void insertProbes(Program& program, Layers& layers, const Settings& settings, StaticValues& statics,
                  Module& bookkeeping, const std::string& name);

// What the probes have seen.
class Calibration {
 public:
  Calibration(Module bookkeeping, const Layers& layers);

  SeenValues seenValues(int64_t probe) const;
  std::optional<ChannelMeans> channelMeans(int64_t probe, int64_t rank) const;
  std::optional<int64_t> outputLength(const Layer& layer) const;  // the mean, for a 1-D convolution
  Grid grid(int64_t probe);
  double shareLost(int64_t probe);

 private:
  Module bookkeeping_;
  std::unordered_map<int64_t, std::string> paths_;
  std::unordered_map<int64_t, Grid> grids_;
};

}  // namespace jitquant
