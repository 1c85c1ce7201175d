#include "runtime/operators/conv_block.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/operators/epilogue.h"

namespace jitquant::runtime {
namespace {

constexpr size_t kMaxStages = 3;

// A tile is some whole images, or a band of one along its outermost axis. A line is one position on that
// axis.
class BlockTiles {
 public:
  BlockTiles(std::span<const ConvBlock::Stage> stages, const Image& input, const Epilogue& epilogue,
             const Cpu& cpu, int64_t tileBytes)
      : stages_(stages),
        input_(input.rows),
        epilogue_(epilogue),
        cpu_(cpu),
        axis_(kAxes - input.shape.dims),
        images_(input.shape.images) {
    extents_[0] = input.shape.extents;
    int64_t imageBytes = 0;
    for (size_t i = 0; i < stages.size(); ++i) {
      extents_[i + 1] = outputExtents(geometryOf(i), extents_[i]);
      if (i > 0) imageBytes += linesOf(i) * lineBytesOf(i);
    }
    // Threads need shorter bands, since each recomputes the lines that it shares with the one before.
    const int64_t lines = linesOf(stages.size());
    bands_ = imageBytes <= 2 * tileBytes
                 ? 1
                 : std::min(lines, roundUp(ceilDiv(imageBytes, tileBytes), cpu.threads.count));
    tileImages_ = std::clamp<int64_t>(2 * tileBytes / imageBytes, 1, ceilDiv(images_, cpu.threads.count));
    // With too few tiles for the threads, those share each convolution.
    if (count() < cpu.threads.count) bands_ = 1, tileImages_ = images_;
  }

  void runAll() const {
    const int64_t threads = cpu_.threads.count;
    if (threads == 1 || count() == 1) return run({0, count()}, cpu_.threads);
    const ThreadPool::Body runShares = [](int64_t begin, int64_t end, void* context) {
      const auto& tiles = *static_cast<const BlockTiles*>(context);
      const int64_t count = tiles.count(), shares = tiles.cpu_.threads.count;
      tiles.run({count * begin / shares, count * end / shares}, {});
    };
    cpu_.threads.run(threads, runShares, const_cast<BlockTiles*>(this));
  }

 private:
  // Tensor i is the input of stage i.
  const Geometry& geometryOf(size_t stage) const { return stages_[stage].conv.geometry(); }
  int64_t linesOf(size_t tensor) const { return extents_[tensor][axis_]; }
  int64_t pixelsOf(size_t tensor) const {
    return extents_[tensor][0] * extents_[tensor][1] * extents_[tensor][2];
  }
  int64_t lineBytesOf(size_t tensor) const {
    return pixelsOf(tensor) / linesOf(tensor) * geometryOf(tensor).inputChannels;
  }
  int64_t count() const { return ceilDiv(images_, tileImages_) * bands_; }

  using Lines = std::array<Range, kMaxStages + 1>;

  // What a band needs of each tensor.
  Lines linesOfBand(int64_t band) const {
    const size_t last = stages_.size();
    Lines lines{};
    lines[last] = {linesOf(last) * band / bands_, linesOf(last) * (band + 1) / bands_};
    for (size_t i = last; i-- > 0;) {
      const Window& window = geometryOf(i).windows[axis_];
      const int64_t begin =
          std::clamp<int64_t>(lines[i + 1].begin * window.stride - window.before, 0, linesOf(i) - 1);
      lines[i] = bands_ == 1 || i == 0 ? Range{0, linesOf(i)}
                                       : Range{begin, std::clamp((lines[i + 1].end - 1) * window.stride -
                                                                     window.before + window.span(),
                                                                 begin + 1, linesOf(i))};
    }
    return lines;
  }

  // Without the lines that it does not read, a pointwise convolution is one long line.
  void cropInput(ConvParams& params, int64_t linePixels) const {
    Axis& axis = params.axes[axis_];
    const int64_t skipped = std::clamp<int64_t>(axis.origin, 0, axis.inputs - 1);
    params.input.data =
        static_cast<const uint8_t*>(params.input.data) + skipped * linePixels * params.input.stride;
    axis.origin -= skipped;
    axis.inputs = std::clamp<int64_t>(
        axis.origin + (axis.outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1, 1,
        axis.inputs - skipped);
  }

  void run(Range tiles, const ThreadPool& threads) const {
    std::array<int64_t, kMaxStages + 1> offsets{};  // of the tensors in the buffer
    for (size_t i = 1; i < stages_.size(); ++i) {
      int64_t lines = 0;
      for (int64_t band = 0; band < bands_; ++band)
        lines = std::max(lines, linesOfBand(band)[i].end - linesOfBand(band)[i].begin);
      offsets[i + 1] = offsets[i] + roundUp(tileImages_ * lines * lineBytesOf(i), kCacheLine);
    }
    const Buffer buffer(offsets[stages_.size()]);
    Lines held{};
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const int64_t image = tile / bands_ * tileImages_;
      const Lines needed = linesOfBand(tile % bands_);
      InputRows from = input_;
      from.data = static_cast<const uint8_t*>(from.data) + image * pixelsOf(0) * from.stride;
      for (size_t i = 0; i < stages_.size(); ++i) {
        Range fresh = needed[i + 1];
        Epilogue to = epilogue_;
        uint8_t* band = static_cast<uint8_t*>(buffer.get()) + offsets[i + 1];
        if (i + 1 < stages_.size()) {
          // The lines that the band before has made too are moved up.
          const int64_t bytes = lineBytesOf(i + 1),
                        kept = tile % bands_ ? std::max<int64_t>(0, held[i + 1].end - fresh.begin) : 0;
          if (kept > 0) std::memmove(band, band + (fresh.begin - held[i + 1].begin) * bytes, kept * bytes);
          fresh.begin += kept;
          to = stages_[i].epilogue;
          to.output.data = band + kept * bytes, to.output.stride = geometryOf(i).outputChannels;
        } else {
          to.firstRow = image * pixelsOf(i + 1) + fresh.begin * (pixelsOf(i + 1) / linesOf(i + 1));
        }
        ConvParams params =
            stages_[i].conv.paramsFor(from, std::min(tileImages_, images_ - image), extents_[i], to);
        Axis& axis = params.axes[axis_];
        axis.inputs = needed[i].end - needed[i].begin,
        axis.origin += fresh.begin * axis.stride - needed[i].begin;
        axis.resultSize = axis.outputs = fresh.end - fresh.begin;
        if (bands_ > 1) cropInput(params, pixelsOf(i) / linesOf(i));
        if (axis.outputs > 0) stages_[i].conv.prepare(params, {cpu_.kernels, threads}).run(threads);
        from = {band, to.output.stride, to.output.qparams};
      }
      held = needed;
    }
  }

  const std::span<const ConvBlock::Stage> stages_;
  const InputRows input_;
  const Epilogue& epilogue_;
  const Cpu& cpu_;
  const int64_t axis_, images_;
  std::array<Extents, kMaxStages + 1> extents_;
  int64_t bands_, tileImages_;
};

}  // namespace

ImageShape ConvBlock::outputShape(const ImageShape& input) const {
  ImageShape shape = input;
  for (const Stage& stage : stages_) shape = stage.conv.outputShape(shape);
  return shape;
}

void ConvBlock::run(const Image& input, const Epilogue& epilogue, const Cpu& cpu) const {
  BlockTiles(stages_, input, epilogue, cpu, tileBytes_).runAll();
}

Results calls::convBlock(Context& context, Arguments& arguments) {
  const Operand input{arguments.tensor(), arguments.tensor()};
  const bool isQuantized = arguments.flag();
  std::vector<ConvBlock::Stage> stages;
  OptionalTensor qparams = input.qparams;
  for (size_t i = 0; i < kMaxStages; ++i) {
    const OptionalTensor weight = arguments.optionalTensor(), channels = arguments.optionalTensor();
    const SizesView fields = arguments.list();
    const bool isLast = i + 1 == kMaxStages;
    Epilogue epilogue =
        isLast ? Epilogue()
               : Epilogue{arguments.choice<Activation>("activation"), arguments.real(), arguments.real()};
    const OptionalTensor next = isLast ? OptionalTensor() : arguments.optionalTensor();
    if (!weight) continue;
    const Geometry geometry = Geometry::from(fields);
    const Geometry* before = stages.empty() ? nullptr : &stages.back().conv.geometry();
    check(
        channels && (next || isLast) && !geometry.transposed && geometry.dims > 0 &&
            (!before || (before->dims == geometry.dims && before->outputChannels == geometry.inputChannels)),
        "convolution ", i + 1, " does not fit its block");
    epilogue.output.qparams = qparamsOf(next, geometry.outputChannels);
    stages.push_back(
        {Conv(convParameters(geometry, *weight, *channels, std::exchange(qparams, next))), epilogue});
  }
  const auto epilogue = EpilogueArguments::read(arguments);
  const Image image = convInput(context, stages[0].conv.geometry(), input, isQuantized);
  const ConvBlock op(std::move(stages));
  return {produce(context, op.outputShape(image.shape), epilogue,
                  [&](const Epilogue& output) { op.run(image, output, context); })};
}

}  // namespace jitquant::runtime
