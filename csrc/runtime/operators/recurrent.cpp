// LSTM, GRU and RNN layers, and their cells.
#include <algorithm>
#include <functional>
#include <numeric>

#include "runtime/operators/calls.h"
#include "runtime/operators/copy.h"

namespace jitquant::runtime {
namespace {

// One direction of one layer. The GEMM with the input is done for all steps at once.
struct Recurrence {
  Cell cell;
  Weights fromInput, fromHidden;

  struct Sequence {
    const float* input;    // the rows of each step, one step after another
    SizesView batchSizes;  // of each step; they never grow
    bool reverses;
    float *hidden, *memory;  // the first state, and afterwards the last
    float* output;           // a row for each of the input's; may be null
    int64_t outputStride;
  };

  void run(const Sequence& sequence, const Cpu& cpu) const {
    const auto& [input, batchSizes, reverses, hidden, memory, output, outputStride] = sequence;
    const int64_t width = fromHidden.k, gates = fromHidden.n, steps = std::ssize(batchSizes);
    const int64_t rows = std::accumulate(batchSizes.begin(), batchSizes.end(), int64_t{0});
    if (rows == 0) return;
    const Buffer buffer(productOf(std::array{rows + batchSizes[0], gates, int64_t{sizeof(float)}}));
    float *inputGates = static_cast<float*>(buffer.get()), *hiddenGates = inputGates + rows * gates;
    runKernel(cpu.kernels.linear,
              {.input = {input, fromInput.k},
               .rows = rows,
               .weights = fromInput,
               .epilogue = {.output = {inputGates, gates}}},
              cpu.threads);

    LinearParams gemm{
        .input = {hidden, width}, .weights = fromHidden, .epilogue = {.output = {hiddenGates, gates}}};
    for (int64_t i = 0, done = 0; i < steps; ++i, done += gemm.rows) {
      gemm.rows = batchSizes[reverses ? steps - 1 - i : i];
      gemm.backwards = i % 2 != 0;
      runKernel(cpu.kernels.linear, gemm, cpu.threads);
      const int64_t first = reverses ? rows - done - gemm.rows : done;
      runKernel(cpu.kernels.gates,
                {cell, gemm.rows, width, inputGates + first * gates, hiddenGates, hidden, memory},
                cpu.threads);
      for (int64_t row = 0; output && row < gemm.rows; ++row)
        std::copy_n(hidden + row * width, width, output + (first + row) * outputStride);
    }
  }
};

// The cells of a layer, one after another. Each has a matrix for the input, then one for the hidden state.
class PackedCells {
 public:
  PackedCells(const Tensor& weights, const Tensor& channels, Cell cell, int64_t inputs, int64_t directions)
      : cell_(cell), directions_(directions), inputs_(inputs) {
    check(channels.rank() == 3 && channels.numel() > 0 && channels.size(0) % (2 * directions) == 0 &&
              channels.size(2) % gatesOf(cell) == 0,
          "the channel tables do not fit the recurrent layer: their sizes are ", Shown{channels.sizes});
    count = channels.size(0) / 2, gates_ = channels.size(2), width = gates_ / gatesOf(cell);
    check(inputs > 0 && std::max(inputs, directions * width) <= kMaxK, "a recurrent layer cannot have ",
          inputs, " inputs and a width of ", width);
    channels_ = packedFloats(channels, 2 * count * kChannelRows * gates_, "the channel tables");
    packed_ = packedData(weights, DType::Int8, offsetOf(2 * count), "the packed weights");
  }

  Recurrence operator[](int64_t index) const { return {cell_, matrix(2 * index), matrix(2 * index + 1)}; }

  int64_t count, width;

 private:
  Weights matrix(int64_t index) const {
    return {packed_ + offsetOf(index),
            WeightType::Int8,
            gates_,
            inputsOf(index),
            channels_ + index * kChannelRows * gates_,
            gates_};
  }

  int64_t inputsOf(int64_t index) const {
    return index % 2 ? width : index < 2 * directions_ ? inputs_ : directions_ * width;
  }

  int64_t offsetOf(int64_t index) const {
    int64_t offset = 0;
    for (int64_t i = 0; i < index; ++i) offset += packedBytes(gates_, inputsOf(i), WeightType::Int8);
    return offset;
  }

  Cell cell_;
  int64_t directions_, inputs_, gates_;
  const uint8_t* packed_;
  const float* channels_;
};

Tensor copyOfState(Context& context, const Tensor& state, const Sizes& sizes) {
  check(state.hasSizes(sizes), "expected a hidden state with sizes ", Shown{sizes}, ", but it has ",
        Shown{state.sizes});
  const Tensor copy = context.result(sizes);
  std::copy_n(contiguousFloats(context, state, "the hidden state"), copy.numel(), copy.as<float>());
  return copy;
}

// For a cell without one, an empty tensor.
Tensor copyOfMemory(Context& context, const OptionalTensor& memory, Cell cell, const Sizes& sizes) {
  check(memory.has_value() == (cell == Cell::Lstm), "just an LSTM has a cell state");
  return memory ? copyOfState(context, *memory, sizes) : context.result(Sizes{0});
}

void checkRecurrentInput(const Tensor& input, int64_t rank, int64_t width) {
  check(input.rank() == rank && input.size(-1) == width, "expected an input with ", rank, " dimensions and ",
        width, " features, but its sizes are ", Shown{input.sizes});
}

Sizes readBatchSizes(Context& context, const Tensor& tensor, int64_t rows) {
  checkDtype(tensor, DType::Int64, "batch_sizes");
  const Sizes sizes =
      copyOf({asContiguous(context, tensor).as<const int64_t>(), static_cast<size_t>(tensor.numel())});
  check(std::ranges::is_sorted(sizes, std::greater()) &&
            (sizes.empty() || (sizes.back() >= 0 && sizes[0] <= rows)) &&
            std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) == rows,
        "batch_sizes must not grow, and must add up to the input's ", rows, " rows");
  return sizes;
}

}  // namespace

Results calls::recurrent(Context& context, Arguments& arguments) {
  const Tensor given = arguments.tensor();
  const OptionalTensor batchSizes = arguments.optionalTensor();
  const Tensor hidden = arguments.tensor();
  const OptionalTensor memory = arguments.optionalTensor();
  const Tensor weights = arguments.tensor(), channels = arguments.tensor();
  const int64_t inputs = arguments.integer();
  const auto cell = arguments.choice<Cell>("cell");
  const int64_t directions = arguments.flag() ? 2 : 1;
  const PackedCells cells(weights, channels, cell, inputs, directions);
  checkRecurrentInput(given, batchSizes ? 2 : 3, inputs);

  // The kernels work on the steps one after another, so with `batch_first` the result is a transposed view.
  const Sizes order = batchSizes ? Sizes{0, 1} : arguments.flag() ? Sizes{1, 0, 2} : Sizes{0, 1, 2};
  const Tensor sequence = context.permute(given, order);
  const Sizes steps = batchSizes ? readBatchSizes(context, *batchSizes, sequence.size(0))
                                 : Sizes(sequence.size(0), sequence.size(1));
  check(!steps.empty(), "expected a sequence length larger than 0");
  const int64_t width = cells.width;
  const Sizes stateSizes{cells.count, steps[0], width};
  const Tensor lastHidden = copyOfState(context, hidden, stateSizes),
               lastMemory = copyOfMemory(context, memory, cell, stateSizes);

  Sizes sizes = copyOf(given.sizes);
  sizes.back() = directions * width;
  const Tensor result = context.allocate(sizes, denseStrides(sizes, order), DType::Float);
  const int64_t layers = cells.count / directions;
  float* const spare = context.buffer<float>(layers > 1 ? result.numel() : 0);
  const float* input = contiguousFloats(context, sequence, "the input");
  for (int64_t layer = 0; layer < layers && steps[0] > 0; ++layer) {
    float* output = (layers - layer) % 2 ? result.as<float>() : spare;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t index = layer * directions + direction, state = index * steps[0] * width;
      cells[index].run(
          {input, steps, direction > 0, lastHidden.as<float>() + state,
           memory ? lastMemory.as<float>() + state : nullptr, output + direction * width, sizes.back()},
          context);
    }
    input = output;
  }
  return {result, lastHidden, lastMemory};
}

Results calls::cell(Context& context, Arguments& arguments) {
  const Tensor input = arguments.tensor(), hidden = arguments.tensor();
  const OptionalTensor memory = arguments.optionalTensor();
  const Tensor weights = arguments.tensor(), channels = arguments.tensor();
  const int64_t inputs = arguments.integer();
  const auto cell = arguments.choice<Cell>("cell");
  const PackedCells cells(weights, channels, cell, inputs, 1);
  checkRecurrentInput(input, 2, inputs);
  const Sizes sizes{input.size(0), cells.width};
  const Tensor nextHidden = copyOfState(context, hidden, sizes),
               nextMemory = copyOfMemory(context, memory, cell, sizes);
  cells[0].run({contiguousFloats(context, input, "the input"), SizesView(sizes).first(1), false,
                nextHidden.as<float>(), nextMemory.as<float>(), nullptr, 0},
               context);
  return {nextHidden, nextMemory};
}

}  // namespace jitquant::runtime
