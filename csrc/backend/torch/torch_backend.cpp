#include "backend/torch/torch_backend.h"

#include "backend/torch/after_kernels.h"
#include "backend/torch/float_islands.h"
#include "backend/torch/layout.h"
#include "backend/torch/limits.h"
#include "backend/torch/lower.h"
#include "backend/torch/per_row_convs.h"
#include "backend/torch/place.h"
#include "backend/torch/speed.h"
#include "quant/verify.h"
#include "transforms/speed/simplify.h"
#include "transforms/speed/speed.h"
#include "transforms/writes.h"

namespace jitquant {
namespace {

// A 1-D convolution's kernel costs more to start than these take as a dynamic GEMM.
constexpr int64_t kMaxDynamicOutputs = 2;

void tuneAroundKernels(Graph& graph, const BatchChecks& checks, StaticValues& statics) {
  removeIdleOps(graph, statics);
  privatizeWrites(graph);
  simplifySharedMasks(graph, statics);
  fuseAttention(graph, statics, [](const Node* node) { return is(node, "quantized::linear_dynamic"); });
  poolChannelsLast(graph);
  activateInPlace(graph, checks);
  keepChannelsLast(graph, checks, statics);
  interleaveImages(graph, checks, statics);
  removeDeadCode(graph);
}

}  // namespace

Capabilities TorchBackend::capabilities() const {
  return {.fullRangeSaturates = fullRangeSaturates(),
          .whySymmetricWeights =
              engine_ == at::QEngine::ONEDNN ? "the onednn engine needs symmetric weights" : Reason()};
}

Reason TorchBackend::lacksKernel(Node* layer, const Format& format) const {
  const Op& op = *opOf(layer);
  if (format.weights == WeightFormat::Int4) return "only the native backend has 4-bit linear layers";
  if (format.activations == ActivationMode::Static)
    return op.isRecurrent() ? "a recurrent layer has only a dynamic kernel" : Reason();
  if (precisionOf(format) == Precision::WeightOnly) return std::nullopt;
  if (format.activations == ActivationMode::PerRow)
    return op.family == Family::Linear ? Reason()
                                       : "only a linear layer, or a convolution that is neither grouped nor "
                                         "transposed, can have a range for each row";
  const bool takesFloat = op.isLookup() || op.isRecurrent() || op.family == Family::Linear;
  return takesFloat ? Reason() : "it has only a static kernel, which needs calibration";
}

// A file does not record its engine, so our own lowering avoids a fault of any one of them.
Reason TorchBackend::exceedsLimits(Node* op, const Format& format, StaticValues& statics) const {
  if (format == formatOf(Precision::WeightOnly)) return std::nullopt;  // it runs the float op
  if (isOpenClamp(op, statics)) return "the qnnpack engine needs both bounds of a clamp";
  if (auto reason = hasFamily(op, Family::Pool) ? whyPoolIsNotPortable(op, statics) : Reason()) return reason;
  return exceedsKernelLimits(op, format, engine_, statics);
}

Choice TorchBackend::fastest(const Layer& layer, StaticValues& statics) const {
  const Op& op = *opOf(layer.node);
  if (op.isLookup()) return {Precision::Table8};
  const bool hasDynamicKernels = engine_ != at::QEngine::ONEDNN;
  if (op.rule == Rule::Weighted && op.family != Family::Conv)
    return {hasDynamicKernels  ? Precision::Dynamic
            : op.isRecurrent() ? Precision::WeightOnly
                               : Precision::Static};
  const auto conv = convOf(layer.node, statics);
  if (conv && !hasFastKernel(*conv))
    return {Precision::Float, "the int8 kernel for this grouped shape is slower than float"};
  if (canBeProduct(layer.node, statics)) {
    if (!layer.outputLength) return {Precision::Static};  // until calibration has shown it
    if (hasDynamicKernels && *layer.outputLength <= kMaxDynamicOutputs) return {Precision::Dynamic};
    if (isNarrowLine(*conv, *layer.outputLength)) return {Precision::WeightOnly};
  }
  return {conv && gathersTooSlowly(*conv) ? Precision::WeightOnly : Precision::Static};
}

WeightLimits TorchBackend::weightLimits(Node* layer, StaticValues& statics) const {
  const auto conv = convOf(layer, statics);
  return {.sevenBits = hasFamily(layer, Family::Cell), .oneScale = conv && conv->transposed};
}

void TorchBackend::prepare(Graph& graph, StaticValues& statics) const {
  absorbPadding(graph, statics);
}

Value* TorchBackend::inSafeLayout(Node* op, Value* quantized) const {
  const bool misreads =
      misreadsLayout(op, quantized, at::QEngine::QNNPACK);  // the engine with the most faults
  return misreads ? Builder::before(op).contiguous(quantized) : quantized;
}

void TorchBackend::protectLayout(Graph& graph) const {
  keepViewsWorking(graph, Aliasing(graph));
  makeResultsContiguous(graph, [](Node* node) { return changesLayout(node); });
}

void TorchBackend::lower(const LoweringJob& job) const {
  if (job.lowering == Lowering::Tuned) {
    multiplyShortConvs(job.layers, job.statics);
    simplifyFloatOps(job.program, job.layers, job.statics);
    mergeProjections(job.layers, job.statics);
  }
  multiplyPerRowConvs(job.layers, job.statics);
  const Placement placement =
      placeQuantDequant(job.program, job.layers, job.settings, *this, job.source, job.statics);
  if (job.lowering != Lowering::Debug)
    lowerPlacement(job.program, job.layers, placement, job.lowering, job.statics);
}

void TorchBackend::lowerPlacement(Program& program, const Layers& layers, const Placement& placement,
                                  Lowering lowering, StaticValues& statics) const {
  verifyPlacement(program, layers, placement);
  Packings packings;
  std::map<Graph*, BatchChecks> checks;
  for (Method& method : program.methods) {
    Graph& graph = *method.graph;
    if (placement.contains(&graph))
      lowerGraph(graph, placement.at(&graph), {statics, packings, checks[&graph], engine_});
    privatizeWrites(graph);
  }
  // Without a kernel the result can be exported, which the tuned branches on data would prevent.
  if (lowering != Lowering::Tuned || !isAnyQuantized(layers)) return;
  StaticValues lowered(program);
  runFloatConvsChannelsLast(program, lowered);
  for (Method& method : program.methods)
    tuneAroundKernels(*method.graph, checks[method.graph.get()], lowered);
}

bool isTorchKernel(const Node* node) {
  const std::string_view kind = node->kind().toQualString();
  return kind.starts_with("quantized::") || kind.starts_with("aten::quantized_");
}

}  // namespace jitquant
