#include "runtime/operators/calls.h"

namespace jitquant::runtime {

Call* callOf(OpKind kind) {
  switch (kind) {
    using enum OpKind;
      // clang-format off
    case Linear: case LinearV2: return calls::linear;
    case Conv: case ConvV2: return calls::conv;
    case ConvBlock: return calls::convBlock;
    case Elementwise: case ElementwiseV2: return calls::elementwise;
    case GroupNorm: case GroupNormV2: return calls::groupNorm;
    case Pool: case PoolV2: return calls::pool;
    case Resize: case ResizeV2: return calls::resize;
    case Cat: case CatV2: return calls::cat;
    case Norm: return calls::norm;
    case NormV2: return calls::imageNorm;
    case Attention: case AttentionV2: return calls::attention;
    case Rotate: case RotateV2: return calls::rotate;
    case Recurrent: return calls::recurrent;
    case Cell: return calls::cell;
    case Embedding: return calls::embedding;
    case TiedEmbedding: return calls::tiedEmbedding;
    case EmbeddingBag: return calls::embeddingBag;
    case Shuffle: return calls::shuffle;
    case Matmul: return calls::matmul;
    case Pointwise: return calls::pointwise;
    case Softmax: return calls::softmax;
    case Reduce: return calls::reduce;
    case Rearrange: return calls::rearrange;
    case Gather: return calls::gather;
    case CachedAttention: return calls::cachedAttention;
    case AppendCache: return calls::appendCache;
    case StackCache: return calls::stackCache;
    case PackWeight: return calls::packWeight;
    case PackDepthwise: return calls::packDepthwise;
    case ArrangeConv: return calls::arrangeConv;
    case PackTable: return calls::packTable;
    case Count: break;
      // clang-format on
  }
  return nullptr;
}

}  // namespace jitquant::runtime
