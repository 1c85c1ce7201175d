// Joins tensors along their channels. Parts that their producers wrote into the result's buffer are not
// copied.
#include <algorithm>
#include <utility>

#include "runtime/operators/copy.h"
#include "runtime/operators/epilogue.h"

namespace jitquant::runtime {
namespace {

// `inputQParams` holds those of the uint8 parts, side by side.
std::vector<Operand> readParts(Context& context, Arguments& arguments, int64_t& dims) {
  std::vector<Operand> parts;
  for (int64_t i = 0; i < kMaxCatParts; ++i) {
    if (const OptionalTensor part = arguments.optionalTensor()) parts.push_back({*part});
  }
  const OptionalTensor inputQParams = arguments.optionalTensor();
  dims = arguments.integer();
  int64_t taken = 0;
  for (Operand& part : parts) {
    if (part.tensor.dtype != DType::UInt8 || !inputQParams) continue;
    const int64_t channels = ImageShape(part.tensor.sizes, dims).channels,
                  first = std::exchange(taken, taken + channels);
    checkDtype(*inputQParams, DType::Float, "a grid");
    check(inputQParams->rank() == 2 && inputQParams->size(0) == 2 && taken <= inputQParams->size(1),
          "the grid has too few channels for the parts");
    part.qparams = context.temporary({2, channels});
    copyElements(context.reinterpret(*inputQParams, {2, channels}, copyOf(inputQParams->strides),
                                     first * inputQParams->stride(1)),
                 *part.qparams);
  }
  return parts;
}

// Without a batch, dimension 1 is not the channels.
Tensor joinAlong(Context& context, std::vector<Operand>& parts, int64_t dims, int64_t dim) {
  Sizes sizes = copyOf(parts[0].tensor.sizes);
  dim = wrapDim(dim, std::ssize(sizes));
  int64_t total = 0;
  for (Operand& part : parts) {
    part = {applyEpilogue(context, part, dims, {.isTemporary = true})};
    if (part.tensor.rank() == std::ssize(sizes)) sizes[dim] = part.tensor.size(dim);
    check(part.tensor.hasSizes(sizes), "sizes of tensors must match except in dimension ", dim);
    total += sizes[dim];
  }
  sizes[dim] = total;
  const Tensor whole = context.temporary(sizes);
  for (int64_t start = 0; const Operand& part : parts) {
    copyElements(part.tensor, context.reinterpret(whole, copyOf(part.tensor.sizes), copyOf(whole.strides),
                                                  start * whole.stride(dim)));
    start += part.tensor.size(dim);
  }
  return whole;
}

// Whether the result's channels from `channel` on, which start at `address`, hold this part already.
bool isInPlace(const Image& part, const uint8_t* address, const QParams& qparams, int64_t channel,
               int64_t stride) {
  const InputRows& rows = part.rows;
  const auto same = [&](const float* own, const float* all) {
    return own && all ? std::equal(own, own + part.shape.channels, all + channel) : own == all;
  };
  return rows.data == address && rows.channelStride == 1 && !rows.dims &&
         (rows.stride == stride || part.shape.rows() == 1) && same(rows.qparams.scales, qparams.scales) &&
         same(rows.qparams.zeroPoints, qparams.zeroPoints);
}

}  // namespace

Results calls::cat(Context& context, Arguments& arguments) {
  int64_t dims = 0;
  std::vector<Operand> parts = readParts(context, arguments, dims);
  const int64_t dim = arguments.integer();
  auto epilogue = EpilogueArguments::read(arguments);
  if (dim != -dims - 1 && dim != parts[0].tensor.rank() - dims - 1) {
    epilogue.into.reset();
    return {applyEpilogue(context, {joinAlong(context, parts, dims, dim)}, dims, epilogue)};
  }

  std::vector<Image> images;
  int64_t channels = 0;
  for (const Operand& part : parts) {
    const ImageShape& shape = images.emplace_back(imageOf(context, part, dims, Needs::Any)).shape;
    const ImageShape& first = images[0].shape;
    check(shape.with(first.channels, shape.extents).sizes == first.sizes,
          "sizes of tensors must match except in their channels, but got ", Shown{first.sizes}, " and ",
          Shown{shape.sizes});
    channels += shape.channels;
  }

  // The buffer is used only if no part in it would change, since others may still read those.
  if (epilogue.into) {
    const std::span<uint8_t> storage = context.storageOf(*epilogue.into);
    const QParams qparams = epilogue.isPlain() ? qparamsOf(epilogue.outputQParams, channels) : QParams();
    bool fits = epilogue.isPlain() && epilogue.offset >= 0 &&
                epilogue.offset <= std::ssize(storage) / (qparams.scales ? 1 : 4) - channels,
         holdsAPart = false;
    for (int64_t channel = 0; const Image& image : images) {
      const auto* data = static_cast<const uint8_t*>(image.rows.data);
      if (fits && !std::less()(data, storage.data()) && std::less()(data, storage.data() + storage.size())) {
        holdsAPart = true;
        fits = isInPlace(image, storage.data() + (epilogue.offset + channel) * (qparams.scales ? 1 : 4),
                         qparams, channel, epilogue.total);
      }
      channel += image.shape.channels;
    }
    if (!fits || !holdsAPart) epilogue.into.reset();
    epilogue.containsInto = true;
  }

  return {produce(
      context, images[0].shape.with(channels, images[0].shape.extents), epilogue, [&](Epilogue output) {
        const OutputRows& rows = output.output;
        for (const Image& image : images) {
          const uint8_t* address =
              static_cast<uint8_t*>(rows.data) + output.firstChannel * (rows.qparams.scales ? 1 : 4);
          if (image.shape.channels > 0 && image.rows.data != address)
            Elementwise().prepare(image, output, context).run(context.threads);
          output.firstChannel += image.shape.channels;
        }
      })};
}

}  // namespace jitquant::runtime
