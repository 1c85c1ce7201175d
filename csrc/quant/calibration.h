// The probes of one module. They are submodules of its bookkeeping module, and each layer knows its own by
// number.
#pragma once

#include "observe/probe.h"
#include "quant/settings.h"
#include "transforms/canonical/learned_qparams.h"

namespace jitquant {

std::string probeName(int64_t probe);

// Calls a probe on each activation that a static layer reads or writes and, with our own statistics, on the
// input of each linear or recurrent layer. `bookkeeping` is the root's attribute
// `name`. A method that forward calls shares forward's probes, so that running forward calibrates both.
// With `watchesCovariances`, the probe of a convolution's input also gathers what error feedback needs.
void insertProbes(Program& program, Layers& layers, const Settings& settings, bool watchesCovariances,
                  const LearnedRanges& learned, StaticValues& statics, Module& bookkeeping,
                  const std::string& name);

// What the probes have seen.
class Calibration {
 public:
  Calibration(Module bookkeeping, const Layers& layers);

  SeenValues seenValues(int64_t probe) const;
  // Empty unless the tensors had this many dimensions after their channels.
  std::optional<SeenChannels> channels(int64_t probe, int64_t spatialDims) const;
  std::optional<Covariance> covariance(int64_t probe, int64_t spatialDims) const;  // likewise
  std::optional<int64_t> outputLength(const Layer& layer) const;  // the mean, for a 1-D convolution
  std::optional<LearnedQParams> learnedQParams(int64_t probe) const;
  bool hasReached(const Layer& layer) const;
  UInt8QParams qparams(int64_t probe);
  // Whether 8 bits would round most values to zero. Spectra and the like span many orders of magnitude, and
  // their small values matter, though no SQNR shows it.
  bool spansTooMuch(int64_t probe);

  // A probe that stands for the values of another after a transform, which gives their channels and qparams.
  int64_t derive(int64_t probe, SeenChannels channels, UInt8QParams qparams);

 private:
  struct Derived {
    int64_t from;
    SeenChannels channels;
  };

  Module moduleOf(int64_t probe) const;

  std::vector<Derived> derived_;  // the probes -1, -2 and so on
  Module bookkeeping_;
  std::unordered_map<int64_t, std::string> paths_;
  std::unordered_map<int64_t, UInt8QParams> qparams_;
};

// A weighted layer that calibration never reached takes the probes of the same layer in another method.
void borrowProbes(Layers& layers, const Calibration& calibration, StaticValues& statics);

}  // namespace jitquant
