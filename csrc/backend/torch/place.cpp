#include "backend/torch/place.h"

#include "backend/torch/propagate.h"
#include "backend/torch/weights.h"
#include "ops/table.h"
#include "quant/flow.h"
#include "quant/rows.h"
#include "quant/scalars.h"

namespace jitquant {
namespace {

// The weights that one method uses in several static layers, on inputs that may have nothing in common.
std::set<size_t> reusedWeights(const Layers& layers, StaticValues& statics) {
  std::set<std::pair<std::string, size_t>> used;
  std::set<size_t> reused;
  for (const Layer& layer : layers) {
    if (!layer.has(Precision::Static) || !hasRule(layer.node, Rule::Weighted)) continue;
    const size_t weight = *statics.identity(layer.node->input(1));
    if (!used.emplace(layer.report.method, weight).second) reused.insert(weight);
  }
  return reused;
}

class Placer {
 public:
  Placer(Graph& graph, Layers& layers, const std::set<size_t>& reused, const Settings& settings,
         const TorchBackend& backend, QParamSource& source, StaticValues& statics)
      : graph_(graph),
        layers_(layersByNode(layers)),
        reusedWeights_(reused),
        settings_(settings),
        backend_(backend),
        source_(source),
        statics_(statics),
        aliasing_(graph),
        flow_(layers_, backend, statics, aliasing_),
        propagator_(backend, statics, aliasing_) {}

  std::vector<PlacedOp> run() {
    visit(graph_.block());
    dropNeedlessDequantize(graph_, aliasing_);
    for (Node* node : allNodes(graph_)) readShapeOnly(node);
    settlePlacement(graph_, placed_);
    backend_.protectLayout(graph_);
    return std::move(placed_);
  }

 private:
  void visit(Block* block) {
    for (Node* node : std::vector(block->nodes().begin(), block->nodes().end())) {
      for (Block* inner : node->blocks()) visit(inner);
      if (const auto found = layers_.find(node); found != layers_.end()) {
        Layer& layer = *found->second;
        layers_.erase(found);  // its node may be replaced, and the address used again
        if (!layer.has(Precision::Float)) place(layer);
      } else if (node->kind() == prim::If) {
        if (hasWantedOutput(node)) propagator_.throughBranch(node);
      } else if (auto placed = gainsFromInt8(node) ? propagator_.throughOp(node) : std::nullopt) {
        placed_.push_back(std::move(*placed));
      }
    }
  }

  // A like-op must see a float tensor, but needs none of its values.
  void readShapeOnly(Node* node) {
    Value* quantized = hasRule(node, Rule::Like) ? int8Of(node->input(0), aliasing_) : nullptr;
    if (quantized)
      node->replaceInput(0, Builder::before(node).script(
                                "def f(q: Tensor):\n    return torch.empty(q.size(), dtype=6)", {quantized}));
  }

  bool hasWantedOutput(Node* node) {
    return std::ranges::any_of(node->outputs(), [&](Value* output) { return flow_.isWanted(output); });
  }

  bool gainsFromInt8(Node* node) {
    const bool wanted = hasWantedOutput(node);
    if (!flow_.passesInt8(node)) return false;
    if (node->kind() == prim::ListConstruct)
      return wanted && soleUser(node->output()) && !layers_.contains(soleUser(node->output()));
    // After add_scalar, a relu fuses.
    Node* before = pairQuantize(node->input(0));
    const bool fuses = before && isAnyOf(node, {"aten::relu", "aten::relu_"}) &&
                       hasRule(before->input(0)->node(), Rule::Scalar);
    return wanted || fuses || (opOf(node)->rule == Rule::Exact && hasFamily(node, Family::Pool));
  }

  void place(Layer& layer) {
    const Scheme& scheme = settings_.schemes[layer.scheme];
    if (hasRule(layer.node, Rule::Scalar)) return placeScalar(layer);
    if (layer.format().activations == ActivationMode::Static) return placeStatic(layer, scheme);

    Node* node = layer.node;
    const WeightLimits limits =
        layer.has(Precision::WeightOnly) ? WeightLimits() : backend_.weightLimits(node, statics_);
    PlacedOp placed{node, &layer, layer.format()};
    placed.weights = roundWeights(layer, scheme, {.sevenBits = limits.sevenBits, .oneScale = limits.oneScale},
                                  source_, statics_);
    if (placed.format.activations == ActivationMode::PerRow)
      stretchRows(node, rowSumsOf(placed.weights[0]), statics_);
    for (const Use& use : activationUses(node)) placed.inputs.push_back(valueOf(use));
    if (layer.choosesRanges()) {
      Builder builder = Builder::before(node);
      placed.reducesRange = builder.constant(!limits.sevenBits && !scheme.weight.sevenBits);
      node->replaceInput(
          0, insertTriple(builder, node->input(0), placed.reducesRange, builder.constant(at::kQUInt8)));
    }
    placed_.push_back(std::move(placed));
  }

  const at::Tensor& rowSumsOf(const RoundedWeight& weight) {
    at::Tensor& sums = rowSums_[*statics_.identity(weight.quantized)];
    if (!sums.defined()) sums = statics_.tensor(weight.quantized)->dequantize().sum(1);
    return sums;
  }

  void placeScalar(Layer& layer) {
    Value* input = int8Of(layer.node->input(0), aliasing_);
    if (!input) return layer.decline("its input is not int8");
    if (const Reason reason = guardScalar(layer.node, input, statics_)) return layer.decline(*reason);
    auto placed = propagator_.throughOp(layer.node);
    if (!placed) return layer.decline("its result is changed in place");
    layer.node = placed->node;
    placed->layer = &layer;
    placed->format = layer.format();
    placed_.push_back(std::move(*placed));
  }

  void placeStatic(Layer& layer, const Scheme& scheme) {
    const bool pinned = aliasing_.isPinned(fusedOutput(layer.node, statics_));
    Node* node = layer.node = makeFunctional(layer.node);
    const std::vector<Use> inputs = activationUses(node);
    if (inputs[0].user != node)
      inputs[0].user->moveBefore(node);  // a list, whose elements may change until here
    PlacedOp placed{node, &layer, layer.format()};
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs[i].user->replaceInput(inputs[i].offset, int8Input(inputs[i], layer.probes[i], scheme));
      placed.inputs.push_back(dequantizedFrom(valueOf(inputs[i])));
    }
    if (hasRule(node, Rule::Weighted))
      placed.weights = roundWeights(layer, scheme, needsOf(node, scheme), source_, statics_);

    Builder before = Builder::before(node);
    placed.outputQParams = source_.activation(before, layer.probes.back());
    placed.activation = fusedActivation(node, statics_);
    if (placed.activation) placed.bounds = *boundsOf(placed.activation, statics_);
    Value* output = fusedOutput(node, statics_);
    Builder after = Builder::after(output->node());
    Value* rounded = interpose(output, [&] { return insertPair(after, output, placed.outputQParams); });
    placed.output = dequantizedFrom(rounded);
    placed_.push_back(std::move(placed));
    noteRange(rounded, scheme);
    if (pinned) aliasing_.pin(rounded);
  }

  Value* int8Input(const Use& use, int64_t probe, const Scheme& scheme) {
    Value* value = valueOf(use);
    if (int8Of(value, aliasing_)) return value;
    Value*& pair = pairs_[{value->unique(), probe}];
    if (pair && !aliasing_.isPinned(value) && dominates(pair->node(), use.user)) return pair;
    Builder builder = Builder::before(use.user);
    pair = insertPair(builder, value, source_.activation(builder, probe));
    noteRange(pair, scheme);
    return pair;
  }

  void noteRange(Value* pair, const Scheme& scheme) {
    if (scheme.activation.sevenBits) sevenBitQuantizers_.insert(pairQuantize(pair));
  }

  WeightNeeds needsOf(Node* node, const Scheme& scheme) {
    Node* origin = qparamsOrigin(dequantizedFrom(node->input(0)));
    const bool owns = !reusedWeights_.contains(*statics_.identity(node->input(1)));
    const bool oneScale = backend_.weightLimits(node, statics_).oneScale;
    if (!origin) return {.ownsWeight = owns, .oneScale = oneScale};
    // A scale that is known only on the device would give a shared weight one packing for each use.
    const bool keepsSharing = !statics_.isDeferred(origin->input(1)) || owns;
    return {scheme.activation.sevenBits && !sevenBitQuantizers_.contains(origin),
            keepsSharing ? origin->input(1) : nullptr, owns, oneScale};
  }

  Graph& graph_;
  std::unordered_map<Node*, Layer*> layers_;
  const std::set<size_t>& reusedWeights_;
  const Settings& settings_;
  const TorchBackend& backend_;
  QParamSource& source_;
  StaticValues& statics_;
  Aliasing aliasing_;
  Flow flow_;
  Propagator propagator_;
  std::vector<PlacedOp> placed_;
  std::map<std::pair<size_t, int64_t>, Value*> pairs_;
  std::unordered_set<Node*> sevenBitQuantizers_;
  std::unordered_map<size_t, at::Tensor> rowSums_;
};

}  // namespace

Placement placeQuantDequant(Program& program, Layers& layers, const Settings& settings,
                            const TorchBackend& backend, QParamSource& source, StaticValues& statics) {
  Placement placement;
  const std::set<size_t> reused = reusedWeights(layers, statics);
  for (Method& method : program.methods) {
    const auto isHere = [&](const Layer& layer) {
      return layer.report.method == method.path() && !layer.has(Precision::Float);
    };
    if (std::ranges::any_of(layers, isHere))
      placement[method.graph.get()] =
          Placer(*method.graph, layers, reused, settings, backend, source, statics).run();
  }
  return placement;
}

}  // namespace jitquant
