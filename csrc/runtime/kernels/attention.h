// softmax(q @ k.T * scale + biases and mask) @ v: the choice among its kernels.
#pragma once

#include "runtime/kernels/attention_float.h"
#include "runtime/kernels/attention_int8.h"

namespace jitquant::runtime {
namespace {

template <typename Int8Gemm>
struct AttentionSelector {
  static void select(const AttentionParams& params, auto visit) {
    if (params.usesInt8) return visit(Tag<Int8AttentionKernel<Int8Gemm>>());
    visit(Tag<FloatAttentionKernel>());
  }
};

}  // namespace
}  // namespace jitquant::runtime
