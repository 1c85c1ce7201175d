// Pools and resizing.
#include <cmath>

#include "runtime/operators/epilogue.h"
#include "runtime/operators/taps.h"

namespace jitquant::runtime {
namespace {

class Resample {
 public:
  // `tapsOf(dim, inputs)` gives the taps of one of the image's own dimensions.
  template <typename TapsOf>
  Resample(Resampling kind, const ImageShape& input, const TapsOf& tapsOf) : kind_(kind) {
    check(input.channels > 0 && input.pixels() > 0,
          "the input can be empty only in its batch dimension, but its sizes are ", Shown{input.sizes});
    for (int64_t axis = 0; axis < kAxes; ++axis) {
      const int64_t dim = axis - (kAxes - input.dims);
      axes_.push_back(dim < 0 ? AxisTaps::resize(Resampling::Nearest, 1, 1)
                              : tapsOf(dim, input.extents[axis]));
    }
  }

  ImageShape outputShape(const ImageShape& input) const {
    return input.with(input.channels,
                      {axes_[0].taps().outputs, axes_[1].taps().outputs, axes_[2].taps().outputs});
  }

  // The maximum of one quantized value is that value, and the kernel need not dequantize it.
  Launch<ResampleParams> prepare(const Image& input, const Epilogue& epilogue, const Cpu& cpu) const {
    const bool picksOne = kind_ == Resampling::Nearest || kind_ == Resampling::NearestExact;
    return {cpu.kernels.resample,
            {input.rows,
             input.shape.images,
             input.shape.channels,
             {axes_[0].taps(), axes_[1].taps(), axes_[2].taps()},
             kind_ == Resampling::Max || (picksOne && input.rows.qparams.scales),
             epilogue},
            cpu.threads.count};
  }

 private:
  Resampling kind_;
  std::vector<AxisTaps> axes_;
};

// Takes each channel for an image of its own.
Tensor resizePlanes(Context& context, const Resample& op, const Tensor& input, int64_t dims,
                    const EpilogueArguments& epilogue) {
  Sizes sizes = copyOf(input.sizes), strides = copyOf(input.strides);
  sizes.insert(sizes.end() - dims, 1), strides.insert(strides.end() - dims, 1);
  const Image planes = imageOf(context, {context.reinterpret(input, sizes, strides)}, dims, Needs::Nhwc);
  const Sizes resized = op.outputShape({input.sizes, dims}).sizes;
  const Tensor result = epilogue.isPlain() ? context.result(resized) : context.temporary(resized);
  if (result.numel() > 0) op.prepare(planes, {.output = {result.data, 1}}, context).run(context.threads);
  return epilogue.isPlain() ? result : applyEpilogue(context, {result}, dims, epilogue);
}

}  // namespace

Results calls::pool(Context& context, Arguments& arguments) {
  const Operand input{arguments.tensor(), arguments.optionalTensor()};
  const auto kind = arguments.choice<Resampling>("pool");
  check(kind <= Resampling::AverageInside, "there is no pool ", static_cast<int64_t>(kind));
  Sizes fields = copyOf(arguments.list());
  fields.insert(fields.begin(), {false, false, 1, 1, 1});
  const Geometry geometry = Geometry::from(fields);
  const bool ceilMode = arguments.flag();
  checkImageRank(input.tensor, geometry.dims, false);
  const Image image = imageOf(context, input, geometry.dims, Needs::Nhwc);
  const Resample op(kind, image.shape, [&](int64_t dim, int64_t inputs) {
    return AxisTaps::pool(kind, inputs, geometry.windows[kAxes - geometry.dims + dim], ceilMode);
  });
  return {produce(context, op, image, EpilogueArguments::read(arguments))};
}

Results calls::resize(Context& context, Arguments& arguments) {
  const Operand input{arguments.tensor(), arguments.optionalTensor()};
  const int64_t dims = arguments.integer();
  const auto kind = arguments.choice<Resampling>("way to resize");
  const SizesView sizes = arguments.list();
  const bool areFactors = arguments.flag(), likeInterpolate = arguments.flag();
  const auto epilogue = EpilogueArguments::read(arguments);
  const std::span<const double> factors = arguments.list<double>();
  const bool keepsFactors = arguments.flag();

  check(kind >= Resampling::Adaptive, "there is no way to resize ", static_cast<int64_t>(kind));
  check((factors.empty() ? std::ssize(sizes) : std::ssize(factors)) == dims, "expected ", dims,
        " sizes or factors");
  // F.interpolate takes the channels of an image without a batch for one, and its first axis for channels.
  const bool keepsFirstAxis = likeInterpolate &&
                              (kind == Resampling::Nearest || kind == Resampling::NearestExact) && dims > 1 &&
                              input.tensor.rank() == dims + 1;
  checkImageRank(input.tensor, dims, kind != Resampling::Adaptive && !keepsFirstAxis);
  const Resample op(kind, {input.tensor.sizes, dims}, [&](int64_t dim, int64_t inputs) {
    if (keepsFirstAxis && dim == 0) return AxisTaps::resize(kind, inputs, inputs);
    if (factors.empty())
      return AxisTaps::resize(kind, inputs,
                              areFactors ? productOf(std::array{inputs, sizes[dim]}) : sizes[dim]);
    const double outputs = std::floor(static_cast<double>(inputs) * factors[dim]);
    check(outputs >= 1 && outputs <= 1 << 28, "cannot resize to a size of ", outputs);
    return AxisTaps::resize(kind, inputs, static_cast<int64_t>(outputs), keepsFactors ? factors[dim] : 0);
  });
  // So few channels would leave most lanes idle.
  constexpr int64_t kMaxPlanes = 4;
  if (dims <= 2 && !input.qparams && input.tensor.size(-dims - 1) <= kMaxPlanes && epilogue.isNchw &&
      !epilogue.outputQParams && !epilogue.total)
    return {resizePlanes(context, op, input.tensor, dims, epilogue)};
  return {produce(context, op, imageOf(context, input, dims, Needs::Nhwc), epilogue)};
}

}  // namespace jitquant::runtime
