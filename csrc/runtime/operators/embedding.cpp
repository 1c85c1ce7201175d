// Embeddings and their bags.
#include <algorithm>

#include "runtime/operators/calls.h"
#include "runtime/operators/copy.h"
#include "runtime/operators/linear.h"

namespace jitquant::runtime {
namespace {

Sizes readIndices(Context& context, const Tensor& given, const char* role) {
  if (given.dtype != DType::Int32) checkDtype(given, DType::Int64, role);
  const Tensor tensor = asContiguous(context, given);
  if (given.dtype == DType::Int32) return {tensor.as<int32_t>(), tensor.as<int32_t>() + tensor.numel()};
  return {tensor.as<int64_t>(), tensor.as<int64_t>() + tensor.numel()};
}

Sizes readRowIndices(Context& context, const Tensor& tensor, int64_t rows) {
  Sizes indices = readIndices(context, tensor, "the indices");
  for (const int64_t index : indices)
    check(index >= 0 && index < rows, "index out of range: ", index, " is not among the table's ", rows,
          " rows");
  return indices;
}

// Reads the width and the bits that follow the table.
EmbeddingParams readTable(const Tensor& table, Arguments& arguments) {
  const int64_t width = arguments.integer();
  const WeightType type = arguments.weightType();
  check(width > 0 && width <= table.numel() * 2 && table.rank() == 2,
        "the packed table does not fit a width of ", width);
  const int64_t rowBytes = tableRowBytes(width, type);
  return {packedData(table, DType::UInt8, productOf(std::array{table.size(0), rowBytes}), "the packed table"),
          type, width, rowBytes};
}

Tensor rowForEach(Context& context, const Tensor& indices, int64_t width) {
  Sizes sizes = copyOf(indices.sizes);
  sizes.push_back(width);
  return context.result(sizes);
}

}  // namespace

Results calls::embedding(Context& context, Arguments& arguments) {
  const Tensor indices = arguments.tensor(), table = arguments.tensor();
  EmbeddingParams params = readTable(table, arguments);
  const Sizes rows = readRowIndices(context, indices, table.size(0));
  const Tensor result = rowForEach(context, indices, params.width);
  params.indices = rows.data(), params.bags = std::ssize(rows), params.output = result.as<float>();
  runKernel(context.kernels.embedding, params, context.threads);
  return {result};
}

Results calls::tiedEmbedding(Context& context, Arguments& arguments) {
  const Tensor indices = arguments.tensor(), weight = arguments.tensor(), channels = arguments.tensor(),
               factors = arguments.tensor();
  const int64_t width = factors.numel();
  const Weights weights = linearWeights(weight, channels, width);
  check(weights.type == WeightType::Int8, "a table can share only 8-bit weights");
  const float* gains = packedFloats(factors, width, "the factors");
  const Tensor result = rowForEach(context, indices, width);
  float* row = result.as<float>();
  for (const int64_t index : readRowIndices(context, indices, weights.n)) {
    const float scale = weights.channels[kScaleRow * weights.n + index];
    const auto* values = reinterpret_cast<const int8_t*>(weights.packed) + packedOffset(index, 0, width);
    for (int64_t i = 0; i < width; ++i)
      *row++ = static_cast<float>(values[packedOffset(0, i, width)]) * scale * gains[i];
  }
  return {result};
}

Results calls::embeddingBag(Context& context, Arguments& arguments) {
  const Tensor indices = arguments.tensor(), offsets = arguments.tensor(), table = arguments.tensor();
  EmbeddingParams params = readTable(table, arguments);
  params.mode = arguments.choice<BagMode>("mode");
  const OptionalTensor perSampleWeights = arguments.optionalTensor();
  const bool includesLastOffset = arguments.flag();
  const std::optional<int64_t> paddingIndex = arguments.optional<int64_t>();

  check((indices.rank() == 1 || indices.rank() == 2) && offsets.rank() == 1,
        "a bag's indices must have one or two dimensions, and its offsets one");
  const int64_t count = table.size(0);
  const Sizes rows = readRowIndices(context, indices, count);
  Sizes starts = readIndices(context, offsets, "the offsets");
  if (!includesLastOffset) starts.push_back(starts.empty() ? 0 : std::ssize(rows));
  check(!starts.empty() && starts[0] == 0 && std::ranges::is_sorted(starts) &&
            starts.back() <= std::ssize(rows),
        "the offsets must start at 0, and rise to at most the number of indices, ", rows.size());
  if (paddingIndex) {
    check(*paddingIndex >= -count && *paddingIndex < count, "padding_idx must be within the table's ", count,
          " rows");
    params.skippedIndex = (*paddingIndex + count) % count;
  }
  if (perSampleWeights) {
    check(params.mode == BagMode::Sum, "per_sample_weights need mode='sum'");
    check(perSampleWeights->hasSizes(indices.sizes), "per_sample_weights must have the sizes of the indices");
    params.factors = contiguousFloats(context, *perSampleWeights, "per_sample_weights");
  }
  params.indices = rows.data(), params.starts = starts.data(), params.bags = std::ssize(starts) - 1;
  const Tensor result = context.result(std::array{params.bags, params.width});
  params.output = result.as<float>();
  runKernel(context.kernels.embedding, params, context.threads);
  return {result};
}

}  // namespace jitquant::runtime
