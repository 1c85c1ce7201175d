// All kernels, for one ISA. The build compiles this once for each, and names the table in JITQUANT_KERNELS.
#include "runtime/kernels/attention.h"
#include "runtime/kernels/attention_decode.h"
#include "runtime/kernels/depthwise.h"
#include "runtime/kernels/elementwise.h"
#include "runtime/kernels/embedding.h"
#include "runtime/kernels/gates.h"
#include "runtime/kernels/moments.h"
#include "runtime/kernels/norm.h"
#include "runtime/kernels/pack_floats.h"
#include "runtime/kernels/pointwise.h"
#include "runtime/kernels/reduce.h"
#include "runtime/kernels/rope.h"
#include "runtime/kernels/select.h"
#include "runtime/kernels/upsample.h"

namespace jitquant::runtime {
namespace {

template <typename Linear, typename Conv, typename Attention>
constexpr Kernels tableWith() {
  return {kernelOf<LinearParams, Linear>(),
          kernelOf<PackFloatsParams, Only<PackFloatsKernel>>(),
          kernelOf<ConvParams, Conv>(),
          kernelOf<ConvParams, DepthwiseSelector>(),
          kernelOf<ResampleParams, ResampleSelector>(),
          kernelOf<ElementwiseParams, Only<ElementwiseKernel>>(),
          kernelOf<MomentsParams, Only<MomentsKernel>>(),
          kernelOf<NormParams, Only<NormKernel>>(),
          kernelOf<PointwiseParams, Only<PointwiseKernel>>(),
          kernelOf<SoftmaxParams, Only<SoftmaxKernel>>(),
          kernelOf<ReduceParams, Only<ReduceKernel>>(),
          kernelOf<AttentionParams, Attention>(),
          kernelOf<DecodeParams, Only<DecodeKernel>>(),
          kernelOf<DecodeParams, Only<MergeChunksKernel>>(),
          kernelOf<RopeParams, Only<RopeKernel>>(),
          kernelOf<GatesParams, Only<GatesKernel>>(),
          kernelOf<EmbeddingParams, Only<EmbeddingKernel>>()};
}

}  // namespace

#ifdef JITQUANT_KERNELS
extern const Kernels JITQUANT_KERNELS;
constexpr Kernels JITQUANT_KERNELS =
    tableWith<LinearSelector, ConvSelector, AttentionSelector<VectorBandGemm>>();
#endif

// AMX only adds microkernels to AVX-512 VNNI, so the two share their code.
#ifdef JITQUANT_AMX_KERNELS
extern const Kernels JITQUANT_AMX_KERNELS;
constexpr Kernels JITQUANT_AMX_KERNELS =
    tableWith<AmxLinearSelector, AmxConvSelector, AttentionSelector<AmxBandGemm>>();
#endif

}  // namespace jitquant::runtime
