// Reading rows of channels that lie in memory in any way.
#pragma once

#include "runtime/kernels/common/schedule.h"

namespace jitquant::runtime {
namespace {

inline int64_t elementBytesOf(const QParams& qparams) {
  return qparams.scales ? 1 : sizeof(float);
}

// The channels adjoin, and the rows are one stride apart.
inline bool isMatrix(const InputRows& rows) {
  return rows.channelStride == 1 && !rows.dims;
}

// `count` rows from some row on, which are `stride` apart.
struct EvenRows {
  int64_t offset, stride, count;
};

inline EvenRows evenRowsAt(const InputRows& rows, int64_t row, int64_t maxCount) {
  if (!rows.dims) return {row * rows.stride, rows.stride, maxCount};
  EvenRows even{0, rows.dims[0].stride, min(maxCount, rows.dims[0].size - row % rows.dims[0].size)};
  for (int64_t i = 0; i < rows.rank; row /= rows.dims[i++].size)
    even.offset += row % rows.dims[i].size * rows.dims[i].stride;
  return even;
}

inline const uint8_t* addressOf(const InputRows& rows, int64_t row, int64_t channel = 0) {
  return static_cast<const uint8_t*>(rows.data) +
         (evenRowsAt(rows, row, 1).offset + channel * rows.channelStride) * elementBytesOf(rows.qparams);
}

// value = element * scale + bias
struct Affine {
  Floats scale = splat(1), bias = {};
};

inline Affine dequantizationOf(const QParams& qparams, int64_t channel, int64_t lanes) {
  if (!qparams.scales) return {};
  const Floats scale = load(qparams.scales + channel, lanes);
  return {scale, -load(qparams.zeroPoints + channel, lanes) * scale};
}

// Some rows and channels of a tensor. In a buffer, each row takes `vectors` vectors.
struct Area {
  int64_t row, rows, channel, width, vectors;
};

// The CPU cannot follow a stream for each plane of an NCHW tensor. It goes to L2, since planes whose size is
// a power of two share a set of L1.
inline void prefetchInPlane(const void* element) {
  prefetchToL2(static_cast<const uint8_t*>(element) + 4 * kCacheLine);
}

template <typename Element>
void loadEvenRows(const Element* first, const EvenRows& even, int64_t channelStride, const Area area,
                  Floats* buffer) {
  const int64_t stride = even.stride, count = even.count, vectors = area.vectors;
  if (channelStride == 1) {
    for (int64_t i = 0; i < count; ++i) {
      forVectors(area.width, [=](int64_t start, int64_t lanes) {
        buffer[i * vectors + start / kLanes] = load(first + i * stride + start, lanes);
      });
    }
    return;
  }
  for (int64_t start = 0; start < area.width; start += kLanes, ++buffer) {
    const int64_t lanes = min(kLanes, area.width - start);
    const Element* own = first + start * channelStride;
    if (channelStride == 0) {
      for (int64_t i = 0; i < count; ++i) buffer[i * vectors] = splat(own[i * stride]);
    } else if (stride == 1 && count > 2) {
      // One panel of a transposed matrix is followed by the next, and not by more of its short rows.
      const int64_t ahead = count * sizeof(Element) <= 4 * kCacheLine && area.width <= kPanelWidth
                                ? kPanelWidth * channelStride
                                : 4 * kCacheLine / sizeof(Element);
      int64_t row = 0;
      for (; lanes == kLanes && row + kLanes <= count; row += kLanes) {
        Floats square[kLanes];
        JITQUANT_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) {
          prefetchToL2(own + lane * channelStride + row + ahead);
          square[lane] = load(own + lane * channelStride + row);
        }
        transpose(square);
        JITQUANT_UNROLL
        for (int i = 0; i < kLanes; ++i) buffer[(row + i) * vectors] = square[i];
      }
      for (; row < count; row += kLanes) {
        Floats square[kLanes];
        for (int64_t lane = 0; lane < kLanes; ++lane) {
          prefetchInPlane(own + lane * channelStride + row);
          square[lane] = lane < lanes ? load(own + lane * channelStride + row, count - row) : Floats{};
        }
        transpose(square);
        for (int64_t i = 0; i < min(kLanes, count - row); ++i) buffer[(row + i) * vectors] = square[i];
      }
    } else {
      for (int64_t i = 0; i < count; ++i) {
        buffer[i * vectors] = Floats{};
        auto* floats = reinterpret_cast<LooseFloat*>(buffer + i * vectors);
        for (int64_t lane = 0; lane < lanes; ++lane) floats[lane] = own[i * stride + lane * channelStride];
      }
    }
  }
}

// Converts the elements to floats, but does not dequantize them.
[[gnu::noinline]] inline void loadElements(const InputRows& rows, const Area& area, Floats* buffer) {
  for (int64_t done = 0; done < area.rows;) {
    const EvenRows even = evenRowsAt(rows, area.row + done, area.rows - done);
    const int64_t offset = even.offset + area.channel * rows.channelStride;
    Floats* own = buffer + done * area.vectors;
    rows.qparams.scales
        ? loadEvenRows(static_cast<const uint8_t*>(rows.data) + offset, even, rows.channelStride, area, own)
        : loadEvenRows(static_cast<const float*>(rows.data) + offset, even, rows.channelStride, area, own);
    done += even.count;
  }
}

inline void loadValues(const InputRows& rows, const Area area, Floats* buffer) {
  loadElements(rows, area, buffer);
  if (!rows.qparams.scales) return;
  for (int64_t start = 0; start < area.width; start += kLanes, ++buffer) {
    // A tensor that is broadcast over the channels has the qparams of one.
    const Affine affine = rows.channelStride == 0
                              ? Affine{splat(rows.qparams.scales[0]),
                                       splat(-rows.qparams.zeroPoints[0] * rows.qparams.scales[0])}
                              : dequantizationOf(rows.qparams, area.channel + start, area.width - start);
    for (int64_t i = 0; i < area.rows * area.vectors; i += area.vectors)
      buffer[i] = fma(buffer[i], affine.scale, affine.bias);
  }
}

}  // namespace
}  // namespace jitquant::runtime
