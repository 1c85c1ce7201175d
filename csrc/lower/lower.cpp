#include "lower/lower.h"

#include "lower/batch.h"
#include "lower/kernels.h"
#include "ops/activation.h"
#include "ops/guards.h"
#include "ops/table.h"
#include "qdq/propagate.h"

namespace jitquant {
namespace {

// Padding a quantized tensor directly goes through float, and takes three times as long.
constexpr const char* kPad = R"(
def f(q: Tensor, amounts: List[int]) -> Tensor:
    padded = torch.constant_pad_nd(q.int_repr(), amounts, q.q_zero_point())
    return torch._make_per_tensor_quantized_tensor(padded, q.q_scale(), q.q_zero_point())
)";

// On integers, as qnnpack's clamp scrambles channels-last tensors.
constexpr const char* kClamp = R"(
def f(q: Tensor, low: int, high: int) -> Tensor:
    return torch._make_per_tensor_quantized_tensor(q.int_repr().clamp(low, high), q.q_scale(), q.q_zero_point())
)";

constexpr const char* kLevel = R"(
def f(bound: float, scale: float, zero_point: int) -> int:
    return int(min(max(round(bound / scale) + zero_point, 0.0), 255.0))
)";

// qnnpack keeps a packed weight's requantization until the input scale changes. So two calls with one
// input scale and two output scales need a packing each.
class Packings {
 public:
  std::string nameFor(Node* node, const StaticCall& call, StaticValues& statics) {
    const auto weight = statics.identity(dequantizedFrom(node->input(1)));
    const size_t output = statics.identity(call.scale).value_or(0);
    const auto input = knownGrid(call.inputs[0], statics);
    const bool fits =
        weight && input &&
        outputs_.try_emplace({*weight, static_cast<float>(input->scale)}, output).first->second == output;
    return fits ? "static" : std::to_string(output);
  }

 private:
  std::map<std::pair<size_t, float>, size_t> outputs_;
};

class Lowerer {
 public:
  Lowerer(Graph& graph, const std::unordered_map<Node*, Layer*>& layers, Packings& packings,
          StaticValues& statics)
      : graph_(graph), layers_(layers), packings_(packings), statics_(statics), aliasing_(graph) {}

  // Nothing is destroyed during the walk, so that what was matched earlier can still be asked for its grid.
  void run() {
    for (Node* node : allNodes(graph_)) {
      if (const auto found = layers_.find(node); found != layers_.end()) {
        if (!found->second->has(Precision::Float)) lowerLayer(*found->second);
      } else if (hasRule(node, Rule::Inherit) || hasRule(node, Rule::Fixed)) {
        lowerSameGrid(node);
      } else if (isPropagated(node)) {
        Builder builder = Builder::before(node);
        const bool pads = opOf(node)->guard == guardPad;
        replace(node->output(), pads ? builder.script(kPad, {node->input(0), node->input(1)})
                                     : repeatOn(builder, node, node->input(0)));
      }
    }
    for (const auto& [old, value] : replacements_) old->replaceAllUsesWith(value);
    keepBatchDimensions(graph_);
    // These change their input, which would keep them, and all before them, alive.
    for (Node* activation : absorbed_) makeFunctional(activation);
    removeDeadCode(graph_);
  }

 private:
  void replace(Value* old, Value* value) { replacements_.emplace_back(old, value); }

  Value* int8Of(Value* value) const { return aliasing_.isPinned(value) ? nullptr : dequantizedFrom(value); }

  Value* int8Operand(Builder& builder, Value* value) const {
    if (value->node()->kind() != prim::ListConstruct) return int8Of(value);
    std::vector<Value*> elements;
    for (Value* element : value->node()->inputs()) elements.push_back(int8Of(element));
    return std::ranges::count(elements, nullptr) > 0 ? nullptr
                                                     : builder.list(c10::TensorType::get(), elements);
  }

  bool hasDtype(Node* quantize, at::ScalarType dtype) {
    return statics_.number(quantize->inputs().back()) == static_cast<int>(dtype);
  }

  Node* quantizeOf(Value* value) {
    Node* user = soleUser(value);
    const bool matches = user && is(user, "aten::quantize_per_tensor") &&
                         user->owningBlock() == value->node()->owningBlock() &&
                         (hasDtype(user, at::kQUInt8) || isPropagated(value->node())) &&
                         !isTensor(user->input(1));
    return matches ? user : nullptr;
  }

  bool hasRoundedWeights(Node* node) {
    const bool isLookup = opOf(node)->inputs.empty();
    return std::ranges::all_of(weightUses(node), [&](const Use& use) {
      Node* quantize = pairQuantize(valueOf(use));
      return quantize ? isLookup || hasDtype(quantize, at::kQInt8)
                      : floatWeight(valueOf(use)) != valueOf(use);
    });
  }

  void lowerLayer(Layer& layer) {
    Node* node = layer.node;
    const Op& op = *opOf(node);
    if (!hasRoundedWeights(node)) return layer.decline("its weight was not observed as qint8");
    Builder builder = Builder::before(node);
    std::optional<Lowered> lowered;
    if (op.rule == Rule::Scalar) {
      lowered = lowerScalar(builder, node);
    } else if (op.rule == Rule::Weighted && op.inputs.empty()) {
      lowered = replaceOutputs(node, lowerTable(builder, node, statics_));
    } else if (op.rule == Rule::Weighted &&
               (tripleChoice(node->input(0)) || !pairQuantize(valueOf(weightUses(node)[0])))) {
      lowered = replaceOutputs(node, lowerDynamic(builder, node, statics_));
    } else {
      lowered = lowerStatic(builder, node);
    }
    if (!lowered) return layer.decline("its inputs and output were not all observed as quint8");
    layer.report.kernel = lowered->kernel;
    layer.report.precision = lowered->precision;
  }

  Lowered replaceOutputs(Node* node, const Lowered& lowered) {
    for (size_t i = 0; i < lowered.outputs.size(); ++i) replace(node->output(i), lowered.outputs[i]);
    return lowered;
  }

  bool changesSharedTensor(Node* node) const { return isInPlace(node) && aliasing_.isPinned(node->input(0)); }

  std::optional<Lowered> lowerStatic(Builder& builder, Node* node) {
    Node* activation = fusedActivation(node, statics_);
    Node* quantize = quantizeOf((activation ? activation : node)->output());
    if (!quantize || changesSharedTensor(node)) return std::nullopt;
    const Bounds bounds = activation ? *boundsOf(activation, statics_) : Bounds();
    StaticCall call{std::vector<Value*>(node->inputs().size()), builder.reuse(quantize->input(1)),
                    builder.reuse(quantize->input(2)), bounds.low == 0};
    for (size_t input : opOf(node)->inputs) {
      call.inputs[input] = int8Operand(builder, node->input(input));
      if (!call.inputs[input]) return std::nullopt;
    }
    if (hasRule(node, Rule::Weighted)) call.packing = packings_.nameFor(node, call, statics_);
    const Lowered lowered = hasRule(node, Rule::Weighted) ? lowerWeighted(builder, node, call, statics_)
                                                          : lowerObserved(builder, node, call, statics_);
    replace(quantize->output(), clampIfNeeded(builder, lowered.outputs[0], bounds, call));
    if (activation) absorbed_.push_back(activation);
    absorbed_.push_back(node);
    return lowered;
  }

  // The kernel saturates at the ends of its grid, which often lie within the bounds already.
  Value* clampIfNeeded(Builder& builder, Value* quantized, const Bounds& bounds, const StaticCall& call) {
    if (std::isinf(bounds.high) && (call.relu || std::isinf(bounds.low))) return quantized;
    const auto level = [&](double bound, int64_t end) {
      return std::isinf(bound) ? builder.constant(end)
                               : builder.script(kLevel, {bound, call.scale, call.zeroPoint});
    };
    Value* low = call.relu ? builder.constant(0) : level(bounds.low, 0);
    Value* high = level(bounds.high, 255);
    Value* needed = builder.script("def f(low: int, high: int):\n    return high - low < 255", {low, high});
    const auto clamp = [&](Builder& here) { return here.script(kClamp, {quantized, low, high}); };
    if (const auto known = statics_.number(needed)) return *known != 0 ? clamp(builder) : quantized;
    return builder.select(needed, clamp, [&](Builder&) { return quantized; });
  }

  // The kernel derives the grid that propagation gave the output.
  std::optional<Lowered> lowerScalar(Builder& builder, Node* node) {
    Value* input = int8Of(node->input(0));
    Node* quantize = quantizeOf(node->output());
    if (!input || !quantize || !isPropagated(node)) return std::nullopt;
    Value* result = quantize->output();
    Node* relu = soleUser(result) && is(soleUser(result), "aten::relu") ? soleUser(result) : nullptr;
    if (relu && relu->owningBlock() != node->owningBlock()) relu = nullptr;
    const std::string kernel = c10::str(opOf(node)->kernel, relu ? "_relu" : "");
    replace(relu ? relu->output() : result, builder.call(kernel, {input, *statics_.number(node->input(1))}));
    return Lowered{kernel, Precision::Static, {}};
  }

  void lowerSameGrid(Node* node) {
    Value* input = isPropagated(node) ? int8Of(node->input(0)) : nullptr;
    Node* quantize = input ? quantizeOf(node->output()) : nullptr;
    if (!quantize) return;
    Builder builder = Builder::before(node);
    replace(quantize->output(), repeatOn(builder, node, input));
  }

  static Value* repeatOn(Builder& builder, Node* node, Value* input) {
    const auto run = [&](Value* operand) {
      std::vector<Operand> inputs(node->inputs().begin(), node->inputs().end());
      inputs[0] = operand;
      return builder.call(node->kind().toQualString(), inputs);
    };
    const int64_t rank = opOf(node)->batchRank;
    return rank > 0 ? withBatchDimension(builder, input, rank, run) : run(input);
  }

  Graph& graph_;
  const std::unordered_map<Node*, Layer*>& layers_;
  Packings& packings_;
  StaticValues& statics_;
  Aliasing aliasing_;
  std::vector<std::pair<Value*, Value*>> replacements_;
  std::vector<Node*> absorbed_;
};

}  // namespace

void lower(Program& program, Layers& layers, StaticValues& statics) {
  const auto index = layersByNode(layers);
  // New nodes can take the addresses of a lowered method's layers, so each method has its own index.
  std::unordered_map<Graph*, std::unordered_map<Node*, Layer*>> byGraph;
  for (const auto& [node, layer] : index) byGraph[node->owningGraph()].emplace(node, layer);
  Packings packings;
  for (Method& method : program.methods)
    Lowerer(*method.graph, byGraph[method.graph.get()], packings, statics).run();
  for (Layer& layer : layers) layer.node = nullptr;
}

}  // namespace jitquant
