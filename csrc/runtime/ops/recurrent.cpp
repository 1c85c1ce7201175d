#include "runtime/ops/ops.h"
#include "runtime/recurrence.h"

namespace jitquant::runtime::ops {
namespace {

constexpr size_t kTensorsOfCell =
    4;  // the weight and the channel table for the input, then for the hidden state

int64_t hiddenWidthOf(const Tensors& weights, Cell cell, size_t directions) {
  check(!weights.empty() && weights.size() % (kTensorsOfCell * directions) == 0,
        "a recurrent layer cannot have ", weights.size(), " packed tensors");
  return weights[1].numel() / kChannelRows / gatesOf(cell);
}

std::pair<Weights, Weights> cellWeights(const Tensor* tensors, Cell cell, int64_t inputs, int64_t width) {
  const std::pair both{weightsOf(tensors[0], tensors[1], inputs), weightsOf(tensors[2], tensors[3], width)};
  check(both.first.outputs == gatesOf(cell) * width && both.second.outputs == both.first.outputs,
        "the recurrent weights differ in size");
  return both;
}

Tensor copyOfState(const Tensor& state, const Sizes& sizes) {
  check(std::ranges::equal(sizesOf(state), sizes), "expected a hidden state with sizes ", Shown{sizes},
        ", but it has ", Shown{sizesOf(state)});
  const Tensor copy = allocate(sizes);
  std::copy_n(dataOf<float>(dense(state, ScalarType::Float, "the hidden state")), copy.numel(),
              mutableDataOf<float>(copy));
  return copy;
}

// For a cell without one, an empty tensor.
Tensor copyOfMemory(const OptionalTensor& memory, Cell cell, const Sizes& sizes) {
  check(memory.has_value() == (cell == Cell::Lstm), "just an LSTM has a cell state");
  return memory ? copyOfState(*memory, sizes) : allocate(Sizes{0});
}

void checkInput(const Tensor& input, int64_t rank, int64_t width) {
  check(input.dim() == rank && sizesOf(input).back() == width, "expected an input with ", rank,
        " dimensions and ", width, " features, but its sizes are ", Shown{sizesOf(input)});
}

Sizes readBatchSizes(const Tensor& given, int64_t rows) {
  const Tensor tensor = dense(given, ScalarType::Long, "batch_sizes");
  const Sizes sizes(dataOf<int64_t>(tensor), dataOf<int64_t>(tensor) + tensor.numel());
  check(std::ranges::is_sorted(sizes, std::greater()) &&
            (sizes.empty() || (sizes.back() >= 0 && sizes[0] <= rows)) &&
            std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) == rows,
        "batch_sizes must not grow, and must add up to the input's ", rows, " rows");
  return sizes;
}

}  // namespace

ThreeTensors recurrent(Tensor input, OptionalTensor batchSizes, Tensor hidden, OptionalTensor memory,
                       Tensors weights, int64_t inputs, int64_t kind, bool bidirectional, bool batchFirst) {
  const auto cell = enumOf<Cell>(kind, "cell");
  const int64_t directions = bidirectional ? 2 : 1, width = hiddenWidthOf(weights, cell, directions);
  const int64_t cells = std::ssize(weights) / kTensorsOfCell;
  checkInput(input, batchSizes ? 2 : 3, inputs);
  input = dense(batchFirst ? torch::stable::transpose(input, 0, 1) : input, ScalarType::Float, "the input");
  const Sizes steps =
      batchSizes ? readBatchSizes(*batchSizes, input.size(0)) : Sizes(input.size(0), input.size(1));
  check(!steps.empty(), "expected a sequence length larger than 0");
  const Sizes stateSizes{cells, steps[0], width};
  const Tensor lastHidden = copyOfState(hidden, stateSizes),
               lastMemory = copyOfMemory(memory, cell, stateSizes);

  Sizes sizes(sizesOf(input).begin(), sizesOf(input).end());
  sizes.back() = directions * width;
  for (int64_t first = 0; first < cells; first += directions, inputs = sizes.back()) {
    const Tensor output = allocate(sizes);
    for (int64_t i = first; i < first + directions; ++i) {
      const auto [fromInput, fromHidden] = cellWeights(&weights[i * kTensorsOfCell], cell, inputs, width);
      const int64_t state = i * steps[0] * width;
      if (steps[0] == 0) continue;
      recur({cell, fromInput, fromHidden, dataOf<float>(input), steps, i > first,
             mutableDataOf<float>(lastHidden) + state,
             memory ? mutableDataOf<float>(lastMemory) + state : nullptr,
             mutableDataOf<float>(output) + (i - first) * width, sizes.back()},
            kernels(), torchThreads());
    }
    input = output;
  }
  return {batchFirst ? torch::stable::transpose(input, 0, 1) : input, lastHidden, lastMemory};
}

TwoTensors cell(Tensor input, Tensor hidden, OptionalTensor memory, Tensors weights, int64_t inputs,
                int64_t kind) {
  const auto cell = enumOf<Cell>(kind, "cell");
  const int64_t width = hiddenWidthOf(weights, cell, 1);
  const auto [fromInput, fromHidden] = cellWeights(weights.data(), cell, inputs, width);
  checkInput(input, 2, inputs);
  input = dense(input, ScalarType::Float, "the input");
  const Sizes sizes{input.size(0), width};
  const Tensor nextHidden = copyOfState(hidden, sizes), nextMemory = copyOfMemory(memory, cell, sizes);
  recur({cell, fromInput, fromHidden, dataOf<float>(input), SizesView(sizes).first(1), false,
         mutableDataOf<float>(nextHidden), mutableDataOf<float>(nextMemory), nullptr, 0},
        kernels(), torchThreads());
  return {nextHidden, nextMemory};
}

}  // namespace jitquant::runtime::ops
