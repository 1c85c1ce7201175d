// The end of every kernel that makes rows of channels: scale and bias, the other operand, the activation, a
// pointwise program, and requantizing. It works on tiles of up to kEpilogueWidth channels:
//
//   EpilogueKernel epilogue(params.epilogue, TileType::Int32, workspace);
//   epilogue.select(channel, width, [&](int64_t channel, int64_t lanes) { return Scaling{...}; });
//   epilogue.run({accumulators, stride, rows, firstOutputRow});
//
// The order of its float operations depends only on the epilogue. So a row's result depends
// neither on its place in the batch nor on the microkernel.
#pragma once

#include "runtime/kernels/common/interpreter.h"
#include "runtime/kernels/common/requantize.h"

namespace jitquant::runtime {
namespace {

constexpr int64_t kEpilogueVectors = 4, kEpilogueWidth = kEpilogueVectors * kLanes;

// Some rows of the selected channels, which adjoin.
struct Tile {
  const void* elements;
  int64_t stride;  // in bytes
  int64_t rows, outputRow;
  const RowQParams* rowQParams = nullptr;
};

// From the elements of one vector of channels to their values.
struct Scaling {
  Affine affine = {};
  Floats weightSums = {};  // for TileType::Int32PerRow
};

// A clamp commutes with requantizing, so it does not count.
inline bool onlyRequantizes(const Epilogue& epilogue) {
  return epilogue.output.qparams.scales && epilogue.activation <= Activation::Clamp &&
         epilogue.combine == Combine::None && !epilogue.program;
}

class EpilogueKernel {
 public:
  // The rows of a tile are `outputStep` apart in the output. `isScattered` holds for every phase of a
  // transposed convolution.
  EpilogueKernel(const Epilogue& epilogue, TileType type, Workspace& workspace, bool isScattered = false,
                 int64_t outputStep = 1)
      : epilogue_(epilogue),
        type_(type),
        outputStep_(outputStep),
        combines_(epilogue.combine != Combine::None),
        gathersOther_(combines_ && !isMatrix(epilogue.other)),
        isBuffered_(epilogue.program || epilogue.output.plane > 1),
        store_(!epilogue.output.qparams.scales || isBuffered_ ? Store::Float
               : isScattered || !onlyRequantizes(epilogue)    ? Store::Requantized
                                                              : Store::Folded),
        loops_(epilogueLoopsFor(type, epilogue.activation, store_)),
        channels_(workspace.take<ChannelVector>((isBuffered_ ? 2 : 1) * kEpilogueVectors)),
        values_(workspace.take<Floats>(isBuffered_ ? Interpreter::kTileVectors : 0)),
        others_(workspace.take<Floats>(gathersOther_ ? Interpreter::kTileVectors : 0)),
        interpreter_(epilogue.program, workspace) {}

  template <typename ScalingOf>
  [[gnu::flatten]] void select(int64_t channel, int64_t width, ScalingOf scalingOf) {
    channel_ = epilogue_.firstChannel + channel, width_ = width;
    ChannelVector* own = channels_;
    forVectors(width, [&](int64_t start, int64_t lanes) {
      const Scaling scaling = scalingOf(channel + start, lanes);
      own->affine.scale = scaling.affine.scale, own->affine.bias = scaling.affine.bias;
      (own++)->weightSums = scaling.weightSums;
    });
    selectRest();
  }

  void run(Tile tile) {
    tile.outputRow += epilogue_.firstRow;
    if (isBuffered_ || gathersOther_) return runThroughBuffers(tile);
    EpiloguePass pass = passOf(tile);
    aimAtOutput(pass, tile.outputRow);
    runLoops(loops_, channels_, pass, 0, width_, type_ == TileType::UInt8 ? 1 : 4,
             store_ == Store::Float ? 4 : 1);
  }

  bool takesSingleRows() const {
    return type_ == TileType::Int32PerRow && store_ == Store::Float && !isBuffered_ && !combines_ &&
           epilogue_.activation <= Activation::Clamp;
  }

  // In place of `select` and `run`, which for one row would cost a tenth of its GEMM.
  template <typename ScalingOf>
  void runSingleRow(const Floats* accumulators, const RowQParams& qparams, int64_t outputRow, int64_t channel,
                    int64_t width, ScalingOf scalingOf) const {
    float* output = static_cast<float*>(epilogue_.output.data) +
                    (epilogue_.firstRow + outputRow) * epilogue_.output.stride + epilogue_.firstChannel +
                    channel;
    forVectors(width, [&](int64_t start, int64_t lanes) {
      const Scaling scaling = scalingOf(channel + start, lanes);
      const Floats x = dequantizeRow(toFloats(Ints(accumulators[start / kLanes])), qparams,
                                     scaling.weightSums, scaling.affine);
      store(output + start,
            epilogue_.activation == Activation::Clamp
                ? clamp(x, splat(epilogue_.alpha), splat(epilogue_.beta))
                : x,
            lanes);
    });
  }

  // For a kernel that can requantize in its registers, in place of `run`. If there is more to do, it has no
  // output.
  RequantizedRows requantizedRows(int64_t outputRow) const {
    if (store_ != Store::Folded || type_ != TileType::Int32) return {};
    Floats lows[kEpilogueVectors];
    for (int64_t v = 0; v < kEpilogueVectors; ++v) lows[v] = channels_[v * kLanes < width_ ? v : 0].low;
    EpiloguePass pass{};
    aimAtOutput(pass, epilogue_.firstRow + outputRow);
    return {channels_, toBytes(lows), pass.output, pass.outputStride, width_};
  }

 private:
  // It stores only what the loops read: with few rows, this is a tenth of an N block's time.
  [[gnu::noinline]] void selectRest() {
    const bool clamps = epilogue_.activation == Activation::Clamp;
    const Floats low = splat(clamps ? epilogue_.alpha : -kInfinity),
                 high = splat(clamps ? epilogue_.beta : kInfinity);
    const QParams qparams = epilogue_.output.qparams;
    for (int64_t v = 0; v * kLanes < width_; ++v) {
      const int64_t channel = channel_ + v * kLanes, lanes = width_ - v * kLanes;
      ChannelVector& own = channels_[v];
      if (epilogue_.activation == Activation::LeakyRelu)
        own.slope = epilogue_.slopes ? load(epilogue_.slopes + channel, lanes) : splat(epilogue_.alpha);
      if (combines_ && !gathersOther_) own.other = dequantizationOf(epilogue_.other.qparams, channel, lanes);
      const Floats scale = qparams.scales ? 1 / load(qparams.scales + channel, lanes) : splat(1),
                   zeroPoint = qparams.scales ? load(qparams.zeroPoints + channel, lanes) : Floats{};
      if (store_ == Store::Folded) {
        own.affine.scale *= scale, own.affine.bias = fma(own.affine.bias, scale, zeroPoint);
        own.high = max(min(fma(high, scale, zeroPoint), splat(255)), splat(0));
        own.low = min(max(fma(low, scale, zeroPoint), splat(0)), own.high);
        continue;
      }
      if (epilogue_.activation <= Activation::Clamp) own.low = low, own.high = high;
      if (store_ == Store::Requantized) own.requantizing.scale = scale, own.requantizing.bias = zeroPoint;
      if (!isBuffered_) continue;
      ChannelVector& last = channels_[kEpilogueVectors + v];
      last.affine.scale = scale, last.affine.bias = zeroPoint;
      last.low = splat(qparams.scales ? 0 : -kInfinity), last.high = splat(qparams.scales ? 255 : kInfinity);
    }
  }

  EpiloguePass passOf(const Tile& tile) const {
    const InputRows& other = epilogue_.other;
    const bool readsOther = combines_ && !gathersOther_;
    return {tile.rows,
            kLanes,
            static_cast<const uint8_t*>(tile.elements),
            tile.stride,
            tile.rowQParams,
            nullptr,
            0,
            epilogue_.activation,
            epilogue_.combine,
            readsOther ? addressOf(other, tile.outputRow, channel_) : nullptr,
            outputStep_ * other.stride * elementBytesOf(other.qparams),
            readsOther && other.qparams.scales};
  }

  void aimAtOutput(EpiloguePass& pass, int64_t row, int64_t start = 0) const {
    const OutputRows& output = epilogue_.output;
    const int64_t bytes = elementBytesOf(output.qparams);
    pass.output = static_cast<uint8_t*>(output.data) + (row * output.stride + channel_ + start) * bytes;
    pass.outputStride = outputStep_ * output.stride * bytes;
  }

  // Covers `width` channels from `start` on with the widest loops. The pass points at the first of them.
  static void runLoops(const EpilogueLoops& loops, const ChannelVector* channels, EpiloguePass& pass,
                       int64_t start, int64_t width, int64_t inputBytes, int64_t outputBytes) {
    for (channels += start / kLanes;;) {
      const int64_t whole = width / kLanes, vectors = whole < 2 || !loops.two ? 1 : whole < 4 ? 2 : 4;
      pass.lanes = width;
      (whole == 0     ? loops.partial
       : vectors == 1 ? loops.one
       : vectors == 2 ? loops.two
                      : loops.four)(channels, pass);
      const int64_t done = vectors * kLanes;
      if ((width -= done) <= 0) return;
      channels += vectors, pass.input += done * inputBytes, pass.output += done * outputBytes;
      if (pass.other) pass.other += done * (pass.otherIsQuantized ? 1 : 4);
    }
  }

  // The interpreter takes a power of two of vectors a row, and rows that follow each other in the output.
  [[gnu::noinline]] void runThroughBuffers(const Tile& tile) {
    const int64_t inputBytes = type_ == TileType::UInt8 ? 1 : 4;
    for (int64_t start = 0, vectors; start < width_; start += vectors * kLanes) {
      const int64_t left = ceilDiv(width_ - start, kLanes);
      vectors = left == 3 ? 2 : left;
      const int64_t maxRows = outputStep_ == 1 ? Interpreter::kTileVectors / vectors : 1;
      for (int64_t row = 0; row < tile.rows; row += maxRows) {
        const Area area{tile.outputRow + row * outputStep_, min(maxRows, tile.rows - row), channel_ + start,
                        min(vectors * kLanes, width_ - start), vectors};
        EpiloguePass pass =
            passOf({static_cast<const uint8_t*>(tile.elements) + row * tile.stride + start * inputBytes,
                    tile.stride, area.rows, area.row, tile.rowQParams ? tile.rowQParams + row : nullptr});
        if (pass.other) pass.other += start * (pass.otherIsQuantized ? 1 : 4);
        if (gathersOther_) {
          loadValues(epilogue_.other, area, others_);
          pass.other = reinterpret_cast<const uint8_t*>(others_), pass.otherStride = vectors * kVectorBytes;
        }
        aimAtOutput(pass, area.row, start);
        if (isBuffered_) {
          pass.output = reinterpret_cast<uint8_t*>(values_), pass.outputStride = vectors * kVectorBytes;
          // Lanes past the last channel must hold numbers, since subnormal ones would be slow.
          for (int64_t i = 1; area.width % kLanes != 0 && i <= area.rows; ++i)
            values_[i * vectors - 1] = Floats{};
        }
        runLoops(loops_, channels_, pass, start, area.width, inputBytes, store_ == Store::Float ? 4 : 1);
        if (!isBuffered_) continue;
        const LooseFloats* values = values_;
        if (epilogue_.program) values = interpreter_.run(area, values_);
        storeValues(values, area);
      }
    }
  }

  void storeValues(const LooseFloats* values, const Area& area) const {
    if (epilogue_.output.plane > 1) return storeNchw(values, area);
    constexpr EpilogueLoops kCopy = epilogueLoopsOf<TileType::Float, Curve::Clamp, Store::Float>(),
                            kQuantize = epilogueLoopsOf<TileType::Float, Curve::Clamp, Store::Folded>();
    const QParams& qparams = epilogue_.output.qparams;
    EpiloguePass pass{
        area.rows, kLanes, reinterpret_cast<const uint8_t*>(values), area.vectors * kVectorBytes, nullptr,
        nullptr,   0};
    aimAtOutput(pass, area.row, area.channel - channel_);
    runLoops(qparams.scales ? kQuantize : kCopy, channels_ + kEpilogueVectors, pass, area.channel - channel_,
             area.width, 4, elementBytesOf(qparams));
  }

  void storeNchw(const LooseFloats* values, const Area& area) const {
    const OutputRows& output = epilogue_.output;
    for (int64_t row = 0, count; row < area.rows; row += count) {
      const int64_t image = (area.row + row) / output.plane, pixel = (area.row + row) % output.plane;
      count = min(min(kLanes, area.rows - row), output.plane - pixel);
      for (int64_t start = 0; start < area.width; start += kLanes) {
        float* first = static_cast<float*>(output.data) +
                       (image * output.stride + area.channel + start) * output.plane + pixel;
        const LooseFloats* own = values + row * area.vectors + start / kLanes;
        const int64_t lanes = min(kLanes, area.width - start);
        if (count == 1) {
          for (int64_t lane = 0; lane < lanes; ++lane) {
            prefetchInPlane(first + lane * output.plane);
            first[lane * output.plane] = (*own)[lane];
          }
          continue;
        }
        Floats square[kLanes];
        JITQUANT_UNROLL
        for (int64_t i = 0; i < kLanes; ++i) square[i] = own[min(i, count - 1) * area.vectors];
        transpose(square);
        for (int64_t lane = 0; lane < lanes; ++lane) {
          prefetchInPlane(first + lane * output.plane);
          store(first + lane * output.plane, square[lane], count);
        }
      }
    }
  }

  const Epilogue epilogue_;
  const TileType type_;
  const int64_t outputStep_;
  const bool combines_, gathersOther_, isBuffered_;
  const Store store_;
  const EpilogueLoops loops_;
  ChannelVector* channels_;  // if buffered, those of the final store follow
  Floats *values_, *others_;
  Interpreter interpreter_;
  int64_t channel_ = 0, width_ = 0;
};

inline Floats channelRow(const Weights& weights, ChannelRow row, int64_t channel, int64_t lanes) {
  return load(weights.channels + row * weights.channelStride + channel, lanes);
}

// For a layer whose input is static or float. `offset` has been taken off each of its values.
inline Scaling staticScaling(const Weights& weights, int64_t channel, int64_t lanes, int offset) {
  if (!weights.channels) return {};
  const auto row = [&](ChannelRow which) { return channelRow(weights, which, channel, lanes); };
  const Floats shift = offset ? row(kShiftRow) - static_cast<float>(offset) * row(kSumRow) : row(kShiftRow);
  return {{row(kScaleRow), fma(-shift, row(kScaleRow), row(kBiasRow))}};
}

inline Scaling perRowScaling(const Weights& weights, int64_t channel, int64_t lanes) {
  const auto row = [&](ChannelRow which) { return channelRow(weights, which, channel, lanes); };
  return {{row(kScaleRow), row(kBiasRow)}, row(kSumRow)};
}

}  // namespace
}  // namespace jitquant::runtime
