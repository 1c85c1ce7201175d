#include "runtime/operators/epilogue.h"

#include "runtime/operators/copy.h"
#include "runtime/operators/pointwise.h"

namespace jitquant::runtime {
namespace {

std::optional<Operand> readOperand(Arguments& arguments) {
  const OptionalTensor tensor = arguments.optionalTensor(), qparams = arguments.optionalTensor();
  return tensor ? std::optional(Operand{*tensor, qparams}) : std::nullopt;
}

template <typename Body>
void forOperands(EpilogueArguments& arguments, Body body) {
  if (arguments.other) body(*arguments.other);
  for (std::optional<Operand>& operand : arguments.operands) {
    if (operand) body(*operand);
  }
}

// Converts the operands that have no qparams to floats. Returns `sizes`, widened by all operands.
Sizes prepareOperands(Context& context, EpilogueArguments& arguments, Sizes sizes) {
  forOperands(arguments, [&](Operand& operand) {
    if (!operand.qparams) operand.tensor = asFloats(context, operand.tensor, "an operand", Accepts::Promoted);
    broadcast(sizes, operand.tensor.sizes);
  });
  return sizes;
}

// The result's place in the buffer of a `cat`, which the first of its parts allocates. If an earlier part is
// not in such a buffer, or has other sizes, there is no place, and the `cat` copies its parts.
OptionalTensor placeInBuffer(Context& context, const ImageShape& shape, const EpilogueArguments& arguments,
                             DType dtype) {
  const auto [offset, total] = std::pair(arguments.offset, arguments.total);
  check(total <= 1 << 24 && offset >= 0 && offset <= total, "a buffer cannot have ", total,
        " channels, with a part at ", offset);
  if (offset + shape.channels > total || productOf(shape.sizes) == 0) return std::nullopt;
  const ImageShape whole = shape.with(total, shape.extents);
  const Sizes strides = shape.nhwcStrides(total);
  const Tensor base = arguments.into ? *arguments.into : context.allocate(whole.sizes, strides, dtype);
  if (base.dtype != dtype || base.rank() != std::ssize(strides) || !std::ranges::equal(base.strides, strides))
    return std::nullopt;
  const std::span<uint8_t> storage = context.storageOf(base);
  if (std::ssize(storage) != productOf(whole.sizes) * bytesOf(dtype)) return std::nullopt;
  uint8_t* start = storage.data() + offset * bytesOf(dtype);
  // A part that is no slice of channels at all, or one that the result would overwrite, was made elsewhere.
  const int64_t first = (base.as<uint8_t>() - storage.data()) / bytesOf(dtype),
                last = first + base.size(shape.channelDim());
  if (arguments.into && !arguments.containsInto && first < offset + shape.channels && offset < last)
    return std::nullopt;
  return context.view(base, start, shape.sizes, strides);
}

OutputRows allocateOutput(Context& context, const ImageShape& shape, const EpilogueArguments& arguments,
                          Tensor& result) {
  const DType dtype = arguments.outputQParams ? DType::UInt8 : DType::Float;
  const QParams qparams = qparamsOf(arguments.outputQParams, shape.channels);
  if (const OptionalTensor part =
          arguments.total ? placeInBuffer(context, shape, arguments, dtype) : std::nullopt)
    return {(result = *part).data, arguments.total, qparams};
  const bool isNchw = arguments.isNchw && !arguments.outputQParams && shape.dims > 0;
  Sizes strides = isNchw ? contiguousStrides(shape.sizes) : shape.nhwcStrides(shape.channels);
  result = arguments.isTemporary ? context.temporary(shape.sizes, std::move(strides), dtype)
                                 : context.allocate(shape.sizes, strides, dtype);
  return {result.data, shape.channels, qparams, isNchw && shape.channels > 1 ? shape.pixels() : 0};
}

// A program that is only a PReLU becomes the activation, which has a loop of its own.
void specialize(Epilogue& epilogue) {
  const ProgramParams& program = *epilogue.program;
  if (program.count != 3 || epilogue.activation != Activation::None || epilogue.combine == Combine::Multiply)
    return;
  const Step &own = program.steps[0], &slopes = program.steps[1], &prelu = program.steps[2];
  if (own.instruction.opcode != Opcode::Operand || own.instruction.arguments[0] != 0 ||
      slopes.instruction.opcode != Opcode::Channel || prelu.instruction.opcode != Opcode::Prelu ||
      prelu.instruction.arguments[0] != own.slot || prelu.instruction.arguments[1] != slopes.slot)
    return;
  epilogue.activation = Activation::LeakyRelu;
  epilogue.slopes = program.constants + slopes.instruction.arguments[0] * program.constantStride;
  if (epilogue.combine == Combine::AddAfter) epilogue.combine = Combine::AddBefore;
  epilogue.program = nullptr;
}

// The operands must be prepared, and broadcast to `shape`.
Tensor produceWhole(Context& context, const ImageShape& shape, const EpilogueArguments& arguments,
                    const std::function<void(const Epilogue&)>& run) {
  Epilogue epilogue{arguments.activation, arguments.alpha, arguments.beta, arguments.combine};
  if (arguments.other) epilogue.other = rowsOf(context, *arguments.other, shape);
  std::optional<CompiledProgram> compiled;
  std::optional<ProgramParams> program;
  if (!arguments.program.empty()) {
    const OptionalTensor& constants = arguments.constants;
    check(!constants || constants->rank() == 2, "a program's constants must be a matrix");
    const int64_t operands = !arguments.operands[0] ? 0 : arguments.operands[1] ? 2 : 1;
    program =
        compiled.emplace(Program::from(arguments.program), 1 + operands, constants ? constants->size(0) : 0)
            .params();
    if (constants)
      program->constants =
          packedFloats(*constants, constants->size(0) * shape.channels, "a program's constants");
    program->constantStride = shape.channels;
    for (int64_t i = 0; i < operands; ++i)
      program->operands[1 + i] = rowsOf(context, *arguments.operands[i], shape);
    epilogue.program = &*program;
    specialize(epilogue);
  }
  Tensor result;
  epilogue.output = allocateOutput(context, shape, arguments, result);
  if (result.numel() > 0) run(epilogue);
  return result;
}

bool isGateOf(const Tensor& gate, const ImageShape& shape) {
  return shape.pixels() > 1 && gate.hasSizes(shape.with(shape.channels, {1, 1, 1}).sizes);
}

}  // namespace

EpilogueArguments EpilogueArguments::read(Arguments& arguments) {
  EpilogueArguments read{arguments.choice<Activation>("activation"),
                         arguments.real(),
                         arguments.real(),
                         arguments.choice<Combine>("combination"),
                         readOperand(arguments),
                         arguments.optionalTensor(),
                         arguments.flag(),
                         arguments.list(),
                         arguments.optionalTensor(),
                         {readOperand(arguments), readOperand(arguments)},
                         arguments.optionalTensor(),
                         arguments.integer(),
                         arguments.integer()};
  check(read.combine == Combine::None || read.other, "the operand to combine with is missing");
  if (read.combine == Combine::None) read.other.reset();
  return read;
}

Tensor produce(Context& context, const ImageShape& shape, EpilogueArguments arguments,
               const std::function<void(const Epilogue&)>& run) {
  if (arguments.combine == Combine::None && arguments.program.empty())
    return produceWhole(context, shape, arguments, run);
  if (prepareOperands(context, arguments, shape.sizes) == shape.sizes)
    return produceWhole(context, shape, arguments, run);
  return applyEpilogue(context, {produceWhole(context, shape, {.isTemporary = true}, run)}, shape.dims,
                       arguments);
}

Launch<ElementwiseParams> Elementwise::prepare(const Image& input, const Epilogue& epilogue,
                                               const Cpu& cpu) const {
  const ImageShape& shape = input.shape;
  const bool keepsImages = affineStride != 0 || (shape.dims > 0 && input.rows.channelStride > 1);
  return {cpu.kernels.elementwise,
          {input.rows, keepsImages ? shape.images : 1, keepsImages ? shape.pixels() : shape.rows(),
           shape.channels, false, epilogue, affine, affineStride},
          cpu.threads.count};
}

Tensor applyEpilogue(Context& context, Operand input, int64_t dims, EpilogueArguments arguments) {
  const ImageShape own(input.tensor.sizes, dims);
  if (!input.qparams) input.tensor = asFloats(context, input.tensor, "the input");
  const Sizes sizes = prepareOperands(context, arguments, own.sizes);

  // From NCHW floats to NCHW floats, the channels need not be the vectors' lanes unless they have constants.
  bool keepsNchw = arguments.isNchw && !arguments.outputQParams && !arguments.constants && !arguments.total &&
                   !input.qparams && input.tensor.hasSizes(sizes) && input.tensor.isContiguous();
  forOperands(arguments, [&](const Operand& operand) { keepsNchw &= !operand.qparams; });
  const ImageShape shape(sizes, keepsNchw && own.extents.back() >= own.channels ? 0 : dims);

  const bool commutes = arguments.combine == Combine::AddBefore || arguments.activation == Activation::None;
  if (arguments.other && commutes && arguments.other->tensor.hasSizes(sizes) && isGateOf(input.tensor, shape))
    std::swap(input, *arguments.other);
  const Image image{shape, rowsOf(context, input, shape)};
  return produceWhole(context, shape, arguments, [&](Epilogue epilogue) {
    if (arguments.combine != Combine::Multiply || arguments.activation != Activation::None ||
        !isGateOf(arguments.other->tensor, shape))
      return Elementwise().prepare(image, epilogue, context).run(context.threads);
    epilogue.other = rowsOf(context, *arguments.other, shape.with(shape.channels, {1, 1, 1}));
    runKernel(context.kernels.elementwise,
              {image.rows, shape.images, shape.pixels(), shape.channels, true, epilogue}, context.threads);
  });
}

Results calls::elementwise(Context& context, Arguments& arguments) {
  const Operand input{arguments.tensor(), arguments.optionalTensor()};
  const int64_t dims = arguments.integer();
  return {applyEpilogue(context, input, dims, EpilogueArguments::read(arguments))};
}

}  // namespace jitquant::runtime
