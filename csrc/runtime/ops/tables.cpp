#include "runtime/ops/ops.h"
#include "runtime/packing.h"

namespace jitquant::runtime::ops {
namespace {

Sizes readIndices(const Tensor& given, const char* role) {
  const bool isNarrow = given.scalar_type() == ScalarType::Int;
  const Tensor tensor = dense(given, isNarrow ? ScalarType::Int : ScalarType::Long, role);
  if (isNarrow) return {dataOf<int32_t>(tensor), dataOf<int32_t>(tensor) + tensor.numel()};
  return {dataOf<int64_t>(tensor), dataOf<int64_t>(tensor) + tensor.numel()};
}

Sizes readRowIndices(const Tensor& tensor, int64_t rows) {
  Sizes indices = readIndices(tensor, "the indices");
  for (const int64_t index : indices)
    check(index >= 0 && index < rows, "index out of range: ", index, " is not among the table's ", rows,
          " rows");
  return indices;
}

BagJob jobFor(const Tensor& table, int64_t width, int64_t bits) {
  check((bits == 8 || bits == 4) && width > 0 && width <= table.numel() * 2 && table.dim() == 2,
        "the packed table does not fit a width of ", width, " and ", bits, " bits");
  const int64_t rowBytes = tableRowBytes(width, WeightType(bits));
  const void* data =
      packedData(table, ScalarType::Byte, productOf(std::array{table.size(0), rowBytes}), "the packed table");
  return {.table = static_cast<const uint8_t*>(data), .bits = bits, .width = width, .rowBytes = rowBytes};
}

Tensor rowForEach(const Tensor& indices, int64_t width) {
  Sizes sizes(sizesOf(indices).begin(), sizesOf(indices).end());
  sizes.push_back(width);
  return allocate(sizes);
}

}  // namespace

Tensor embedding(Tensor indices, Tensor table, int64_t width, int64_t bits) {
  BagJob job = jobFor(table, width, bits);
  const Sizes rows = readRowIndices(indices, table.size(0));
  const Tensor result = rowForEach(indices, width);
  job.indices = rows.data(), job.bags = std::ssize(rows), job.output = mutableDataOf<float>(result);
  kernels().bags(job, torchThreads());
  return result;
}

Tensor tiedEmbedding(Tensor indices, Tensor weight, Tensor channels, Tensor factors) {
  const int64_t width = factors.numel();
  const Weights weights = weightsOf(weight, channels, width);
  check(weights.bits == 8, "a table can share only 8-bit weights");
  const float* gains = packedFloats(factors, width, "the factors");
  const Tensor result = rowForEach(indices, width);
  float* row = mutableDataOf<float>(result);
  for (const int64_t index : readRowIndices(indices, weights.outputs)) {
    const float scale = weights.channels[kScaleRow * weights.outputs + index];
    const auto* levels = reinterpret_cast<const int8_t*>(weights.packed) + packedOffset(index, 0, width);
    for (int64_t i = 0; i < width; ++i)
      *row++ = static_cast<float>(levels[packedOffset(0, i, width)]) * scale * gains[i];
  }
  return result;
}

Tensor embeddingBag(Tensor indices, Tensor offsets, Tensor table, int64_t width, int64_t bits, int64_t mode,
                    OptionalTensor perSampleWeights, bool includeLastOffset,
                    std::optional<int64_t> paddingIndex) {
  BagJob job = jobFor(table, width, bits);
  job.mode = enumOf<BagMode>(mode, "mode");
  check((indices.dim() == 1 || indices.dim() == 2) && offsets.dim() == 1,
        "a bag's indices must have one or two dimensions, and its offsets one");
  const int64_t count = table.size(0);
  const Sizes rows = readRowIndices(indices, count);
  Sizes starts = readIndices(offsets, "the offsets");
  if (!includeLastOffset) starts.push_back(starts.empty() ? 0 : std::ssize(rows));
  check(!starts.empty() && starts[0] == 0 && std::ranges::is_sorted(starts) &&
            starts.back() <= std::ssize(rows),
        "the offsets must start at 0, and rise to at most the number of indices, ", rows.size());
  if (paddingIndex) {
    check(*paddingIndex >= -count && *paddingIndex < count, "padding_idx must be within the table's ", count,
          " rows");
    job.skippedIndex = (*paddingIndex + count) % count;
  }
  if (perSampleWeights) {
    check(job.mode == BagMode::Sum, "per_sample_weights need mode='sum'");
    check(std::ranges::equal(sizesOf(*perSampleWeights), sizesOf(indices)),
          "per_sample_weights must have the sizes of the indices");
    perSampleWeights = dense(*perSampleWeights, ScalarType::Float, "per_sample_weights");
    job.factors = dataOf<float>(*perSampleWeights);
  }
  job.indices = rows.data(), job.starts = starts.data(), job.bags = std::ssize(starts) - 1;
  const Tensor result = allocate(std::array{job.bags, width});
  job.output = mutableDataOf<float>(result);
  kernels().bags(job, torchThreads());
  return result;
}

}  // namespace jitquant::runtime::ops
