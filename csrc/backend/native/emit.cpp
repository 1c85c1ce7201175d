#include "backend/native/emit.h"

#include "backend/native/graph/channel_views.h"
#include "backend/native/passes/common.h"
#include "ir/marks.h"
#include "layers/origins.h"

namespace jitquant::native {
namespace {

using Arguments = std::vector<Operand>;

Operand orNone(Value* value) {
  return value ? Operand(value) : IValue();
}

template <typename Enum>
int64_t codeOf(Enum value) {
  return static_cast<int64_t>(value);
}

bool isUInt8(Value* value, NativeGraph& graph) {
  const auto view = channelViewOf(value, graph);
  return view && view->producer->outputQParams;
}

// The arguments of one op's call, in the order of runtime/schemas.h.
class CallArguments {
 public:
  CallArguments(const NativeOp& op, NativeGraph& graph)
      : op_(op), graph_(graph), builder_(Builder::before(op.node)) {}

  // The oldest op that can do the work.
  OpKind kind() {
    static const std::map<OpKind, OpKind> kExtended{{OpKind::Linear, OpKind::LinearV2},
                                                    {OpKind::Conv, OpKind::ConvV2},
                                                    {OpKind::Elementwise, OpKind::ElementwiseV2},
                                                    {OpKind::GroupNorm, OpKind::GroupNormV2},
                                                    {OpKind::Pool, OpKind::PoolV2},
                                                    {OpKind::Resize, OpKind::ResizeV2},
                                                    {OpKind::Cat, OpKind::CatV2},
                                                    {OpKind::Norm, OpKind::NormV2},
                                                    {OpKind::Rotate, OpKind::RotateV2},
                                                    {OpKind::Attention, OpKind::AttentionV2}};
    if (as<ConvOp>() && !as<ConvOp>()->earlierInBlock.empty()) return OpKind::ConvBlock;
    return kExtended.contains(op_.kind) && needsFormat2() ? kExtended.at(op_.kind) : op_.kind;
  }

  // An op of format 2 has the arguments of format 1 first, but for a norm.
  Arguments all() {
    const runtime::Schema& schema = runtime::schemaOf(kind());
    Arguments arguments = own();
    const auto append = [&](const Arguments& more) {
      arguments.insert(arguments.end(), more.begin(), more.end());
    };
    if (const auto* op = schema.hasEpilogue() ? dynamic_cast<const EpilogueOp*>(&op_) : nullptr) {
      append({codeOf(op->activation.kind), op->activation.alpha, op->activation.beta, codeOf(op->combine),
              orNone(op->other), qparamsOf(op->other), orNone(op->outputQParams), op->givesContiguous()});
      if (schema.format > 1) append(programOf(*op));
    }
    if (schema.format > 1) append(addedInFormat2());
    return arguments;
  }

 private:
  Arguments own() {
    switch (op_.kind) {
      case OpKind::Linear:
        return of(static_cast<const LinearOp&>(op_));
      case OpKind::Conv:
        return of(static_cast<const ConvOp&>(op_));
      case OpKind::Elementwise:
        return of(static_cast<const ElementwiseOp&>(op_));
      case OpKind::GroupNorm:
        return of(static_cast<const GroupNormOp&>(op_));
      case OpKind::Pool:
        return of(static_cast<const PoolOp&>(op_));
      case OpKind::Resize:
        return of(static_cast<const ResizeOp&>(op_));
      case OpKind::Cat:
        return of(static_cast<const CatOp&>(op_));
      case OpKind::Norm:
        return of(static_cast<const NormOp&>(op_));
      case OpKind::Attention:
        return of(static_cast<const AttentionOp&>(op_));
      case OpKind::CachedAttention:
        return of(static_cast<const CachedAttentionOp&>(op_));
      case OpKind::AppendCache:
        return of(static_cast<const AppendCacheOp&>(op_));
      case OpKind::StackCache:
        return of(static_cast<const StackCacheOp&>(op_));
      case OpKind::Rotate:
        return of(static_cast<const RopeOp&>(op_));
      case OpKind::Recurrent:
      case OpKind::Cell:
        return of(static_cast<const RecurrentOp&>(op_));
      case OpKind::Embedding:
        return of(static_cast<const EmbeddingOp&>(op_));
      case OpKind::TiedEmbedding:
        return of(static_cast<const TiedEmbeddingOp&>(op_));
      case OpKind::EmbeddingBag:
        return of(static_cast<const EmbeddingBagOp&>(op_));
      case OpKind::Shuffle:
        return of(static_cast<const ShuffleOp&>(op_));
      case OpKind::Matmul:
        return of(static_cast<const MatmulOp&>(op_));
      case OpKind::Pointwise:
        return of(static_cast<const PointwiseOp&>(op_));
      case OpKind::Softmax:
        return of(static_cast<const SoftmaxOp&>(op_));
      case OpKind::Reduce:
        return of(static_cast<const ReduceOp&>(op_));
      case OpKind::Rearrange:
        return of(static_cast<const RearrangeOp&>(op_));
      case OpKind::Gather:
        return of(static_cast<const GatherOp&>(op_));
      default:
        throw std::logic_error(
            c10::str("internal assert: ", op_.schema().name, " is no op of the native graph"));
    }
  }

  template <typename Op>
  const Op* as() const {
    return dynamic_cast<const Op*>(&op_);
  }

  bool needsFormat2() {
    if (const auto* op = as<EpilogueOp>(); op && (!op->program.empty() || op->destination.total > 0))
      return true;
    if (const auto* op = as<LinearOp>()) return op->multipliesFloats();
    if (const auto* op = as<ConvOp>())
      return op->isWeightOnly || op->paddingMode != runtime::PaddingMode::Zeros ||
             (op->multipliesFloats() && op->geometry.groups > 1);
    if (const auto* op = as<ResizeOp>())
      return !op->fractionalFactors.empty() || op->mode > runtime::Resampling::LinearAligned;
    if (const auto* op = as<NormOp>())
      return !op->hasEmptyEpilogue() || op->outputQParams || isQuantized(op->input);
    if (const auto* op = as<RopeOp>()) return op->isInterleaved || op->hasFactorPerPair;
    return as<AttentionOp>() && (as<AttentionOp>()->bias || as<AttentionOp>()->queryHeadsPerKey < 0);
  }

  Arguments addedInFormat2() {
    if (const auto* op = as<LinearOp>()) return {op->isWeightOnly};
    if (const auto* op = as<ConvOp>(); op && op->earlierInBlock.empty())
      return {op->isWeightOnly, codeOf(op->paddingMode)};
    if (const auto* op = as<ResizeOp>()) return {op->fractionalFactors, !op->fractionalFactors.empty()};
    if (const auto* op = as<RopeOp>()) return {op->isInterleaved, op->hasFactorPerPair};
    if (const auto* op = as<AttentionOp>()) return {orNone(op->bias), orNone(op->secondBias), false};
    return {};
  }

  Arguments programOf(const EpilogueOp& op) {
    const auto& [owner, role, code, operands, constants] = op.program;
    Arguments arguments{
        code.fields(),
        orNone(constants.empty() ? nullptr : join("aten::stack", {constants.begin(), constants.end()}, 0))};
    for (int64_t i = 0; i < runtime::kMaxEpilogueOperands; ++i) {
      Value* operand = i < std::ssize(operands) ? operands[i].get() : nullptr;
      arguments.insert(arguments.end(), {orNone(operand), qparamsOf(operand)});
    }
    arguments.insert(arguments.end(),
                     {orNone(op.destination.earlierPart), op.destination.offset, op.destination.total});
    return arguments;
  }

  bool isQuantized(Value* value) { return isUInt8(value, graph_); }

  Operand qparamsOf(Value* value) {
    if (!value || !isQuantized(value)) return IValue();
    const ChannelView view = *channelViewOf(value, graph_);
    return insertQParamSlice(view.producer->outputQParams, view.first, view.count, builder_);
  }

  Arguments of(const LinearOp& op) {
    return {op.input.get(),           orNone(op.inputQParams),    isQuantized(op.input),
            op.weights.packed.get(),  op.weights.channels.get(),  op.geometry.inputChannels,
            codeOf(op.prologue.kind), orNone(op.prologue.affine), op.prologue.eps};
  }

  Arguments ofBlock(const ConvOp& last) {
    const ConvOp& first = *last.earlierInBlock.front();
    Arguments arguments{first.input.get(), first.inputQParams.get(), isQuantized(first.input)};
    for (const ConvOp* op : last.earlierInBlock)
      arguments.insert(arguments.end(), {op->weights.packed.get(), op->weights.channels.get(),
                                         op->geometry.fields(), codeOf(op->activation.kind),
                                         op->activation.alpha, op->activation.beta, op->outputQParams.get()});
    if (last.earlierInBlock.size() == 1)
      arguments.insert(arguments.end(), {IValue(), IValue(), std::vector<int64_t>(), 0, 0.0, 0.0, IValue()});
    arguments.insert(arguments.end(),
                     {last.weights.packed.get(), last.weights.channels.get(), last.geometry.fields()});
    return arguments;
  }

  Arguments of(const ConvOp& op) {
    if (!op.earlierInBlock.empty()) return ofBlock(op);
    Value* gains = op.inputFactors && !op.isStatic()
                       ? builder_.call("aten::reciprocal", {op.inputFactors.get()})
                       : nullptr;
    return {op.input.get(),
            orNone(op.inputQParams),
            isQuantized(op.input),
            op.weights.packed.get(),
            op.weights.channels.get(),
            op.geometry.fields(),
            orNone(gains)};
  }

  Arguments of(const ElementwiseOp& op) { return {op.input.get(), qparamsOf(op.input), op.spatialDims}; }

  Arguments of(const GroupNormOp& op) {
    return {op.input.get(), qparamsOf(op.input), op.spatialDims, op.groups, op.affine.get(), op.eps.get()};
  }

  Arguments of(const PoolOp& op) {
    std::vector<int64_t> windows;
    for (const runtime::Window& window : op.windows)
      windows.insert(windows.end(),
                     {window.size, window.stride, window.dilation, window.before, window.after});
    return {op.input.get(), qparamsOf(op.input), codeOf(op.mode), windows, op.ceilMode.get()};
  }

  Arguments of(const ResizeOp& op) {
    return {op.input.get(), qparamsOf(op.input), op.spatialDims,    codeOf(op.mode),
            op.sizes.get(), op.sizesAreFactors,  op.likeInterpolate};
  }

  Arguments of(const CatOp& op) {
    Arguments arguments;
    std::vector<Value*> qparams;
    for (const Port& part : op.parts) {
      arguments.emplace_back(part.get());
      if (isQuantized(part)) qparams.push_back(qparamsOf(part).value);
    }
    arguments.resize(runtime::kMaxCatParts, IValue());
    arguments.insert(arguments.end(), {orNone(qparams.empty() ? nullptr : join("aten::cat", qparams, 1)),
                                       op.spatialDims, op.dim});
    return arguments;
  }

  Arguments of(const NormOp& op) {
    Arguments arguments{op.input.get(), codeOf(op.norm.kind), orNone(op.norm.affine), op.norm.eps};
    if (needsFormat2()) arguments.insert(arguments.begin() + 1, {qparamsOf(op.input), op.spatialDims});
    return arguments;
  }

  Arguments of(const ShuffleOp& op) {
    return {op.input.get(), qparamsOf(op.input), op.spatialDims, codeOf(op.mode), op.factor};
  }

  Arguments of(const MatmulOp& op) { return {op.input.get(), op.matrix.get()}; }

  Arguments of(const PointwiseOp& op) {
    Arguments arguments;
    for (const Port& operand : op.program.operands) arguments.emplace_back(operand.get());
    arguments.resize(runtime::kMaxPointwiseOperands, IValue());
    arguments.insert(arguments.end(), {op.program.code.fields(), false});
    return arguments;
  }

  Arguments of(const SoftmaxOp& op) { return {op.input.get(), op.dim, op.takesLog}; }

  Arguments of(const ReduceOp& op) { return {op.input.get(), codeOf(op.mode), op.dims, op.keepsDims}; }

  Arguments of(const RearrangeOp& op) { return {op.input.get(), op.steps.get()}; }

  Arguments of(const GatherOp& op) { return {op.input.get(), op.index.get(), op.first.get()}; }

  Arguments of(const AttentionOp& op) {
    return {op.input.get(), op.key.get(),     op.value.get(),    orNone(op.mask),     codeOf(op.masking),
            op.fill,        orNone(op.scale), op.isCausal.get(), op.queryHeadsPerKey, op.mayQuantize};
  }

  Arguments of(const CachedAttentionOp& op) {
    Arguments arguments{orNone(op.pastKey), orNone(op.pastValue), op.dim, op.headWidth,
                        op.order,           op.mergesHeads};
    std::ranges::copy(of(static_cast<const AttentionOp&>(op)), std::back_inserter(arguments));
    return arguments;
  }

  Arguments of(const AppendCacheOp& op) { return {orNone(op.past), op.input.get(), op.dim}; }

  Arguments of(const StackCacheOp& op) {
    return {orNone(op.earlier), op.input.get(), op.axis, op.count, op.dim};
  }

  Arguments of(const RopeOp& op) { return {op.input.get(), op.cos.get(), op.sin.get()}; }

  Arguments of(const RecurrentOp& op) {
    std::vector<Value*> matrices, channels;
    for (const Weights& weights : op.weights) {
      matrices.push_back(builder_.call("aten::flatten", {weights.packed.get(), 0, -1}));
      channels.push_back(weights.channels);
    }
    Arguments arguments{op.input.get(),
                        op.hidden.get(),
                        orNone(op.memory),
                        join("aten::cat", matrices, 0),
                        join("aten::stack", channels, 0),
                        op.inputWidth,
                        codeOf(op.cell)};
    if (op.kind == OpKind::Cell) return arguments;
    arguments.insert(arguments.begin() + 1, orNone(op.batchSizes));
    arguments.insert(arguments.end(), {op.bidirectional.get(), op.batchFirst.get()});
    return arguments;
  }

  Arguments of(const EmbeddingOp& op) {
    return {op.input.get(), op.packedTable.get(), op.width, codeOf(op.weightType)};
  }

  Arguments of(const TiedEmbeddingOp& op) {
    return {op.input.get(), op.packed.get(), op.channels.get(), op.factors.get()};
  }

  Arguments of(const EmbeddingBagOp& op) {
    return {
        op.input.get(),         op.offsets.get(), op.packedTable.get(),        op.width,
        codeOf(op.weightType),  op.mode.get(),    orNone(op.perSampleWeights), op.includesLastOffset.get(),
        orNone(op.paddingIndex)};
  }

  Value* join(const char* how, const std::vector<Value*>& parts, int64_t dim) {
    return markPacking(builder_.call(how, {builder_.list(c10::TensorType::get(), parts), dim}));
  }

  const NativeOp& op_;
  NativeGraph& graph_;
  Builder builder_;
};

bool touchesInt8(const NativeOp& op, NativeGraph& graph) {
  const auto* gemm = dynamic_cast<const GemmOp*>(&op);
  const auto isQuantized = [&](Value* value) { return isUInt8(value, graph); };
  return (gemm && !gemm->multipliesFloats()) || isQuantized(op.output()) ||
         std::ranges::any_of(op.node->inputs(), isQuantized);
}

// A layer without a weight counts as quantized if the op that it is part of works on int8.
void reportLayers(const NativeOp& op, NativeGraph& graph) {
  const auto* conv = dynamic_cast<const ConvOp*>(&op);
  const std::string kernel =
      runtime::schemaOf(conv && conv->isInBlock ? OpKind::ConvBlock : op.kind).qualifiedName();
  if (op.layer && !op.layer->has(Precision::Float)) op.layer->report.kernel = kernel;
  const auto* gemm = dynamic_cast<const GemmOp*>(&op);
  for (Layer* layer : op.fusedLayers) {
    if (!touchesInt8(op, graph)) {
      layer->report.reason = "it runs on floats, in " + kernel;
      continue;
    }
    layer->report.precision = gemm && !gemm->isStatic() ? Precision::PerRow : Precision::Static;
    layer->report.kernel = kernel;
    layer->report.reason.clear();
  }
}

// Those whose work the op's call does, in the order in which it does it.
std::vector<const Layer*> layersRunBy(const NativeOp& op) {
  std::vector<const Layer*> layers;
  if (const auto* conv = dynamic_cast<const ConvOp*>(&op)) {
    for (const ConvOp* earlier : conv->earlierInBlock)
      std::ranges::copy(layersRunBy(*earlier), std::back_inserter(layers));
  }
  if (op.layer) layers.push_back(op.layer);
  layers.insert(layers.end(), op.fusedLayers.begin(), op.fusedLayers.end());
  return layers;
}

}  // namespace

void emitCalls(NativeGraph& graph) {
  const std::vector<NativeOp*> ops = graph.ops();
  // Backwards, so that an op can still ask its producers for their qparams.
  for (NativeOp* op : ops | std::views::reverse) {
    reportLayers(*op, graph);
    Node* node = op->node;
    markWorkOf(node, layersRunBy(*op));
    CallArguments given(*op, graph);
    const Arguments arguments = given.all();
    Node* call =
        Builder::before(node).node(runtime::schemaOf(given.kind()).qualifiedName(), arguments,
                                   std::vector<TypePtr>(node->outputs().size(), c10::TensorType::get()));
    for (Value* output : node->outputs()) graph.replaceUses(output, call->output(output->offset()));
    graph.remove(node);
  }
  graph.removeDeadCode();
}

}  // namespace jitquant::native
