#include "backend/native/emit.h"

#include "ir/marks.h"
#include "ops/traits.h"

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

// The arguments of one op's call, in the order of runtime/schemas.h.
class CallArguments {
 public:
  CallArguments(const NativeOp& op, NativeGraph& graph)
      : op_(op), graph_(graph), builder_(Builder::before(op.node)) {}

  Arguments all() {
    Arguments arguments = own();
    if (const auto* op = dynamic_cast<const EpilogueOp*>(&op_)) {
      arguments.insert(arguments.end(),
                       {codeOf(op->activation.kind), op->activation.alpha, op->activation.beta,
                        codeOf(op->combine), orNone(op->other), qparamsOf(op->other),
                        orNone(op->outputQParams), op->spatialDims == 0 || op->outputLayout == Layout::NCHW});
    }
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
      default:
        throw std::logic_error(
            c10::str("internal assert: ", op_.schema().name, " is no op of the native graph"));
    }
  }

  Operand qparamsOf(Value* value) { return orNone(value ? graph_.infoOf(value).qparams : nullptr); }
  bool isQuantized(Value* value) { return graph_.infoOf(value).dtype == DType::UInt8; }

  Arguments of(const LinearOp& op) {
    return {op.input.get(),           orNone(op.inputQParams),    isQuantized(op.input),
            op.weights.packed.get(),  op.weights.channels.get(),  op.geometry.inputChannels,
            codeOf(op.prologue.kind), orNone(op.prologue.affine), op.prologue.eps};
  }

  Arguments of(const ConvOp& op) {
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
      if (isQuantized(part)) qparams.push_back(graph_.infoOf(part).qparams);
    }
    arguments.resize(runtime::kMaxCatParts, IValue());
    arguments.insert(arguments.end(), {orNone(qparams.empty() ? nullptr : join("aten::cat", qparams, 1)),
                                       op.spatialDims, op.dim});
    return arguments;
  }

  Arguments of(const NormOp& op) {
    return {op.input.get(), codeOf(op.norm.kind), orNone(op.norm.affine), op.norm.eps};
  }

  Arguments of(const AttentionOp& op) {
    return {op.input.get(), op.key.get(),     op.value.get(),    orNone(op.mask),     codeOf(op.masking),
            op.fill,        orNone(op.scale), op.isCausal.get(), op.queryHeadsPerKey, op.mayQuantize};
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
  const auto isUInt8 = [&](Value* value) { return graph.infoOf(value).dtype == DType::UInt8; };
  return (gemm && gemm->weightType != WeightType::Float32) || isUInt8(op.output()) ||
         std::ranges::any_of(op.node->inputs(), isUInt8);
}

// A layer without a weight counts as quantized if the op that it is part of works on int8.
void reportLayers(const NativeOp& op, NativeGraph& graph) {
  const std::string kernel = op.schema().qualifiedName();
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

// Calls may lay their results out otherwise than the float ops did, so views become reshapes.
void protectViews(NativeGraph& graph) {
  for (Node* node : allNodes(graph.script)) {
    if (!hasTrait(node, Trait::NeedsStrides) || graph.aliasing.isPinned(node->output())) continue;
    if (is(node, "aten::view_as")) {
      changeKind(node, "aten::reshape_as");
    } else if (!node->schema().overload_name().starts_with("dtype")) {
      changeKind(node, "aten::reshape");
    } else {
      node->replaceInput(0, Builder::before(node).contiguous(node->input(0)));
    }
  }
}

}  // namespace

void emitCalls(NativeGraph& graph) {
  const std::vector<NativeOp*> ops = graph.ops();
  // Backwards, so that an op can still ask its producers for their qparams.
  for (NativeOp* op : ops | std::views::reverse) {
    reportLayers(*op, graph);
    Node* node = op->node;
    const Arguments arguments = CallArguments(*op, graph).all();
    Node* call =
        Builder::before(node).node(op->schema().qualifiedName(), arguments,
                                   std::vector<TypePtr>(node->outputs().size(), c10::TensorType::get()));
    for (Value* output : node->outputs()) graph.replaceUses(output, call->output(output->offset()));
    graph.remove(node);
  }
  protectViews(graph);
  graph.removeDeadCode();
}

}  // namespace jitquant::native
