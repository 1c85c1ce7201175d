#include "qdq/place.h"

#include "ops/table.h"
#include "plan/flow.h"
#include "qdq/layout.h"
#include "qdq/scalars.h"
#include "qdq/weights.h"

namespace jitquant {
namespace {

class Placer {
 public:
  Placer(Graph& graph, Layers& layers, const Settings& settings, QParamSource& source, StaticValues& statics)
      : graph_(graph),
        layers_(layersByNode(layers)),
        settings_(settings),
        source_(source),
        statics_(statics),
        aliasing_(graph),
        flow_(layers_, statics, aliasing_),
        propagator_(Target::OwnLowering, statics, aliasing_) {
    for (const Layer& layer : layers) {
      if (layer.has(Precision::Static) && layer.node->owningGraph() == &graph &&
          hasRule(layer.node, Rule::Weighted))
        ++weightUsers_[*statics.identity(layer.node->input(1))];
    }
  }

  void run() {
    visit(graph_.block());
    dropNeedlessDequantize(graph_, aliasing_);
    for (Node* node : allNodes(graph_)) readShapeOnly(node);
    keepViewsWorking(graph_, aliasing_);
    removeDeadCode(graph_);
    makeResultsContiguous(graph_);
  }

 private:
  void visit(Block* block) {
    for (Node* node : std::vector(block->nodes().begin(), block->nodes().end())) {
      for (Block* inner : node->blocks()) visit(inner);
      if (const auto found = layers_.find(node); found != layers_.end()) {
        Layer& layer = *found->second;
        layers_.erase(found);  // its node may be replaced, and the address used again
        if (!layer.has(Precision::Float)) place(layer);
      } else if (gainsFromInt8(node)) {
        propagator_.propagate(node);
      }
    }
  }

  // A like-op must see a float tensor, but needs none of its values.
  void readShapeOnly(Node* node) {
    Value* quantized = hasRule(node, Rule::Like) ? propagator_.int8Of(node->input(0)) : nullptr;
    if (quantized)
      node->replaceInput(0, Builder::before(node).script(
                                "def f(q: Tensor):\n    return torch.empty(q.size(), dtype=6)", {quantized}));
  }

  bool gainsFromInt8(Node* node) {
    const bool wanted =
        std::ranges::any_of(node->outputs(), [&](Value* output) { return flow_.isWanted(output); });
    if (node->kind() == prim::If) return wanted;
    if (!flow_.passesInt8(node)) return false;
    if (node->kind() == prim::ListConstruct)
      return wanted && soleUser(node->output()) && !layers_.contains(soleUser(node->output()));
    // After add_scalar, a relu fuses.
    Node* before = pairQuantize(node->input(0));
    const bool fuses = before && isAnyOf(node, {"aten::relu", "aten::relu_"}) &&
                       hasRule(before->input(0)->node(), Rule::Scalar);
    return wanted || fuses || (opOf(node)->rule == Rule::Exact && opOf(node)->batchRank > 0);
  }

  void place(Layer& layer) {
    const Scheme& scheme = settings_.schemes[layer.scheme];
    if (hasRule(layer.node, Rule::Scalar)) return placeScalar(layer);
    if (layer.has(Precision::Static)) return placeStatic(layer, scheme);
    // The kernels for cells never reduce the range of their activations.
    const bool isCell = opOf(layer.node)->family == Family::Cell;
    if (layer.has(Precision::Dynamic)) {
      Builder builder = Builder::before(layer.node);
      Value* reduceRange = builder.constant(!isCell && !scheme.weight.sevenBits);
      layer.node->replaceInput(
          0, insertTriple(builder, layer.node->input(0), reduceRange, builder.constant(at::kQUInt8)));
    }
    roundWeights(layer, scheme, {.sevenBits = isCell}, source_, statics_);
  }

  void placeScalar(Layer& layer) {
    if (!propagator_.int8Of(layer.node->input(0))) return layer.decline("its input is not int8");
    if (const Reason reason =
            guardScalar(layer.node, dequantizedFrom(layer.node->input(0)), Target::OwnLowering, statics_))
      return layer.decline(*reason);
    Node* placed = propagator_.propagate(layer.node);
    if (!placed) return layer.decline("its result is changed in place");
    layer.node = placed;
  }

  void placeStatic(Layer& layer, const Scheme& scheme) {
    const bool pinned = aliasing_.isPinned(fusedOutput(layer.node, statics_));
    Node* node = layer.node = makeFunctional(layer.node);
    const std::vector<Use> inputs = activationUses(node);
    if (inputs[0].user != node)
      inputs[0].user->moveBefore(node);  // a list, whose elements may change until here
    for (size_t i = 0; i < inputs.size(); ++i)
      inputs[i].user->replaceInput(inputs[i].offset, int8Input(inputs[i], layer.probes[i], scheme));
    if (hasRule(node, Rule::Weighted)) roundWeights(layer, scheme, needsOf(node, scheme), source_, statics_);

    Builder before = Builder::before(node);
    const QParamValues qparams = source_.activation(before, layer.probes.back());
    Value* output = fusedOutput(node, statics_);
    Builder after = Builder::after(output->node());
    Value* rounded = interpose(output, [&] { return insertPair(after, output, qparams); });
    noteRange(rounded, scheme);
    if (pinned) aliasing_.pin(rounded);
  }

  Value* int8Input(const Use& use, int64_t probe, const Scheme& scheme) {
    Value* value = valueOf(use);
    if (propagator_.int8Of(value)) return value;
    Value*& pair = pairs_[{value->unique(), probe}];
    if (pair && !aliasing_.isPinned(value) && dominates(pair->node(), use.user)) return pair;
    Builder builder = Builder::before(use.user);
    pair = insertPair(builder, value, source_.activation(builder, probe));
    noteRange(pair, scheme);
    return pair;
  }

  void noteRange(Value* pair, const Scheme& scheme) {
    if (scheme.activation.sevenBits) sevenBitGrids_.insert(pairQuantize(pair));
  }

  WeightNeeds needsOf(Node* node, const Scheme& scheme) {
    Node* origin = gridOrigin(dequantizedFrom(node->input(0)));
    const bool owns = weightUsers_[*statics_.identity(node->input(1))] == 1;
    if (!origin) return {.ownsWeight = owns};
    // A scale that is known only on the device would give a shared weight one packing for each use.
    const bool keepsSharing = !statics_.isDeferred(origin->input(1)) || owns;
    return {scheme.activation.sevenBits && !sevenBitGrids_.contains(origin),
            keepsSharing ? origin->input(1) : nullptr, owns};
  }

  Graph& graph_;
  std::unordered_map<Node*, Layer*> layers_;
  const Settings& settings_;
  QParamSource& source_;
  StaticValues& statics_;
  Aliasing aliasing_;
  Flow flow_;
  Propagator propagator_;
  std::map<std::pair<size_t, int64_t>, Value*> pairs_;
  std::unordered_set<Node*> sevenBitGrids_;
  std::unordered_map<size_t, int> weightUsers_;
};

}  // namespace

void placeQuantDequant(Program& program, Layers& layers, const Settings& settings, QParamSource& source,
                       StaticValues& statics) {
  for (Method& method : program.methods) {
    const auto isHere = [&](const Layer& layer) {
      return layer.report.method == method.name && !layer.has(Precision::Float);
    };
    if (std::ranges::any_of(layers, isHere)) Placer(*method.graph, layers, settings, source, statics).run();
  }
}

}  // namespace jitquant
