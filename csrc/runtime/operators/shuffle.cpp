// pixel_shuffle, pixel_unshuffle and channel_shuffle: one strided copy between two views.
#include <numeric>

#include "runtime/operators/copy.h"
#include "runtime/operators/epilogue.h"

namespace jitquant::runtime {
namespace {

// A view in which each of the last dimensions is split into the given ones.
Tensor split(Context& context, const Tensor& tensor, std::initializer_list<Sizes> parts) {
  const int64_t kept = tensor.rank() - std::ssize(parts);
  Sizes sizes = copyOf(tensor.sizes.first(kept)), strides = copyOf(tensor.strides.first(kept));
  for (int64_t dim = kept; const Sizes& own : parts) {
    sizes.insert(sizes.end(), own.begin(), own.end());
    for (const int64_t stride : contiguousStrides(own)) strides.push_back(stride * tensor.stride(dim));
    ++dim;
  }
  return context.reinterpret(tensor, std::move(sizes), std::move(strides));
}

// Permutes the last dimensions.
Tensor reorder(Context& context, const Tensor& tensor, Sizes last) {
  Sizes order(tensor.rank() - last.size());
  std::iota(order.begin(), order.end(), 0);
  for (const int64_t dim : last) order.push_back(tensor.rank() - std::ssize(last) + dim);
  return context.permute(tensor, order);
}

ImageShape shuffledShape(const ImageShape& input, Shuffling kind, int64_t factor) {
  check(factor > 0 && factor <= 1 << 24, "a shuffle cannot have a factor of ", factor);
  check(kind == Shuffling::Channels || input.dims == 2, "pixels are shuffled in two dimensions");
  const auto [depth, height, width] = input.extents;
  const int64_t area = factor * factor;
  const bool divides = kind == Shuffling::PixelsToChannels
                           ? height % factor == 0 && width % factor == 0
                           : input.channels % (kind == Shuffling::Pixels ? area : factor) == 0;
  check(divides, "sizes of ", Shown{input.sizes}, " cannot be shuffled by a factor of ", factor);
  if (kind == Shuffling::Channels) return input;
  if (kind == Shuffling::Pixels)
    return input.with(input.channels / area,
                      {1, productOf(Sizes{height, factor}), productOf(Sizes{width, factor})});
  return input.with(productOf(Sizes{input.channels, area}), {1, height / factor, width / factor});
}

}  // namespace

Results calls::shuffle(Context& context, Arguments& arguments) {
  const Operand operand{arguments.tensor(), arguments.optionalTensor()};
  const int64_t dims = arguments.integer();
  const auto kind = arguments.choice<Shuffling>("shuffle");
  const int64_t factor = arguments.integer();
  const auto epilogue = EpilogueArguments::read(arguments);
  const ImageShape from(operand.tensor.sizes, dims), to = shuffledShape(from, kind, factor);

  // A channel's qparams do not follow its values into other channels, so the values move as floats.
  const Tensor input = operand.qparams ? applyEpilogue(context, operand, dims, {.isTemporary = true})
                                       : asFloats(context, operand.tensor, "the input");
  const bool isLast = epilogue.isPlain() && !epilogue.outputQParams && !epilogue.total;
  Sizes strides =
      epilogue.isNchw && !epilogue.outputQParams ? contiguousStrides(to.sizes) : to.nhwcStrides(to.channels);
  const Tensor output = isLast ? context.allocate(to.sizes, strides, DType::Float)
                               : context.temporary(to.sizes, strides, DType::Float);
  if (kind == Shuffling::Channels) {
    const auto channelsLast = [&](const Tensor& tensor) {
      Sizes order(dims + 1);
      std::iota(order.begin(), order.end() - 1, 1);
      return reorder(context, tensor, order);
    };
    const int64_t each = from.channels / factor;
    copyElements(reorder(context, split(context, channelsLast(input), {{factor, each}}), {1, 0}),
                 split(context, channelsLast(output), {{each, factor}}));
  } else {
    const bool grows = kind == Shuffling::Pixels;
    const int64_t channels = (grows ? to : from).channels, height = (grows ? from : to).extents[1],
                  width = (grows ? from : to).extents[2];
    const Tensor coarse = reorder(
        context, split(context, grows ? input : output, {{channels, factor, factor}, {height}, {width}}),
        {0, 3, 1, 4, 2});
    const Tensor fine =
        split(context, grows ? output : input, {{channels}, {height, factor}, {width, factor}});
    grows ? copyElements(coarse, fine) : copyElements(fine, coarse);
  }
  return {isLast ? output : applyEpilogue(context, {output}, dims, epilogue)};
}

}  // namespace jitquant::runtime
