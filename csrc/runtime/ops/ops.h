// The ops of a native file. docs/native-format.md says what their arguments mean.
#pragma once

#include "runtime/ops/results.h"

namespace jitquant::runtime::ops {

using TwoTensors = std::tuple<Tensor, Tensor>;
using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

TwoTensors packWeight(Tensor matrices, int64_t bits, int64_t taps);
TwoTensors packDepthwise(Tensor weight);
Tensor arrangeConv(Tensor weight, Sizes geometry);
Tensor packTable(Tensor table, int64_t bits);

// Checks the sizes of a linear layer's packed weight, whose dtype tells its bits.
Weights weightsOf(const Tensor& weight, const Tensor& channels, int64_t width);

Tensor linear(Tensor input, OptionalTensor grid, bool isRounded, Tensor weight, Tensor channels,
              int64_t width, int64_t norm, OptionalTensor affine, double epsilon,
              JITQUANT_EPILOGUE_PARAMETERS);
Tensor norm(Tensor input, int64_t norm, OptionalTensor affine, double epsilon);

Tensor conv(Tensor input, OptionalTensor grid, bool isRounded, Tensor weight, Tensor channels, Sizes geometry,
            OptionalTensor gains, JITQUANT_EPILOGUE_PARAMETERS);
Tensor groupNorm(Tensor input, OptionalTensor grid, int64_t dims, int64_t groups, Tensor affine,
                 double epsilon, JITQUANT_EPILOGUE_PARAMETERS);
Tensor elementwise(Tensor input, OptionalTensor grid, int64_t dims, JITQUANT_EPILOGUE_PARAMETERS);
Tensor pool(Tensor input, OptionalTensor grid, int64_t kind, Sizes windows, bool ceilMode,
            JITQUANT_EPILOGUE_PARAMETERS);
Tensor resize(Tensor input, OptionalTensor grid, int64_t dims, int64_t kind, Sizes sizes, bool areFactors,
              bool likeInterpolate, JITQUANT_EPILOGUE_PARAMETERS);
// The stable ABI moves the tensors out of a list that it passes, which the graph may still need.
Tensor cat(Tensor part0, OptionalTensor part1, OptionalTensor part2, OptionalTensor part3,
           OptionalTensor part4, OptionalTensor part5, OptionalTensor part6, OptionalTensor part7,
           OptionalTensor grid, int64_t dims, int64_t dim, JITQUANT_EPILOGUE_PARAMETERS);

Tensor attention(Tensor query, Tensor key, Tensor value, OptionalTensor mask, int64_t masking, double fill,
                 std::optional<double> scale, bool isCausal, int64_t repeats, bool mayRound);
Tensor rotate(Tensor input, Tensor cosines, Tensor sines);

ThreeTensors recurrent(Tensor input, OptionalTensor batchSizes, Tensor hidden, OptionalTensor memory,
                       Tensor weights, Tensor channels, int64_t width, int64_t cell, bool bidirectional,
                       bool batchFirst);
TwoTensors cell(Tensor input, Tensor hidden, OptionalTensor memory, Tensor weights, Tensor channels,
                int64_t width, int64_t cell);

Tensor embedding(Tensor indices, Tensor table, int64_t width, int64_t bits);
Tensor tiedEmbedding(Tensor indices, Tensor weight, Tensor channels, Tensor factors);
Tensor embeddingBag(Tensor indices, Tensor offsets, Tensor table, int64_t width, int64_t bits, int64_t mode,
                    OptionalTensor perSampleWeights, bool includeLastOffset,
                    std::optional<int64_t> paddingIndex);

}  // namespace jitquant::runtime::ops
