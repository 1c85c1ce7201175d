// Resizing that keeps or adds lines. Each line of the input is resized in width once, and then serves all the
// lines of the result that blend it.
#pragma once

#include "runtime/kernels/resample.h"

namespace jitquant::runtime {
namespace {

class UpsampleKernel {
 public:
  static bool takes(const ResampleParams& params) {
    const auto& [depth, height, width] = params.axes;
    return !params.takesMaximum && depth.inputs == 1 && depth.starts[depth.outputs] == 1 &&
           depth.weights[0] == 1 && depth.outputs == 1 && height.outputs >= height.inputs &&
           maxTapsOf(height) <= kSlots && (height.outputs > 1 || isPlane(params));
  }

  UpsampleKernel(const ResampleParams& params, int64_t, Workspace& workspace)
      : params_(params),
        isPlane_(isPlane(params)),
        pieceColumns_(isPlane_ ? kPieceVectors * kLanes : kPieceVectors / kEpilogueVectors),
        pieces_(ceilDiv(params.axes[2].outputs, pieceColumns_)),
        bands_(ceilDiv(params.axes[1].outputs, kBandLines)),
        channelBlocks_(ceilDiv(params.channels, kEpilogueWidth)),
        lines_(workspace.take<Floats>((kSlots + 1) * kPieceVectors)),
        epilogue_(params.epilogue, TileType::Float, workspace) {}

  int64_t tasks() const { return params_.images * bands_ * pieces_ * channelBlocks_; }
  int64_t work() const {
    return params_.images * params_.axes[1].outputs * params_.axes[2].outputs * params_.channels / 2;
  }

  void run(Range tasks) {
    const auto& [depth, height, width] = params_.axes;
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t band = task / channelBlocks_ / pieces_,
                    x = task / channelBlocks_ % pieces_ * pieceColumns_,
                    channel = task % channelBlocks_ * kEpilogueWidth;
      const Piece piece{band / bands_, x, min(pieceColumns_, width.outputs - x), channel,
                        min(kEpilogueWidth, params_.channels - channel)};
      epilogue_.select(channel, piece.width, [](int64_t, int64_t) { return Scaling(); });
      for (int64_t& line : lineInSlot_) line = -1;
      for (int64_t y = band % bands_ * kBandLines, end = min(y + kBandLines, height.outputs); y < end; ++y) {
        const int64_t row = (piece.image * height.outputs + y) * width.outputs + x;
        const Floats* values = blend(piece, y);
        if (isPlane_) {
          copyBytes(static_cast<uint8_t*>(params_.epilogue.output.data) + 4 * row,
                    reinterpret_cast<const uint8_t*>(values), 4 * piece.columns);
        } else {
          epilogue_.run({values, ceilDiv(piece.width, kLanes) * kVectorBytes, piece.columns, row});
        }
      }
    }
  }

 private:
  // Two lines and their blend take 12 kB of L1 with AVX-512. Four lines are those of a cubic kernel.
  static constexpr int64_t kPieceVectors = 64, kSlots = 4, kBandLines = 64;

  // Some columns and channels of the result.
  struct Piece {
    int64_t image, x, columns, channel, width;
  };

  // One channel of floats that are only stored. The columns then lie across the lanes.
  static bool isPlane(const ResampleParams& params) {
    const Epilogue& epilogue = params.epilogue;
    return params.channels == 1 && !params.input.qparams.scales && !epilogue.output.qparams.scales &&
           epilogue.output.stride == 1 && epilogue.activation == Activation::None &&
           epilogue.combine == Combine::None && !epilogue.program;
  }

  const Floats* blend(const Piece& piece, int64_t y) {
    const Taps& height = params_.axes[1];
    const int64_t first = height.starts[y], end = height.starts[y + 1],
                  count = isPlane_ ? ceilDiv(piece.columns, kLanes)
                                   : piece.columns * ceilDiv(piece.width, kLanes);
    if (end == first + 1 && height.weights[first] == 1) return lineOf(piece, height.positions[first]);
    Floats* sums = lines_ + kSlots * kPieceVectors;
    for (int64_t tap = first; tap < end; tap += 2) {
      const bool hasTwo = tap + 1 < end;
      const Floats *upper = lineOf(piece, height.positions[tap]),
                   *lower = lineOf(piece, height.positions[tap + hasTwo]);
      const Floats above = splat(height.weights[tap]), below = splat(height.weights[tap + hasTwo]);
      for (int64_t i = 0; i < count; ++i) {
        const Floats sum = fma(upper[i], above, tap == first ? Floats{} : sums[i]);
        sums[i] = hasTwo ? fma(lower[i], below, sum) : sum;
      }
    }
    return sums;
  }

  const Floats* lineOf(const Piece& piece, int64_t line) {
    Floats* slot = lines_ + line % kSlots * kPieceVectors;
    if (lineInSlot_[line % kSlots] == line) return slot;
    lineInSlot_[line % kSlots] = line;
    const uint8_t* input = addressOf(
        params_.input, (piece.image * params_.axes[1].inputs + line) * params_.axes[2].inputs, piece.channel);
    if (params_.input.qparams.scales) {
      resizePixels(piece, input, slot);
    } else {
      isPlane_ ? resizeValues(piece, reinterpret_cast<const float*>(input), slot)
               : resizePixels(piece, reinterpret_cast<const float*>(input), slot);
    }
    return slot;
  }

  void resizeValues(const Piece& piece, const float* input, Floats* results) const {
    const Taps width = params_.axes[2];
    const int64_t stride = params_.input.stride;
    results[(piece.columns - 1) / kLanes] = Floats{};
    auto* result = reinterpret_cast<LooseFloat*>(results);
    for (int64_t x = piece.x, tap = width.starts[x]; x < piece.x + piece.columns; ++x) {
      float sum = 0;
      for (; tap < width.starts[x + 1]; ++tap)
        sum += input[width.positions[tap] * stride] * width.weights[tap];
      *result++ = sum;
    }
  }

  template <typename Element>
  void resizePixels(const Piece& piece, const Element* input, Floats* results) const {
    const Taps width = params_.axes[2];
    const int64_t stride = params_.input.stride, vectors = ceilDiv(piece.width, kLanes);
    forVectors(piece.width, [&](int64_t start, int64_t lanes) {
      const QParams& qparams = params_.input.qparams;
      const Floats zeroPoint = sizeof(Element) == 1 ? load(qparams.zeroPoints + piece.channel + start, lanes)
                                                    : Floats{},
                   scale =
                       sizeof(Element) == 1 ? load(qparams.scales + piece.channel + start, lanes) : splat(1);
      Floats* result = results + start / kLanes;
      for (int64_t x = piece.x, tap = width.starts[x]; x < piece.x + piece.columns; ++x, result += vectors) {
        Floats sum{};
        for (; tap < width.starts[x + 1]; ++tap)
          sum = fma(load(input + width.positions[tap] * stride + start, lanes) - zeroPoint,
                    splat(width.weights[tap]), sum);
        *result = sum * scale;
      }
    });
  }

  const ResampleParams& params_;
  const bool isPlane_;
  const int64_t pieceColumns_, pieces_, bands_, channelBlocks_;
  Floats* lines_;  // the slots, and then the blend
  int64_t lineInSlot_[kSlots] = {};
  EpilogueKernel epilogue_;
};

struct ResampleSelector {
  static void select(const ResampleParams& params, auto visit) {
    if (UpsampleKernel::takes(params)) return visit(Tag<UpsampleKernel>());
    visit(Tag<ResampleKernel>());
  }
};

}  // namespace
}  // namespace jitquant::runtime
