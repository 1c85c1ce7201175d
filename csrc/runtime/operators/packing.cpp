// The ops that lay weights out. They run once: when quantizing, or on a device.
#include "runtime/packing.h"

#include "runtime/operators/calls.h"
#include "runtime/operators/conv.h"
#include "runtime/operators/copy.h"

namespace jitquant::runtime {
namespace {

const float* weightValues(Context& context, const Tensor& weight, int64_t rank) {
  check(weight.rank() == rank && weight.numel() > 0, "expected a weight with ", rank,
        " dimensions that is not empty, but its sizes are ", Shown{weight.sizes});
  return contiguousFloats(context, weight, "a weight");
}

}  // namespace

Results calls::packWeight(Context& context, Arguments& arguments) {
  const Tensor matrices = arguments.tensor();
  const WeightType type = arguments.weightType(true);
  const int64_t taps = arguments.integer();
  const float* values = weightValues(context, matrices, 3);
  const int64_t count = matrices.size(0), n = matrices.size(1), k = matrices.size(2),
                panels = ceilDiv(n, kPanelWidth);
  check(k <= kMaxK, "a layer can sum over at most ", kMaxK, " inputs, not ", k);
  check(taps > 0 && k % taps == 0, k, " inputs do not make ", taps, " taps");
  const Tensor packed =
      type == WeightType::Float32 ? context.result(Sizes{count, panels, k, kPanelWidth})
      : type == WeightType::Int4
          ? context.result(Sizes{count, panels, ceilDiv(k, kInt4GroupSize), kInt4GroupBytes}, DType::UInt8)
          : context.result(Sizes{count, panels, roundUp(k, kKAlignment) / 4, kPanelWidth, 4}, DType::Int8);
  const Tensor columns = context.result(Sizes{2, count * n});
  for (int64_t i = 0; i < count; ++i) {
    float* scales = columns.as<float>() + i * n;
    packMatrix(values + i * n * k, n, k, type,
               {packed.as<uint8_t>() + i * packedBytes(n, k, type), scales, scales + count * n});
  }
  return {packed, columns};
}

Results calls::packDepthwise(Context& context, Arguments& arguments) {
  const Tensor weight = arguments.tensor();
  const float* values = weightValues(context, weight, 2);
  const int64_t channels = weight.size(0), taps = weight.size(1);
  const Tensor packed = context.result(Sizes{taps, channels}, DType::Int8),
               columns = context.result(Sizes{2, channels});
  runtime::packDepthwise(values, channels, taps,
                         {packed.as<uint8_t>(), columns.as<float>(), columns.as<float>() + channels});
  return {packed, columns};
}

Results calls::arrangeConv(Context& context, Arguments& arguments) {
  const Tensor weight = arguments.tensor();
  const Geometry geometry = Geometry::from(arguments.list());
  Sizes sizes{geometry.outputChannels, geometry.inputChannels};
  if (geometry.transposed) std::swap(sizes[0], sizes[1]);
  sizes[1] /= geometry.groups;
  for (const Window& window : std::span(geometry.windows).last(geometry.dims)) sizes.push_back(window.size);
  check(weight.hasSizes(sizes), "expected a weight with sizes ", Shown{sizes}, ", but it has ",
        Shown{weight.sizes});
  const Tensor matrices =
      context.result(Sizes{geometry.phases() * geometry.matrices(), geometry.gemmN(), geometry.gemmK()});
  arrangeWeight(geometry, contiguousFloats(context, weight, "a weight"), matrices.as<float>());
  return {matrices};
}

Results calls::packTable(Context& context, Arguments& arguments) {
  const Tensor table = arguments.tensor();
  const WeightType type = arguments.weightType();
  const float* values = weightValues(context, table, 2);
  const int64_t rows = table.size(0), width = table.size(1), rowBytes = tableRowBytes(width, type);
  const Tensor packed = context.result(Sizes{rows, rowBytes}, DType::UInt8);
  for (int64_t row = 0; row < rows; ++row)
    packTableRow(values + row * width, width, type, packed.as<uint8_t>() + row * rowBytes);
  return {packed};
}

}  // namespace jitquant::runtime
