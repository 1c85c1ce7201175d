#include "runtime/packing.h"

#include "runtime/ops/ops.h"

namespace jitquant::runtime::ops {
namespace {

Tensor denseWeight(const Tensor& weight, int64_t dims) {
  check(weight.dim() == dims && weight.numel() > 0, "expected a weight with ", dims,
        " dimensions that is not empty, but its sizes are ", Shown{sizesOf(weight)});
  return dense(weight, ScalarType::Float, "a weight");
}

void checkBits(int64_t bits) {
  check(bits == 8 || bits == 4, "weights have 8 or 4 bits, not ", bits);
}

}  // namespace

TwoTensors packWeight(Tensor matrices, int64_t bits, int64_t taps) {
  if (bits != 32) checkBits(bits);
  matrices = denseWeight(matrices, 3);
  const int64_t count = matrices.size(0), outputs = matrices.size(1), depth = matrices.size(2),
                panels = ceilDiv(outputs, kPanelWidth);
  check(depth <= kMaxK, "a layer can sum over at most ", kMaxK, " inputs, not ", depth);
  check(taps > 0 && depth % taps == 0, depth, " inputs do not make ", taps, " taps");
  const Tensor packed =
      bits == 32 ? allocate(Sizes{count, panels, depth, kPanelWidth})
      : bits == 4
          ? allocate(Sizes{count, panels, ceilDiv(depth, kInt4GroupSize), kInt4GroupBytes}, ScalarType::Byte)
          : allocate(Sizes{count, panels, ceilDiv(depth, kKAlignment) * kKAlignment / 4, kPanelWidth, 4},
                     ScalarType::Char);
  const Tensor columns = allocate(Sizes{2, count * outputs});
  for (int64_t i = 0; i < count; ++i) {
    float* scales = mutableDataOf<float>(columns) + i * outputs;
    packMatrix(dataOf<float>(matrices) + i * outputs * depth, outputs, depth, WeightType(bits),
               {mutableDataOf<uint8_t>(packed) + i * packedBytes(outputs, depth, WeightType(bits)), scales,
                scales + count * outputs},
               taps);
  }
  return {packed, columns};
}

TwoTensors packDepthwise(Tensor weight) {
  weight = denseWeight(weight, 2);
  const int64_t channels = weight.size(0), taps = weight.size(1);
  const Tensor packed = allocate(Sizes{taps, channels}, ScalarType::Char),
               columns = allocate(Sizes{2, channels});
  float* scales = mutableDataOf<float>(columns);
  runtime::packDepthwise(dataOf<float>(weight), channels, taps,
                         {mutableDataOf<uint8_t>(packed), scales, scales + channels});
  return {packed, columns};
}

Tensor arrangeConv(Tensor weight, Sizes fields) {
  const Geometry geometry = Geometry::from(fields);
  Sizes sizes{geometry.outputChannels, geometry.inputChannels};
  if (geometry.transposed) std::swap(sizes[0], sizes[1]);
  sizes[1] /= geometry.groups;
  for (const Window& window : std::span(geometry.windows).last(geometry.dims)) sizes.push_back(window.size);
  check(std::ranges::equal(sizesOf(weight), sizes), "expected a weight with sizes ", Shown{sizes},
        ", but it has ", Shown{sizesOf(weight)});
  weight = dense(weight, ScalarType::Float, "a weight");
  const Tensor matrices =
      allocate(Sizes{geometry.phases() * geometry.matrices(), geometry.gemmN(), geometry.gemmK()});
  arrangeWeight(geometry, dataOf<float>(weight), mutableDataOf<float>(matrices));
  return matrices;
}

Tensor packTable(Tensor table, int64_t bits) {
  checkBits(bits);
  table = denseWeight(table, 2);
  const int64_t rows = table.size(0), width = table.size(1),
                rowBytes = tableRowBytes(width, WeightType(bits));
  const Tensor packed = allocate(Sizes{rows, rowBytes}, ScalarType::Byte);
  const float* values = dataOf<float>(table);
  uint8_t* bytes = mutableDataOf<uint8_t>(packed);
  for (int64_t row = 0; row < rows; ++row)
    packTableRow(values + row * width, width, WeightType(bits), bytes + row * rowBytes);
  return packed;
}

}  // namespace jitquant::runtime::ops
