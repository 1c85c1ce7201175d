// The shape of a convolution, and how its weights become matrices. The quantizer reads this too.
//
// A transposed convolution is one ordinary convolution for each phase: each remainder of an output's position
// by the stride. Narrow groups share a matrix, with zeros between them, so that they fill its panel.
#pragma once

#include <array>
#include <numeric>
#include <span>
#include <vector>

#include "runtime/check.h"
#include "runtime/format.h"

namespace jitquant::runtime {

struct Window {
  int64_t size = 1, stride = 1, dilation = 1;
  int64_t before = 0, after = 0;  // the padding; if transposed, what is cut off the result

  int64_t span() const { return dilation * (size - 1) + 1; }
  int64_t tapStep() const { return stride / std::gcd(stride, dilation); }  // between the taps of a phase
};

struct Geometry {
  static constexpr size_t kLeadingFields = 5, kFieldsOfWindow = 5;

  bool transposed = false;
  bool batched = false;  // an input without a batch dimension is refused
  int64_t groups = 1, inputChannels = 1, outputChannels = 1;
  int64_t dims = 0;
  std::array<Window, kAxes> windows = {};  // the last `dims` are in use

  static Geometry from(std::span<const int64_t> fields) {
    check(fields.size() >= kLeadingFields && (fields.size() - kLeadingFields) % kFieldsOfWindow == 0 &&
              fields.size() <= kLeadingFields + kAxes * kFieldsOfWindow,
          "a geometry cannot have ", fields.size(), " numbers");
    Geometry geometry{
        fields[0] != 0, fields[1] != 0,
        fields[2],      fields[3],
        fields[4],      static_cast<int64_t>((fields.size() - kLeadingFields) / kFieldsOfWindow)};
    const int64_t* next = fields.data() + kLeadingFields;
    for (int64_t axis = kAxes - geometry.dims; axis < kAxes; ++axis, next += kFieldsOfWindow)
      geometry.windows[axis] = {next[0], next[1], next[2], next[3], next[4]};
    check(geometry.isValid(), "the convolution's geometry is out of range");
    return geometry;
  }

  std::vector<int64_t> fields() const {
    std::vector<int64_t> all{transposed, batched, groups, inputChannels, outputChannels};
    for (const Window& window : std::span(windows).last(dims))
      all.insert(all.end(), {window.size, window.stride, window.dilation, window.before, window.after});
    return all;
  }

  // Within these limits no size overflows.
  bool isValid() const {
    const auto isWithin = [](int64_t value, int64_t low, int64_t high) {
      return value >= low && value <= high;
    };
    for (const Window& window : windows) {
      constexpr int64_t kMaxSpan = 1 << 16, kMaxStride = 1 << 12;
      const int64_t minPadding = transposed ? -kMaxSpan : 0;
      if (!isWithin(window.size, 1, kMaxSpan) || !isWithin(window.dilation, 1, kMaxSpan) ||
          window.span() > kMaxSpan || !isWithin(window.stride, 1, kMaxStride) ||
          !isWithin(window.before, 0, kMaxSpan) || !isWithin(window.after, minPadding, kMaxSpan))
        return false;
    }
    return isWithin(inputChannels, 1, 1 << 24) && isWithin(outputChannels, 1, 1 << 24) && groups >= 1 &&
           inputChannels % groups == 0 && outputChannels % groups == 0 && taps() <= kMaxK &&
           phases() <= kMaxK && gemmK() <= kMaxK;
  }

  bool isDepthwise() const {
    return !transposed && groups > 1 && groups == inputChannels && groups == outputChannels;
  }

  int64_t phases() const {
    return transposed ? windows[0].stride * windows[1].stride * windows[2].stride : 1;
  }
  int64_t tapsOf(const Window& window) const {
    return transposed ? ceilDiv(window.size, window.tapStep()) : window.size;
  }
  int64_t taps() const { return tapsOf(windows[0]) * tapsOf(windows[1]) * tapsOf(windows[2]); }

  // Those of one phase.
  int64_t matrices() const {
    int64_t merged = isDepthwise() ? 1 : std::max<int64_t>(1, kPanelWidth / (outputChannels / groups));
    while (groups % merged != 0) --merged;
    return groups / merged;
  }

  // The sizes of each matrix.
  int64_t gemmN() const { return outputChannels / matrices(); }
  int64_t gemmK() const { return taps() * (inputChannels / matrices()); }
};

}  // namespace jitquant::runtime
