#include "runtime/ops/ops.h"
#include "runtime/packing.h"
#include "runtime/recurrence.h"

namespace jitquant::runtime::ops {
namespace {

// The cells of a layer, one after another. Each has a matrix for the input, then one for the hidden state.
class PackedCells {
 public:
  PackedCells(const Tensor& weights, const Tensor& channels, Cell cell, int64_t inputs, int64_t directions)
      : directions_(directions), inputs_(inputs) {
    check(channels.dim() == 3 && channels.numel() > 0 && channels.size(0) % (2 * directions) == 0 &&
              channels.size(2) % gatesOf(cell) == 0,
          "the channel tables do not fit the recurrent layer: their sizes are ", Shown{sizesOf(channels)});
    count = channels.size(0) / 2, gates_ = channels.size(2), width = gates_ / gatesOf(cell);
    check(inputs > 0 && std::max(inputs, directions * width) <= kMaxK, "a recurrent layer cannot have ",
          inputs, " inputs and a width of ", width);
    channels_ = packedFloats(channels, 2 * count * kChannelRows * gates_, "the channel tables");
    packed_ = static_cast<const uint8_t*>(
        packedData(weights, ScalarType::Char, offsetOf(2 * count), "the packed weights"));
  }

  Weights matrix(int64_t index) const {
    return {packed_ + offsetOf(index),
            8,
            gates_,
            depthOf(index),
            channels_ + index * kChannelRows * gates_,
            gates_};
  }

  int64_t count, width;

 private:
  int64_t depthOf(int64_t index) const {
    return index % 2 ? width : index < 2 * directions_ ? inputs_ : directions_ * width;
  }

  int64_t offsetOf(int64_t index) const {
    int64_t offset = 0;
    for (int64_t i = 0; i < index; ++i) offset += packedBytes(gates_, depthOf(i), WeightType::Int8);
    return offset;
  }

  int64_t directions_, inputs_, gates_;
  const uint8_t* packed_;
  const float* channels_;
};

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
                       Tensor weights, Tensor channels, int64_t inputs, int64_t kind, bool bidirectional,
                       bool batchFirst) {
  const auto cell = enumOf<Cell>(kind, "cell");
  const int64_t directions = bidirectional ? 2 : 1;
  const PackedCells packed(weights, channels, cell, inputs, directions);
  const int64_t cells = packed.count, width = packed.width;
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
  for (int64_t first = 0; first < cells; first += directions) {
    const Tensor output = allocate(sizes);
    for (int64_t i = first; i < first + directions; ++i) {
      const int64_t state = i * steps[0] * width;
      if (steps[0] == 0) continue;
      recur({cell, packed.matrix(2 * i), packed.matrix(2 * i + 1), dataOf<float>(input), steps, i > first,
             mutableDataOf<float>(lastHidden) + state,
             memory ? mutableDataOf<float>(lastMemory) + state : nullptr,
             mutableDataOf<float>(output) + (i - first) * width, sizes.back()},
            kernels(), torchThreads());
    }
    input = output;
  }
  return {batchFirst ? torch::stable::transpose(input, 0, 1) : input, lastHidden, lastMemory};
}

TwoTensors cell(Tensor input, Tensor hidden, OptionalTensor memory, Tensor weights, Tensor channels,
                int64_t inputs, int64_t kind) {
  const auto cell = enumOf<Cell>(kind, "cell");
  const PackedCells packed(weights, channels, cell, inputs, 1);
  checkInput(input, 2, inputs);
  input = dense(input, ScalarType::Float, "the input");
  const Sizes sizes{input.size(0), packed.width};
  const Tensor nextHidden = copyOfState(hidden, sizes), nextMemory = copyOfMemory(memory, cell, sizes);
  recur({cell, packed.matrix(0), packed.matrix(1), dataOf<float>(input), SizesView(sizes).first(1), false,
         mutableDataOf<float>(nextHidden), mutableDataOf<float>(nextMemory), nullptr, 0},
        kernels(), torchThreads());
  return {nextHidden, nextMemory};
}

}  // namespace jitquant::runtime::ops
