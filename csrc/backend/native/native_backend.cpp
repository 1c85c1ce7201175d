#include "backend/native/native_backend.h"

#include "backend/native/compile.h"
#include "backend/native/import.h"
#include "ops/table.h"

namespace jitquant {
namespace {

// A convolution with at most this many windows shows calibration little, and is cheap to quantize per window.
constexpr int64_t kMaxWindowsForPerRow = 8;
// From this many output channels, quantizing each window of a 1-D convolution is a small part of its GEMM.
constexpr int64_t kMinOutputsForPerRow = 256;
// A 1-D convolution of one channel with at most this many taps is a filter on raw audio, and stays in float.
constexpr int64_t kMaxFloatTaps = 16;

std::string formatOp(int64_t format) {
  return c10::str("jitquant::needs_runtime_format_", format);
}

// The oldest format that has all of the program's ops.
int64_t formatNeededBy(const Program& program) {
  int64_t format = 1;
  for (const Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      const c10::FunctionSchema* called = isNativeCall(node) ? node->maybeSchema() : nullptr;
      for (const runtime::Schema& schema : runtime::schemas()) {
        if (called && schema.format > format && called->name() == schema.qualifiedName() &&
            called->overload_name() == schema.overload)
          format = schema.format;
      }
    }
  }
  return format;
}

bool hasPerRowKernel(Node* conv) {
  Value* flag = argument(conv, "transposed");
  const bool transposed =
      flag ? torch::jit::constant_as<bool>(flag) != false
           : std::string_view(conv->kind().toQualString()).starts_with("aten::conv_transpose");
  return !transposed && torch::jit::constant_as<int64_t>(argument(conv, "groups")) == 1;
}

}  // namespace

NativeBackend::NativeBackend(int64_t linearBits, bool cacheInPlace)
    : linearBits_(linearBits), cacheInPlace_(cacheInPlace) {
  if (torch::jit::getAllOperatorsFor(Symbol::fromQualString(formatOp(runtime::kFormatVersion))).empty())
    fail("the native backend needs its runtime library, in format ", runtime::kFormatVersion,
         ", to be loaded");
}

Capabilities NativeBackend::capabilities() const {
  return {.dynamicPrecision = Precision::PerRow,
          .perChannelActivations = true,
          .perWindowConvolutions = true,
          .feedsErrorsForward = true,
          .has1dUpsampling = true,
          .linearBits = linearBits_};
}

Reason NativeBackend::lacksKernel(Node* layer, const Format& format) const {
  const Op& op = *opOf(layer);
  if (op.rule != Rule::Weighted) return "it has no weight, and no kernel around it takes it in as int8";
  if (format.weights == WeightFormat::Float16) return "the native backend has no float16 kernels";
  if (format.activations == ActivationMode::Static)
    return op.isRecurrent() ? "a recurrent layer has only a dynamic kernel" : Reason();
  if (op.family != Family::Conv || format.activations == ActivationMode::Float) return std::nullopt;
  if (format.activations == ActivationMode::Dynamic)
    return "it has only a static kernel, which needs calibration";
  return hasPerRowKernel(layer) ? Reason()
                                : "a grouped or transposed convolution cannot have a range for each row";
}

Reason NativeBackend::exceedsLimits(Node* op, const Format& format, StaticValues& statics) const {
  if (format.activations == ActivationMode::Float) return std::nullopt;
  if (const auto conv = convOf(op, statics))
    return conv->paddingMode.empty() && native::geometryOf(*conv).isValid()
               ? Reason()
               : "its window, stride or padding is beyond what the kernel takes";
  const auto isTooWide = [&](const Use& use) {
    return statics.tensor(valueOf(use))->size(1) > runtime::kMaxK;
  };
  return std::ranges::any_of(weightUses(op), isTooWide)
             ? "it sums over so many inputs that 32 bits could overflow"
             : Reason();
}

Choice NativeBackend::fastest(const Layer& layer, StaticValues& statics) const {
  const Op& op = *opOf(layer.node);
  if (op.isLookup()) return {Precision::Table8};
  if (op.family != Family::Conv) return {Precision::PerRow};
  if (!layer.outputLength || !hasPerRowKernel(layer.node)) return {Precision::Static};
  const Conv conv = *convOf(layer.node, statics);
  if (conv.dims == 1 && conv.inputChannels == 1 && conv.window[0] <= kMaxFloatTaps)
    return {Precision::Float, "it sums so few values that int8 would save nothing"};
  // The loudness of a sequence changes over time, which qparams for each window follow.
  const bool isLikeLinear = conv.dims == 1 && conv.outputChannels >= kMinOutputsForPerRow;
  return {isLikeLinear || *layer.outputLength <= kMaxWindowsForPerRow ? Precision::PerRow
                                                                      : Precision::Static};
}

void NativeBackend::lower(const LoweringJob& job) const {
  if (job.lowering != Lowering::Debug) native::compile(job, cacheInPlace_);
}

std::optional<Method> NativeBackend::requirement(const Program& program) const {
  const auto graph = std::make_shared<Graph>();
  graph->addInput("self")->setType(program.source.type());
  Value* unknown = graph->addInput("token")->setType(c10::IntType::get());  // or the call would be folded
  graph->registerOutput(
      Builder::atEnd(graph->block()).call(formatOp(formatNeededBy(program)), {unknown}, c10::IntType::get()));
  return Method{"_jitquant_runtime_format", graph, schemaOf(*graph)};
}

bool isNativeCall(const Node* node) {
  return std::string_view(node->kind().toQualString()).starts_with("jitquant::");
}

}  // namespace jitquant
