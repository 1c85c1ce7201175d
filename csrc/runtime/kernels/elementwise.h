// The epilogue by itself, which also changes a tensor's layout and its qparams.
#pragma once

#include "runtime/kernels/common/epilogue.h"

namespace jitquant::runtime {
namespace {

class ElementwiseKernel {
 public:
  ElementwiseKernel(const ElementwiseParams& params, int64_t, Workspace& workspace)
      : params_(params),
        input_(params.input),
        chunkRows_(chunkRowsOf(params)),
        chunks_(ceilDiv(params.pixels, chunkRows_)),
        gathered_(workspace.take<Floats>(input_.channelStride == 1 ? 0 : kMaxRows * kEpilogueVectors)),
        epilogue_(withoutGate(params),
                  input_.qparams.scales && input_.channelStride == 1 ? TileType::UInt8 : TileType::Float,
                  workspace) {}

  int64_t tasks() const { return params_.images * chunks_; }
  int64_t work() const { return params_.images * params_.pixels * params_.channels / kLanes * 12; }

  void run(Range tasks) {
    const bool hasOneBlock = params_.channels <= kEpilogueWidth, packsPlanes = canPackPlanes();
    for (int64_t task = tasks.begin, selected = -1; task < tasks.end; ++task) {
      const int64_t image = task / chunks_, pixel = task % chunks_ * chunkRows_;
      const int64_t rows = min(chunkRows_, params_.pixels - pixel), first = image * params_.pixels + pixel;
      if (packsPlanes && evenRowsAt(input_, first, rows).count == rows) {
        quantizePlanes(first, rows);
        continue;
      }
      for (int64_t channel = 0; channel < params_.channels; channel += kEpilogueWidth) {
        const int64_t width = min(kEpilogueWidth, params_.channels - channel);
        if (!hasOneBlock || selected != image) select(selected = image, channel, width);
        if (input_.channelStride != 1) {
          loadValues(input_, {first, rows, channel, width, kEpilogueVectors}, gathered_);
          epilogue_.run({gathered_, kEpilogueVectors * kVectorBytes, rows, first});
          continue;
        }
        for (int64_t done = 0; done < rows;) {
          const EvenRows even = evenRowsAt(input_, first + done, rows - done);
          const uint8_t* elements = addressOf(input_, first + done, channel);
          const int64_t stride = even.stride * elementBytesOf(input_.qparams);
          if (!hasOneBlock) prefetch(elements + rows * stride, stride, even.count);
          epilogue_.run({elements, stride, even.count, first + done});
          done += even.count;
        }
      }
    }
  }

 private:
  static constexpr int64_t kMaxRows = 64;

  // A chunk of wide rows would not stay in L1.
  static int64_t chunkRowsOf(const ElementwiseParams& params) {
    return params.input.channelStride != 1 || params.channels <= 128 ? kMaxRows
           : params.channels <= 512                                  ? 32
                                                                     : 16;
  }

  static Epilogue withoutGate(const ElementwiseParams& params) {
    Epilogue epilogue = params.epilogue;
    if (params.otherIsGate) epilogue.combine = Combine::None;
    return epilogue;
  }

  // The CPU does not foresee accesses that lie a whole row apart.
  void prefetch(const uint8_t* first, int64_t stride, int64_t rows) const {
    const int64_t bytes = kEpilogueWidth * elementBytesOf(input_.qparams);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < bytes; i += kCacheLine) prefetchToL2(first + row * stride + i);
    }
  }

  void select(int64_t image, int64_t first, int64_t width) {
    epilogue_.select(first, width, [&](int64_t channel, int64_t lanes) {
      const Affine own =
          input_.channelStride == 1 ? dequantizationOf(input_.qparams, channel, lanes) : Affine();
      if (params_.otherIsGate) {
        Floats gate;
        loadValues(params_.epilogue.other, {image, 1, channel, lanes, 1}, &gate);
        return Scaling{{own.scale * gate, own.bias * gate}};
      }
      if (!params_.affine) return Scaling{own};
      const float* scales = params_.affine + image * params_.affineStride + channel;
      const Floats scale = load(scales, lanes);
      return Scaling{{own.scale * scale, fma(own.bias, scale, load(scales + params_.channels, lanes))}};
    });
  }

  bool canPackPlanes() const {
    const Epilogue& epilogue = params_.epilogue;
    return params_.channels <= 4 && !input_.qparams.scales && input_.stride == 1 &&
           input_.channelStride > 1 && !params_.affine && epilogue.activation == Activation::None &&
           epilogue.combine == Combine::None && !epilogue.program && epilogue.output.qparams.scales &&
           epilogue.output.stride == params_.channels;
  }

  // An NCHW picture has too few channels to fill a vector. Its planes are quantized as they lie, into a word
  // for each pixel.
  void quantizePlanes(int64_t first, int64_t pixels) const {
    const OutputRows& output = params_.epilogue.output;
    const int64_t channels = params_.channels;
    Words words[kMaxRows / kLanes] = {};
    const auto* plane = reinterpret_cast<const float*>(addressOf(input_, first));
    for (int64_t channel = 0; channel < channels; ++channel, plane += input_.channelStride) {
      const Floats inverseScale = splat(1 / output.qparams.scales[channel]),
                   zeroPoint = splat(output.qparams.zeroPoints[channel]);
      forVectors(pixels, [&](int64_t start, int64_t count) {
        const Ints values = toQuantized(fma(load(plane + start, count), inverseScale, zeroPoint));
        words[start / kLanes] |= Words(values) << static_cast<int>(8 * channel);
      });
    }
    uint8_t* to = static_cast<uint8_t*>(output.data) + first * channels;
    const auto* bytes = reinterpret_cast<const uint8_t*>(words);
    // A word overlaps the next pixels, so the last few are written exactly.
    const int64_t overlapping = max(0, pixels - 3);
#pragma GCC unroll 8
    for (int64_t i = 0; i < overlapping; ++i) __builtin_memcpy(to + i * channels, bytes + 4 * i, 4);
    for (int64_t i = overlapping; i < pixels; ++i) {
      for (int64_t channel = 0; channel < channels; ++channel)
        to[i * channels + channel] = bytes[4 * i + channel];
    }
  }

  const ElementwiseParams& params_;
  const InputRows input_;
  const int64_t chunkRows_, chunks_;
  Floats* gathered_;
  EpilogueKernel epilogue_;
};

}  // namespace
}  // namespace jitquant::runtime
