// A pointwise program runs in the epilogue of an op that makes one of its operands, also if views lie
// between:
//
//   x + linear(y).permute(p)      becomes      linear(y, program: + x.permute(inverse of p)).permute(p)
//
// Otherwise, among images it becomes an elementwise op, which reads and writes uint8 and NHWC.
#include "backend/native/graph/channel_views.h"
#include "backend/native/passes/common.h"
#include "ops/traits.h"

namespace jitquant::native {
namespace {

using runtime::Opcode;

struct FoundHost {
  EpilogueOp* op;
  size_t operand;            // of the program, which the op's result stands for
  std::vector<Node*> views;  // from that operand back to the op's result
  bool movesDown = false;    // the op must move to the program, since another operand is made after it
};

bool reordersDims(Node* node) {
  return isAnyOf(node, {"aten::permute", "aten::transpose"});
}

bool keepsEveryElement(Node* node) {
  if (is(node, "aten::view") && node->schema().overload_name().starts_with("dtype")) return false;
  return reordersDims(node) || hasTrait(node, Trait::Reshapes);
}

// Whether a constant has one value for each of `channels`, and broadcasts along all else.
bool isPerChannel(Value* operand, int64_t channels, int64_t dims, std::optional<int64_t> rank,
                  NativeGraph& graph) {
  const auto tensor = graph.statics.isLate(operand) ? std::nullopt : graph.statics.tensor(operand);
  return tensor && channels > 1 && tensor->scalar_type() == at::kFloat && tensor->dim() > dims &&
         tensor->dim() <= rank.value_or(dims + 1) && tensor->numel() == channels &&
         tensor->size(-dims - 1) == channels;
}

// The operands of `source` but one, as an epilogue's program would read them.
struct OtherOperands {
  std::vector<bool> isConstant;
  int64_t tensors = 0;
};

OtherOperands classify(const Formula& source, size_t own, Value* result, int64_t dims, bool hasViews,
                       NativeGraph& graph) {
  const int64_t channels = hasViews ? 0 : channelsOf(result, dims, graph);
  OtherOperands others;
  for (size_t i = 0; i < source.operands.size(); ++i) {
    others.isConstant.push_back(
        i != own && isPerChannel(source.operands[i], channels, dims, graph.infoOf(result).rank, graph));
    others.tensors += i != own && !others.isConstant.back();
  }
  return others;
}

// The other operands must pass back through the views. A reshape can be undone right after a linear layer,
// whose sizes are known before it runs, for operands that do not broadcast.
bool canUndoViews(const FoundHost& host, const Formula& formula, NativeGraph& graph) {
  const auto reorders = [&](Node* view) {
    return reordersDims(view) && std::ranges::all_of(view->inputs().slice(1), [&](Value* dims) {
             return !graph.statics.isLate(dims) && graph.statics.ints(dims);
           });
  };
  const auto reshape = std::ranges::find_if_not(host.views, reorders);
  if (reshape == host.views.end()) return true;
  const auto extents = graph.shapes.extentsOf(formula.operands[host.operand]);
  return reshape + 1 == host.views.end() && !reordersDims(*reshape) && host.op->kind == OpKind::Linear &&
         !host.op->other && host.op->program.operands.empty() && extents &&
         std::ranges::all_of(formula.operands,
                             [&](Value* other) { return graph.shapes.extentsOf(other) == extents; });
}

std::optional<FoundHost> matchHost(const PointwiseOp& pointwise, size_t operand, NativeGraph& graph) {
  const Formula& formula = pointwise.program;
  const bool isUnary = formula.operands.size() == 1;
  // Readers of a shape do not mind a function of each element, which cannot broadcast.
  const auto isReadOnce = [&](Value* value) {
    return !graph.aliasing.isPinned(value) && value->node()->owningBlock() == pointwise.node->owningBlock() &&
           (isUnary ? dataUses(value) : value->uses()).size() == 1;
  };
  FoundHost host{nullptr, operand, {}};
  Value *const own = formula.operands[operand], *value = own;
  for (; isReadOnce(value) && keepsEveryElement(value->node()); value = value->node()->input(0))
    host.views.push_back(value->node());
  host.op = graph.producerOf<EpilogueOp>(value);
  if (!host.op || !isReadOnce(value) || !mayHaveSameSizes(own, pointwise.output(), graph))
    return std::nullopt;
  if (!isUnary && !canUndoViews(host, formula, graph)) return std::nullopt;

  const Formula& program = host.op->program;
  const OtherOperands others =
      classify(formula, operand, value, host.op->spatialDims, !host.views.empty(), graph);
  if (std::ssize(program.operands) + others.tensors > runtime::kMaxEpilogueOperands ||
      std::ssize(program.code.instructions) + std::ssize(formula.code.instructions) >
          runtime::kMaxInstructions)
    return std::nullopt;
  for (Value* other : formula.operands) {
    if (other == own) continue;
    const auto rank = graph.infoOf(other).rank, ownRank = graph.infoOf(own).rank;
    if (!host.views.empty() && (!rank || !ownRank || *rank > *ownRank)) return std::nullopt;
    if (graph.statics.isStatic(other)) continue;
    if (!dominates(other->node(), host.op->node)) {
      host.movesDown = true;
    } else if (!graph.isUnchangedBetween(other, host.op->node, pointwise.node)) {
      return std::nullopt;
    }
  }
  const auto lasts = [&](Value* input) {
    return graph.isUnchangedBetween(input, host.op->node, pointwise.node);
  };
  if (host.movesDown && (!host.views.empty() || !std::ranges::all_of(host.op->node->inputs(), lasts)))
    return std::nullopt;
  return host;
}

// `value` as it lines up with the op's result before the views.
Value* undoViews(Value* value, const EpilogueOp& op, const std::vector<Node*>& views, Builder& builder,
                 NativeGraph& graph) {
  if (views.empty()) return value;
  const int64_t rank = *graph.infoOf(views[0]->output()).rank;
  for (int64_t own = *graph.infoOf(value).rank; own < rank; ++own)
    value = builder.call("aten::unsqueeze", {value, 0});
  for (Node* view : views) {
    if (!reordersDims(view))
      return builder.script(
          "def f(x: Tensor, rows: Tensor, width: int):\n    return x.reshape(rows.size()[:-1] + [width])",
          {value, op.input.get(), static_cast<const GemmOp&>(op).geometry.outputChannels});
    if (is(view, "aten::transpose")) {
      value = builder.call("aten::transpose",
                           {value, builder.reuse(view->input(1)), builder.reuse(view->input(2))});
      continue;
    }
    const std::vector<int64_t> order = *graph.statics.ints(view->input(1));
    std::vector<int64_t> inverse(rank);
    for (int64_t i = 0; i < rank; ++i) inverse.at((order.at(i) + rank) % rank) = i;
    value = builder.call("aten::permute", {value, inverse});
  }
  return value;
}

// Appends `source` to the op's program, whose result so far stands for operand `own`.
void appendProgram(EpilogueOp& op, const Formula& source, size_t own, const OtherOperands& others,
                   const std::vector<Node*>& views, NativeGraph& graph) {
  Builder builder = Builder::before(op.node);
  runtime::Program& code = op.program.code;
  if (code.instructions.empty()) code.add(Opcode::Operand, 0);
  const int64_t result = std::ssize(code.instructions) - 1;
  std::vector<int64_t> positions;
  for (const auto& [opcode, arguments] : source.code.instructions) {
    const auto moved = [&](int64_t i) { return i < runtime::arityOf(opcode) ? positions[arguments[i]] : 0; };
    if (opcode != Opcode::Operand) {
      positions.push_back(
          code.add(opcode, opcode == Opcode::Scalar ? arguments[0] : moved(0), moved(1), moved(2)));
    } else if (static_cast<size_t>(arguments[0]) == own) {
      positions.push_back(result);
    } else if (Value* operand = builder.reuse(source.operands[arguments[0]]);
               others.isConstant[arguments[0]]) {
      positions.push_back(code.add(Opcode::Channel, std::ssize(op.program.constants)));
      op.program.addConstant(builder.call("aten::flatten", {operand, 0, -1}));
    } else {
      op.program.addOperand(undoViews(operand, op, views, builder, graph));
      positions.push_back(code.add(Opcode::Operand, std::ssize(op.program.operands)));
    }
  }
}

// The common programs of one step have faster code of their own in the epilogue.
void specialize(EpilogueOp& op) {
  using Kind = runtime::Activation;
  const auto& code = op.program.code.instructions;
  const runtime::Instruction last = code.back();
  const auto isLeaf = [](const runtime::Instruction& step) { return runtime::arityOf(step.opcode) == 0; };
  if (op.combine > runtime::Combine::AddBefore || !std::all_of(code.begin(), code.end() - 1, isLeaf)) return;
  const auto argument = [&](size_t i) { return code[last.arguments[i]]; };
  static const std::map<Opcode, Kind> kActivations{{Opcode::Silu, Kind::Silu},
                                                   {Opcode::Gelu, Kind::Gelu},
                                                   {Opcode::GeluTanh, Kind::GeluTanh},
                                                   {Opcode::Sigmoid, Kind::Sigmoid},
                                                   {Opcode::Tanh, Kind::Tanh}};
  if (code.size() == 3 && op.program.operands.size() == 1 && !op.other && last.opcode == Opcode::Add &&
      last.arguments[0] != last.arguments[1]) {
    op.combine = op.activation.isNone() ? runtime::Combine::AddBefore : runtime::Combine::AddAfter;
    op.other = op.program.operands[0];
  } else if (!op.activation.isNone()) {
    return;
  } else if (code.size() == 2 && kActivations.contains(last.opcode)) {
    op.activation = {kActivations.at(last.opcode)};
  } else if (code.size() == 3 && (last.opcode == Opcode::Prelu || last.opcode == Opcode::Maximum) &&
             argument(0).opcode == Opcode::Operand && argument(1).opcode == Opcode::Scalar) {
    const double scalar = std::bit_cast<float>(static_cast<uint32_t>(argument(1).arguments[0]));
    if (!std::isfinite(scalar)) return;
    op.activation = last.opcode == Opcode::Prelu
                        ? Activation{Kind::LeakyRelu, scalar}
                        : Activation{Kind::Clamp, scalar, std::numeric_limits<double>::infinity()};
  } else {
    return;
  }
  op.program.clear();
}

void takeOver(EpilogueOp& op, PointwiseOp& pointwise, Value* result, NativeGraph& graph) {
  specialize(op);
  std::ranges::copy(std::exchange(pointwise.fusedLayers, {}), std::back_inserter(op.fusedLayers));
  if (result == op.output()) return graph.fuse(pointwise.node, op);
  graph.aliasing.inherit(pointwise.output(), op.output());
  graph.replace(pointwise.output(), result);
}

EpilogueOp* moveIntoEpilogue(PointwiseOp& pointwise, NativeGraph& graph) {
  const Formula& formula = pointwise.program;
  std::optional<FoundHost> host;
  for (size_t i = 0; i < formula.operands.size(); ++i) {
    auto found = matchHost(pointwise, i, graph);
    if (found && (!host || host->op->node->isBefore(found->op->node))) host = std::move(found);
  }
  if (!host) return nullptr;
  EpilogueOp& op = *host->op;
  const OtherOperands others =
      classify(formula, host->operand, op.output(), op.spatialDims, !host->views.empty(), graph);
  if (host->movesDown) op.node->moveBefore(pointwise.node);
  appendProgram(op, formula, host->operand, others, host->views, graph);
  takeOver(op, pointwise, formula.operands[host->operand], graph);
  return &op;
}

// An operand that is an image, and its spatial dimensions: by the op that made it, or by one that reads the
// result.
std::optional<std::pair<size_t, int64_t>> findImageOperand(const PointwiseOp& pointwise, NativeGraph& graph) {
  const auto& operands = pointwise.program.operands;
  const auto isWhole = [&](size_t i) {
    return graph.isFloat32(operands[i]) && !graph.statics.isStatic(operands[i]) &&
           mayHaveSameSizes(operands[i], pointwise.output(), graph);
  };
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto view = channelViewOf(operands[i], graph);
    if (view && view->dimsAfter > 0 && view->dimsAfter <= runtime::kAxes && isWhole(i))
      return std::pair(i, view->dimsAfter);
  }
  for (const Use& use : pointwise.output()->uses()) {
    const auto* reader = graph.opAt<EpilogueOp>(use.user);
    if (!reader || reader->spatialDims == 0 || graph.portAt(use)->role() != Role::Input) continue;
    for (size_t i = 0; i < operands.size(); ++i) {
      const bool readerChecksRank =
          operands.size() == 1 && use.user->owningBlock() == pointwise.node->owningBlock();
      if (isWhole(i) && (readerChecksRank || graph.infoOf(operands[i]).rank > reader->spatialDims))
        return std::pair(i, reader->spatialDims);
    }
  }
  return std::nullopt;
}

EpilogueOp* makeElementwise(PointwiseOp& pointwise, NativeGraph& graph) {
  const Formula& formula = pointwise.program;
  const auto image = findImageOperand(pointwise, graph);
  if (!image || std::ssize(formula.code.instructions) == runtime::kMaxInstructions) return nullptr;
  const auto [own, dims] = *image;
  const OtherOperands others = classify(formula, own, formula.operands[own], dims, false, graph);
  if (others.tensors > runtime::kMaxEpilogueOperands) return nullptr;
  ElementwiseOp& op = graph.insert<ElementwiseOp>(pointwise.node);
  op.input = formula.operands[own];
  op.spatialDims = dims;
  appendProgram(op, formula, own, others, {}, graph);
  takeOver(op, pointwise, op.output(), graph);
  return &op;
}

}  // namespace

EpilogueOp* fuseProgram(Node* node, NativeGraph& graph) {
  auto* pointwise = graph.opAt<PointwiseOp>(node);
  EpilogueOp* host = pointwise ? moveIntoEpilogue(*pointwise, graph) : nullptr;
  return host || !pointwise ? host : makeElementwise(*pointwise, graph);
}

}  // namespace jitquant::native
