#include "backend/native/graph/graph.h"

#include "backend/native/graph/observed_layouts.h"
#include "layers/origins.h"
#include "ops/gradients.h"

namespace jitquant::native {
namespace {

Symbol opIndex() {
  static const Symbol name = Symbol::attr("jitquant_op");
  return name;
}

void declineUnread(Layer* layer) {
  if (layer && !layer->has(Precision::Float)) layer->decline("nothing reads its result");
}

}  // namespace

bool isPlaceholder(const Node* node) {
  return node->hasAttribute(opIndex());
}

NativeGraph::NativeGraph(Graph& script, Layers& layers, StaticValues& statics)
    : script(script), statics(statics), aliasing(script), shapes(script, statics, aliasing) {
  for (Node* node : differentiatedNodes(script, aliasing)) {
    for (Value* output : node->outputs()) differentiated_.insert(output->unique());
  }
  for (Layer& layer : layers) {
    if (!layer.node || layer.node->owningGraph() != &script) continue;
    layers_.emplace(std::exchange(layer.node, nullptr), &layer);
    if (!firstLayer_) firstLayer_ = &layer;
  }
}

NativeOp& NativeGraph::adopt(std::unique_ptr<NativeOp> op, Node* before) {
  // TorchScript lets only prim:: nodes go without a registered operator.
  op->node = Builder::before(before).node(c10::str("prim::native_", op->schema().name), {},
                                          std::vector<TypePtr>(op->schema().results, c10::TensorType::get()));
  op->node->i_(opIndex(), std::ssize(ops_));
  return *ops_.emplace_back(std::move(op));
}

NativeOp* NativeGraph::find(const Node* node) const {
  return isPlaceholder(node) ? ops_.at(node->i(opIndex())).get() : nullptr;
}

Port* NativeGraph::portAt(const Use& use) const {
  NativeOp* op = find(use.user);
  return op ? op->ports.at(use.offset) : nullptr;
}

TensorInfo NativeGraph::infoOf(Value* value) {
  TensorInfo info;
  if (const auto extents = shapes.extentsOf(value)) info.rank = std::ssize(*extents);
  if (const auto order = !info.rank && is(value->node(), "aten::permute") && !aliasing.isPinned(value)
                             ? statics.ints(value->node()->input(1))
                             : std::nullopt)
    info.rank = std::ssize(*order);
  if (producerOf(value) || shapes.isFloat32(value) || float32_.contains(value->unique()))
    info.dtype = DType::Float32;
  if (const auto* op = producerOf<EpilogueOp>(value)) {
    info.spatialDims = op->spatialDims;
    info.layout = op->outputLayout;
    info.qparams = op->outputQParams;
    if (info.qparams) info.dtype = DType::UInt8;
  }
  return info;
}

std::optional<int64_t> NativeGraph::dimFromEnd(Value* tensor, Value* dim) {
  const auto index = dim ? number(dim) : std::nullopt;
  if (!index || *index < 0) return index;
  const auto rank = infoOf(tensor).rank;
  return rank > index ? std::optional<int64_t>(*index - *rank) : std::nullopt;
}

std::optional<int64_t> NativeGraph::imageDimsOf(const Value* value) const {
  const auto* op = producerOf<EpilogueOp>(value);
  return op && op->spatialDims > 0 ? std::optional(op->spatialDims) : std::nullopt;
}

std::optional<double> NativeGraph::number(Value* value) const {
  return statics.isLate(value) ? std::nullopt : statics.number(value);
}

std::optional<int64_t> NativeGraph::vectorWidth(Value* value) const {
  const auto known = statics.isLate(value) ? std::nullopt : statics.tensor(value);
  const bool isVector =
      known && known->dim() == 1 && known->scalar_type() == at::kFloat && known->layout() == at::kStrided;
  return isVector ? std::optional(known->size(0)) : std::nullopt;
}

bool NativeGraph::isUnchangedBetween(Value* value, Node* earlier, Node* reader) const {
  if (aliasing.isPinned(value)) return false;
  if (!isWritten(value)) return true;
  if (earlier->owningBlock() != reader->owningBlock()) return false;
  for (Node* node = earlier->next(); node != reader; node = node->next()) {
    if (isInPlace(node) || !node->blocks().empty()) return false;
  }
  return true;
}

bool NativeGraph::isLayoutObserved(const Value* value) {
  if (!observedLayouts_) observedLayouts_ = findObservedLayouts(script, aliasing, statics, isPlaceholder);
  return observedLayouts_->contains(value->unique());
}

Layer* NativeGraph::layerAt(Node* node) const {
  const auto found = layers_.find(node);
  return found == layers_.end() ? nullptr : found->second;
}

// The node itself, or else the last one that it depends on.
Node* NativeGraph::nearestNode(Node* node, const std::function<bool(Node*)>& isWanted) const {
  constexpr size_t kMaxVisited = 256;  // keeps a pass linear in the size of the graph
  std::vector<Node*> reached{node};
  for (size_t i = 0; i < std::min(reached.size(), kMaxVisited); ++i) {
    if (isWanted(reached[i])) return reached[i];
    for (Value* input : reached[i]->inputs()) {
      if (!statics.isStatic(input)) reached.push_back(input->node());
    }
  }
  return nullptr;
}

bool NativeGraph::needsGradient(Node* node) const {
  return !node->outputs().empty() && differentiated_.contains(node->output(0)->unique());
}

bool NativeGraph::worksOnSmallTensors(Node* node) const {
  // A call of the runtime costs about 3 us more than one of torch's ops, which is a pass over this many
  // floats.
  constexpr double kSmallSize = 8192;
  const auto isMeasured = [&](Node* other) { return find(other) && find(other)->typicalInputSize > 0; };
  if (Node* nearest = nearestNode(node, isMeasured)) return find(nearest)->typicalInputSize < kSmallSize;
  for (const auto& op : ops_) {
    if (op && op->typicalInputSize > 0) return op->typicalInputSize < kSmallSize;
  }
  return false;
}

void NativeGraph::noteDeclined(Node* node, std::string_view what, const std::string& reason) {
  declines_[node][std::string(what)] = reason;
}

void NativeGraph::reportDeclines() {
  const auto layerOf = [&](Node* node) { return find(node) ? find(node)->layer : layerAt(node); };
  for (Node* node : declines_.empty() ? std::vector<Node*>() : allNodes(script)) {
    const auto entry = declines_.extract(node);
    Node* nearest = entry ? nearestNode(node, layerOf) : nullptr;
    Layer* layer = nearest ? layerOf(nearest) : firstLayer_;
    if (!entry || !layer) continue;
    for (const auto& [what, reason] : entry.mapped()) {
      const std::string note = what + ": " + reason;
      markNotFused(node, note);
      if (layer->notFused.find(note) == std::string::npos)
        layer->notFused += (layer->notFused.empty() ? "" : "; ") + note;
    }
  }
}

void NativeGraph::inherit(Value* old, Value* value) {
  shapes.copy(old, value);
  const bool staysUnwritten = !isWritten(old) && !isWritten(value);
  aliasing.inherit(old, value);
  staysUnwritten ? void(fusedWrites_.insert(value->unique())) : void(fusedWrites_.erase(value->unique()));
  if (hasChangedLayout(old)) noteChangedLayout(value);
  if (isFloat32(old)) noteFloat32(value);
  if (observedLayouts_ && observedLayouts_->contains(old->unique()))
    observedLayouts_->insert(value->unique());
}

void NativeGraph::replaceUses(Value* old, Value* value) {
  inherit(old, value);
  old->replaceAllUsesWith(value);
}

void NativeGraph::replace(Value* old, Value* value) {
  replaceUses(old, value);
  if (!old->node()->hasUses()) remove(old->node());
}

void NativeGraph::creditLayer(Node* node, NativeOp& op) {
  if (Layer* layer = layerAt(node); layer && layer->mayBeQuantized) op.fusedLayers.push_back(layer);
}

void NativeGraph::fuse(Node* node, NativeOp& op) {
  creditLayer(node, op);
  const bool isWrittenLater = isWritten(node->output()->hasUses() ? node->output() : op.output());
  replace(node->output(), op.output());
  if (!isWrittenLater) fusedWrites_.insert(op.output()->unique());
}

void NativeGraph::remove(Node* node) {
  if (isPlaceholder(node)) ops_.at(node->i(opIndex())).reset();
  layers_.erase(node);
  declines_.erase(node);
  node->destroy();
}

void NativeGraph::removeDeadCode() {
  jitquant::removeDeadCode(script);
  const std::vector<Node*> nodes = allNodes(script);
  const std::unordered_set<Node*> alive(nodes.begin(), nodes.end());
  std::erase_if(layers_, [&](const auto& entry) {
    if (!alive.contains(entry.first)) declineUnread(entry.second);
    return !alive.contains(entry.first);
  });
  std::erase_if(declines_, [&](const auto& entry) { return !alive.contains(entry.first); });
  for (auto& op : ops_) {
    if (!op || alive.contains(op->node)) continue;
    declineUnread(op->layer);
    op.reset();
  }
}

}  // namespace jitquant::native
