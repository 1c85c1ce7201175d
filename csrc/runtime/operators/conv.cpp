#include "runtime/operators/conv.h"

#include <algorithm>

#include "runtime/operators/epilogue.h"

namespace jitquant::runtime {
namespace {

Extents remaindersOf(const Geometry& geometry, int64_t phase) {
  const int64_t height = geometry.windows[1].stride, width = geometry.windows[2].stride;
  return {phase / width / height, phase / width % height, phase % width};
}

// The first tap of a transposed window that reaches this remainder; past the window's end if none does.
int64_t firstTap(const Window& window, int64_t remainder) {
  for (int64_t tap = 0; tap < window.tapStep(); ++tap) {
    if (tap * window.dilation % window.stride == remainder) return tap;
  }
  return window.size;
}

// For each tap of a matrix, its index in torch's window, or -1. A phase has its taps in reverse.
std::vector<int64_t> windowIndicesOf(const Geometry& geometry, int64_t phase) {
  std::vector<int64_t> indices{0};
  for (int64_t axis = 0; axis < kAxes; ++axis) {
    const Window& window = geometry.windows[axis];
    const int64_t taps = geometry.tapsOf(window),
                  first = firstTap(window, remaindersOf(geometry, phase)[axis]);
    std::vector<int64_t> inner;
    for (const int64_t outer : indices) {
      for (int64_t i = 0; i < taps; ++i) {
        const int64_t tap = geometry.transposed ? first + (taps - 1 - i) * window.tapStep() : i;
        inner.push_back(outer < 0 || tap >= window.size ? -1 : outer * window.size + tap);
      }
    }
    indices = std::move(inner);
  }
  return indices;
}

Axis axisOf(const Geometry& geometry, const Window& window, int64_t inputs, int64_t outputs,
            int64_t remainder) {
  if (!geometry.transposed)
    return {inputs, outputs, window.size, window.stride, window.dilation, -window.before, outputs};
  const int64_t stride = window.stride, taps = geometry.tapsOf(window),
                dilation = window.dilation * window.tapStep() / stride;
  const int64_t first = ((remainder - window.before) % stride + stride) % stride;
  const int64_t last = (first + window.before - firstTap(window, remainder) * window.dilation) / stride;
  return {inputs,   ceilDiv(outputs - first, stride), taps,    1,
          dilation, last - (taps - 1) * dilation,     outputs, stride,
          first};
}

}  // namespace

Extents outputExtents(const Geometry& geometry, const Extents& input) {
  Extents output;
  for (int64_t axis = 0; axis < kAxes; ++axis) {
    const Window& window = geometry.windows[axis];
    const int64_t padding = window.before + window.after;
    check(input[axis] > 0, "a convolution's input can be empty only in its batch dimension");
    if (geometry.transposed) {
      output[axis] = (input[axis] - 1) * window.stride + window.span() - padding;
      check(output[axis] > 0,
            "the input is too small: the transposed convolution's result would have a size of ",
            output[axis]);
    } else {
      check(input[axis] + padding >= window.span(), "the input is too small: padded, it has a size of ",
            input[axis] + padding, ", and the convolution's kernel one of ", window.span());
      output[axis] = (input[axis] + padding - window.span()) / window.stride + 1;
    }
  }
  return output;
}

void arrangeWeight(const Geometry& geometry, const float* weight, float* matrices) {
  const int64_t inputs = geometry.inputChannels / geometry.groups,
                outputs = geometry.outputChannels / geometry.groups;
  const int64_t window = geometry.windows[0].size * geometry.windows[1].size * geometry.windows[2].size;
  const int64_t merged = geometry.groups / geometry.matrices(), depth = geometry.gemmK();
  const int64_t inputStride = geometry.transposed ? outputs * window : window;
  std::fill_n(matrices, geometry.phases() * geometry.outputChannels * depth, 0.F);
  for (int64_t phase = 0; phase < geometry.phases(); ++phase) {
    const std::vector<int64_t> indices = windowIndicesOf(geometry, phase);
    for (int64_t channel = 0; channel < geometry.outputChannels; ++channel, matrices += depth) {
      const int64_t group = channel / outputs;
      const float* own =
          weight +
          (geometry.transposed ? group * inputs * outputs + channel % outputs : channel * inputs) * window;
      for (int64_t tap = 0; tap < std::ssize(indices); ++tap) {
        for (int64_t input = 0; indices[tap] >= 0 && input < inputs; ++input)
          matrices[(tap * merged + group % merged) * inputs + input] =
              own[input * inputStride + indices[tap]];
      }
    }
  }
}

Conv::Conv(const Parameters& parameters)
    : parameters_(parameters),
      zeros_(parameters.geometry.inputChannels * (parameters.qparams.scales ? 1 : sizeof(float)) +
             kSlackBytes) {
  const float* zeroPoints = parameters.qparams.zeroPoints;
  std::transform(zeroPoints, zeroPoints + (zeroPoints ? parameters.geometry.inputChannels : 0),
                 zeros_.begin(),
                 [](float zero) { return static_cast<uint8_t>(std::min(255.F, std::max(0.F, zero))); });
}

ImageShape Conv::outputShape(const ImageShape& input) const {
  const Geometry& geometry = parameters_.geometry;
  const PaddingMode mode = parameters_.paddingMode;
  for (int64_t axis = 0; axis < kAxes && (mode == PaddingMode::Reflect || mode == PaddingMode::Circular);
       ++axis) {
    const int64_t padding = std::max(geometry.windows[axis].before, geometry.windows[axis].after);
    check(padding + (mode == PaddingMode::Reflect) <= input.extents[axis], "a padding of ", padding,
          " is too large for an input with sizes ", Shown{input.sizes});
  }
  return input.with(geometry.outputChannels, outputExtents(geometry, input.extents));
}

ConvParams Conv::paramsFor(const InputRows& input, int64_t images, const Extents& extents,
                           const Epilogue& epilogue, int64_t phase) const {
  const auto& [geometry, packed, channels, type, takesFloats, qparams, gains, paddingMode] = parameters_;
  const int64_t matrices = geometry.matrices(), n = geometry.gemmN(), k = geometry.gemmK();
  ConvParams params{
      input,
      images,
      geometry.inputChannels,
      matrices,
      {},
      paddingMode,
      zeros_.data(),
      {packed + phase * matrices * packedBytes(n, k, type), type, n, k,
       channels + phase * geometry.outputChannels, geometry.phases() * geometry.outputChannels, takesFloats},
      epilogue,
      gains};
  const Extents outputs = outputExtents(geometry, extents);
  for (int64_t axis = 0; axis < kAxes; ++axis) {
    params.axes[axis] = axisOf(geometry, geometry.windows[axis], extents[axis], outputs[axis],
                               remaindersOf(geometry, phase)[axis]);
  }
  return params;
}

Launch<ConvParams> Conv::prepare(ConvParams params, const Cpu& cpu) const {
  if (geometry().isDepthwise()) return {cpu.kernels.depthwise, params, cpu.threads.count};

  // The pixels of a pointwise convolution make one long line.
  if (std::ranges::all_of(params.axes, [](const Axis& axis) {
        return axis.taps == 1 && axis.stride == 1 && axis.origin == 0 && axis.inputs == axis.outputs &&
               axis.resultSize == axis.outputs;
      })) {
    const int64_t rows =
        params.images * params.axes[0].outputs * params.axes[1].outputs * params.axes[2].outputs;
    params.images = 1, params.axes[0] = params.axes[1] = {};
    params.axes[2] = {.inputs = rows, .outputs = rows, .resultSize = rows};
  }
  return {cpu.kernels.conv, params, cpu.threads.count};
}

void Conv::run(const Image& input, const Epilogue& epilogue, const Cpu& cpu) const {
  for (int64_t phase = 0; phase < parameters_.geometry.phases(); ++phase)
    prepare(paramsFor(input.rows, input.shape.images, input.shape.extents, epilogue, phase), cpu)
        .run(cpu.threads);
}

Conv::Parameters convParameters(const Geometry& geometry, const Tensor& weight, const Tensor& channels,
                                const OptionalTensor& inputQParams) {
  const bool isFloat = !inputQParams && weight.dtype == DType::Float;
  const WeightType type = isFloat ? WeightType::Float32 : WeightType::Int8;
  const DType dtype = isFloat ? DType::Float : DType::Int8;
  const int64_t count =
      geometry.isDepthwise()
          ? geometry.taps() * geometry.groups
          : productOf(std::array{geometry.phases() * geometry.matrices(),
                                 packedBytes(geometry.gemmN(), geometry.gemmK(), type) / bytesOf(dtype)});
  return {
      geometry,
      packedData(weight, dtype, count, "the packed weight"),
      packedFloats(channels, kChannelRows * geometry.phases() * geometry.outputChannels, "the channel table"),
      type,
      isFloat,
      qparamsOf(inputQParams, geometry.inputChannels)};
}

Image convInput(Context& context, const Geometry& geometry, Operand input, bool isQuantized) {
  checkImageRank(input.tensor, geometry.dims, geometry.batched);
  check(input.tensor.size(-geometry.dims - 1) == geometry.inputChannels, "expected an input with ",
        geometry.inputChannels, " channels, but its sizes are ", Shown{input.tensor.sizes});
  if (input.qparams && !isQuantized)
    input.tensor = applyEpilogue(context, {input.tensor}, geometry.dims,
                                 {.outputQParams = input.qparams, .isTemporary = true});
  return imageOf(context, input, geometry.dims, Needs::Nhwc);
}

Results calls::conv(Context& context, Arguments& arguments) {
  const Tensor input = arguments.tensor();
  const OptionalTensor inputQParams = arguments.optionalTensor();
  const bool isQuantized = arguments.flag();
  const Tensor weight = arguments.tensor(), channels = arguments.tensor();
  const Geometry geometry = Geometry::from(arguments.list());
  const OptionalTensor gains = arguments.optionalTensor();
  const auto epilogue = EpilogueArguments::read(arguments);
  Conv::Parameters parameters = convParameters(geometry, weight, channels, inputQParams);
  const bool takesFloats = parameters.takesFloats |= arguments.flag();
  parameters.paddingMode = arguments.choice<PaddingMode>("padding mode");

  check(inputQParams || (!isQuantized && (takesFloats || !geometry.isDepthwise())),
        "the convolution needs a grid for its input");
  check(!inputQParams || !takesFloats, "a layer that multiplies floats has no grid");
  check(!gains || (!inputQParams && !takesFloats && geometry.groups == 1),
        "only a convolution that rounds each window has gains");
  check(parameters.paddingMode == PaddingMode::Zeros || !geometry.transposed,
        "a transposed convolution has no padding mode");
  if (gains) parameters.gains = packedFloats(*gains, geometry.inputChannels, "the gains");
  const Conv op(parameters);
  const Image image = convInput(context, geometry, {input, inputQParams}, isQuantized);
  return {produce(context, op.outputShape(image.shape), epilogue,
                  [&](const Epilogue& output) { op.run(image, output, context); })};
}

}  // namespace jitquant::runtime
