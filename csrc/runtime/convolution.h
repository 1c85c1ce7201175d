// Runs a convolution of any geometry on the kernels, and lays its weights out for them.
#pragma once

#include "runtime/geometry.h"
#include "runtime/jobs.h"

namespace jitquant::runtime {

using Extents = std::array<int64_t, kAxes>;

// Refuses an input that is too small.
Extents outputExtents(const Geometry& geometry, const Extents& input);

// From torch's layout to [phase][matrix][output][tap][input].
void arrangeWeight(const Geometry& geometry, const float* weight, float* matrices);

struct Convolution {
  Geometry geometry;
  Source input;
  int64_t images;
  Extents extents;  // of the input
  const uint8_t* packed;
  const float* channels;
  Epilogue epilogue;
  int64_t bits = 8;
  const float* gains = nullptr;  // see ConvJob
};

void convolve(const Convolution& convolution, const Kernels& kernels, const Threads& threads);

}  // namespace jitquant::runtime
