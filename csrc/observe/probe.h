// A probe watches one activation during calibration. It wraps either a user's observer, which it
// shields from tensors that are empty, not float32 or not finite, or a histogram of our own.
#pragma once

#include "ir/builder.h"
#include "ir/program.h"
#include "observe/channels.h"
#include "observe/covariance.h"
#include "observe/histogram.h"

namespace jitquant {

struct SeenValues {
  bool floats = false;  // finite float32 values
  bool otherDtype = false;
  bool nonFinite = false;
};

struct SeenChannels {
  ChannelStats stats;
  int64_t calls;
  std::vector<int64_t> extent;  // the mean size of each dimension after the channels, if any
};

// Makes probes that share their types, in the compilation unit of `owner`.
class ProbeFactory {
 public:
  explicit ProbeFactory(Module owner) : owner_(std::move(owner)) {}

  // Holds only stock ops. Has forward(x), and a copy of the observer as `observer`.
  Module around(const Module& observer);
  // Calls into this library, so it never leaves the process.
  // One with learned qparams keeps those, whatever it sees. It has forward(x), and add_covariance(x).
  Module withHistogram(ChannelAxis axis, const std::optional<LearnedQParams>& learned);

 private:
  Module owner_;
  std::unordered_map<const c10::ivalue::Object*, Module> prototypes_;
};

SeenValues seenValuesOf(const Module& probe);

// Empty unless the probe has a histogram, and saw finite tensors that agree in their channels.
std::optional<SeenChannels> seenChannelsOf(const Module& probe);

// Empty unless its add_covariance saw a batch of finite images.
std::optional<Covariance> seenCovarianceOf(const Module& probe);

// For a probe with a histogram; see Histogram::shareLost.
double shareLostOf(const Module& probe, double scale);

std::optional<LearnedQParams> learnedQParamsOf(const Module& probe);
UInt8QParams chosenQParamsOf(const Module& probe, const std::string& path);

// A trial's table has three doubles a layer: the energy of its output, that of its error, and its switch.
constexpr int64_t kTrialColumns = 3;
Value* insertSwitch(Builder& builder, Value* table, int64_t row);
void insertErrorRecord(Builder& builder, Value* exact, Value* rounded, Value* table, int64_t row);

}  // namespace jitquant
