// Chooses the microkernel of a GEMM by the type of its weights and by its shape. The choice never changes the
// bits of the result.
#pragma once

#include "runtime/kernels/border_rows.h"
#include "runtime/kernels/im2col.h"
#include "runtime/kernels/linear_rows.h"
#include "runtime/kernels/patch_rows.h"
#include "runtime/microkernels/float.h"
#include "runtime/microkernels/int4.h"
#include "runtime/microkernels/int8.h"

#ifdef __AVX512VNNI__
#include "runtime/microkernels/amx.h"
#endif
#ifdef JITQUANT_HAS_DOT4
#include "runtime/microkernels/narrow.h"
#endif
#ifdef __ARM_FEATURE_DOTPROD
#include "runtime/microkernels/neon.h"
#endif
#ifdef __ARM_FEATURE_MATMUL_INT8
#include "runtime/microkernels/i8mm.h"
#endif

namespace jitquant::runtime {
namespace {

#ifdef __ARM_FEATURE_DOTPROD
using Int8Microkernel = VectorMicrokernel<NeonDotLoops>;
#else
using Int8Microkernel = VectorMicrokernel<Int8Loops>;
#endif

template <typename Rows>
void selectInt8([[maybe_unused]] int64_t rows, auto visit) {
#ifdef __ARM_FEATURE_MATMUL_INT8
  // By llvm-mca's estimate, interleaving the weights costs what fewer rows would gain.
  if (rows >= 8) return visit(Tag<GemmKernel<Rows, I8mmMicrokernel>>());
#endif
  visit(Tag<GemmKernel<Rows, Int8Microkernel>>());
}

struct LinearSelector {
  static void select(const LinearParams& params, auto visit) {
    const Weights& weights = params.weights;
    if (weights.type == WeightType::Float32) return visit(Tag<GemmKernel<LinearRows, FloatMicrokernel>>());
    if (weights.type == WeightType::Int4)
      return visit(Tag<GemmKernel<LinearRows, VectorMicrokernel<Int4Loops>>>());
    if (!weights.takesFloats) return selectInt8<LinearRows>(params.rows, visit);
    if (params.rows <= 2 * WeightOnlyMicrokernel::kMR && weights.k % WeightOnlyMicrokernel::kKR == 0)
      return visit(Tag<GemmKernel<LinearRows, WeightOnlyMicrokernel>>());
    visit(Tag<GemmKernel<LinearRows, WideningMicrokernel>>());
  }
};

struct ConvSelector {
  static void select(const ConvParams& params, auto visit) {
    const Weights& weights = params.weights;
    if (weights.type == WeightType::Float32) return visit(Tag<GemmKernel<Im2colRows, FloatMicrokernel>>());
    if (weights.takesFloats) return visit(Tag<GemmKernel<Im2colRows, WideningMicrokernel>>());
#ifdef JITQUANT_HAS_DOT4
    if (weights.n <= NarrowMicrokernel::kMaxOutputs &&
        params.axes[2].taps * params.channels / params.groups >= kVectorBytes)
      return visit(Tag<GemmKernel<Im2colRows, NarrowMicrokernel>>());
#endif
#ifndef __ARM_FEATURE_MATMUL_INT8
    if (BorderRows::takes(params)) return visit(Tag<GemmKernel<BorderRows, Int8Microkernel>>());
#endif
    selectInt8<Im2colRows>(outputPixelsOf(params), visit);
  }
};

#ifdef __AVX512VNNI__

// On Emerald Rapids, VNNI is as fast for fewer rows, and for a K that fills less of a tile.
inline bool amxIsFaster(const Weights& weights, int64_t rows) {
  return weights.type == WeightType::Int8 && !weights.takesFloats && rows >= 5 && weights.k >= 48;
}

// Compares the cycles for each output pixel. A step of 16 x 16 x 64 takes 16, and a copy about 1.5 a cache
// line.
inline bool patchIsFaster(const ConvParams& params) {
  constexpr int64_t kTypicalBlockRows = 384;
  if (!params.input.qparams.scales || tapsOf(params.axes) == 1) return false;
  const PatchShape shape(params, kTypicalBlockRows, AmxMicrokernel::kMR);
  if (shape.segmentBytes % 4 != 0 && shape.segments > 1) return false;
  const auto real = [](int64_t count) { return static_cast<float>(count); };
  const float outputs = real(shape.lines * shape.columns), vectors = real(ceilDiv(params.weights.n, kLanes));
  const float patchSteps = real(shape.segments * ceilDiv(shape.segmentBytes, kCacheLine)),
              im2colSteps = real(ceilDiv(params.weights.k, kCacheLine));
  const float patch = (real(shape.rowsOf(shape.lines, shape.columns, 1)) * patchSteps * vectors +
                       1.5F * real(shape.planeBytes / kCacheLine)) /
                      outputs;
  return patch < im2colSteps * vectors + 2.5F * patchSteps;
}

struct AmxLinearSelector {
  static void select(const LinearParams& params, auto visit) {
    if (!amxIsFaster(params.weights, params.rows)) return LinearSelector::select(params, visit);
    visit(Tag<GemmKernel<LinearRows, AmxMicrokernel>>());
  }
};

struct AmxConvSelector {
  static void select(const ConvParams& params, auto visit) {
    if (!amxIsFaster(params.weights, outputPixelsOf(params))) return ConvSelector::select(params, visit);
    if (patchIsFaster(params)) return visit(Tag<GemmKernel<PatchRows, AmxMicrokernel>>());
    visit(Tag<GemmKernel<Im2colRows, AmxMicrokernel>>());
  }
};

#endif

}  // namespace
}  // namespace jitquant::runtime
