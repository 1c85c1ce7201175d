#include "transforms/encoder_padding.h"

#include "ir/builder.h"

namespace jitquant {
namespace {

// A row is aligned if no position that counts follows a padded one. That is decided in tensors, as a branch
// on data would keep the result from being exported.
constexpr const char* kZeroPadding = R"(
def f(y: Tensor, padding: Optional[Tensor], mask: Optional[Tensor], nests: bool, checks: bool) -> Tensor:
    result = y
    if nests:
        if padding is not None:
            if mask is None:
                if y.dim() == 3:
                    padded = padding != 0
                    if checks:
                        padded = padded & (padded[:, 1:] | ~padded[:, :-1]).all()
                    result = y.masked_fill(padded.unsqueeze(2), 0.0)
    return result
)";

// A nested tensor takes as many leading positions of a row as the mask has set.
constexpr const char* kPadded = R"(
def f(counts: Tensor) -> Optional[Tensor]:
    return torch.arange(counts.size(1)).unsqueeze(0) >= counts.sum(1, keepdim=True)
)";

// A row that is all padding attends to its first position, so that it makes no NaN.
constexpr const char* kHiddenKeys = R"(
def f(padded: Optional[Tensor], mask: Optional[Tensor], mask_type: Optional[int]) -> Tuple[Optional[Tensor], Optional[int]]:
    if padded is not None:
        mask = padded & (torch.arange(padded.size(1)) > 0)
        mask_type = 1
    return mask, mask_type
)";

constexpr const char* kFillPadding = R"(
def f(y: Tensor, padded: Optional[Tensor], fill: float, size: Optional[List[int]]) -> Tensor:
    result = y
    if padded is not None:
        result = y.masked_fill(padded.unsqueeze(2), fill)
        if size is None:
            result = result[:, :int((~padded).sum(1).max())].contiguous()
    return result
)";

bool isToPadded(const Node* node) {
  return is(node, "aten::to_padded_tensor");
}

Value* inputNamed(Graph& graph, std::string_view name) {
  const auto inputs = graph.inputs();
  const auto found = std::ranges::find(inputs, name, &Value::debugNameBase);
  return found == inputs.end() ? nullptr : *found;
}

Value* flagOf(Builder& builder, Value* module, const std::string& name) {
  const auto& type = module->type()->expectRef<c10::ClassType>();
  return type.hasAttribute(name) ? builder.getAttr(module, name) : builder.constant(true);
}

class NestedTensorReplacer {
 public:
  void visit(Block* block) {
    for (Node* node : std::vector(block->nodes().begin(), block->nodes().end())) {
      for (Block* inner : node->blocks()) visit(inner);
      node->kind() == prim::If ? joinArms(node) : visit(node);
    }
  }

 private:
  void visit(Node* node) {
    Builder builder = Builder::before(node);
    if (is(node, "aten::_nested_tensor_from_mask")) {
      Value* batch = builder.call("aten::alias", {node->input(0)});
      padded_[batch] = builder.script(kPadded, {node->input(1)});
      return replaceNode(node, batch);
    }
    const auto inputs = node->inputs();
    const auto nested = std::ranges::find_if(inputs, [&](Value* input) { return padded_.contains(input); });
    if (nested == inputs.end()) return;
    Value* padded = padded_.at(*nested);
    if (isToPadded(node))
      return replaceNode(
          node, builder.script(kFillPadding, {node->input(0), padded, node->input(1), node->input(2)}));
    if (is(node, "prim::is_nested"))
      return replaceNode(node, builder.call("aten::__isnot__", {padded, IValue()}, c10::BoolType::get()));
    if (Value* type = argument(node, "mask_type")) {
      Node* both = builder.script(kHiddenKeys, {padded, argument(node, "mask"), type})->node();
      node->replaceInput(*node->schema().argumentIndexWithName("mask"), both->input(0));
      node->replaceInput(*node->schema().argumentIndexWithName("mask_type"), both->input(1));
    }
    if (!node->outputs().empty() && isTensor(node->output(0))) padded_[node->output(0)] = padded;
  }

  void joinArms(Node* branch) {
    for (Value* output : branch->outputs().vec()) {
      const auto isNested = [&](Block* arm) { return padded_.contains(arm->outputs()[output->offset()]); };
      if (std::ranges::none_of(branch->blocks(), isNested)) continue;
      for (Block* arm : branch->blocks())
        arm->registerOutput(isNested(arm) ? padded_.at(arm->outputs()[output->offset()])
                                          : Builder::atEnd(arm).constant(IValue()));
      padded_[output] = branch->addOutput()->setType(c10::OptionalType::ofTensor());
    }
  }

  std::unordered_map<Value*, Value*>
      padded_;  // for a value that may be nested: its padded positions, or None
};

}  // namespace

std::shared_ptr<Graph> withPaddingMadePlain(const std::shared_ptr<Graph>& graph) {
  const auto asksForFastPath = [](Node* node) {
    return callsFunction(node, "torch.backends.mha.get_fastpath_enabled");
  };
  if (!inputNamed(*graph, "src_key_padding_mask") || !inputNamed(*graph, "mask")) return graph;
  if (const auto nodes = allNodes(*graph);
      std::ranges::none_of(nodes, isToPadded) || std::ranges::none_of(nodes, asksForFastPath))
    return graph;

  const auto copy = graph->copy();
  const std::vector<Node*> nodes = allNodes(*copy);
  Node* toPadded = *std::ranges::find_if(nodes, isToPadded);
  Node* branch = toPadded->owningBlock()->owningNode();
  Builder builder = Builder::before(branch);
  Value* self = copy->inputs()[0];
  replaceNode(branch, builder.script(kZeroPadding,
                                     {toPadded->input(0), inputNamed(*copy, "src_key_padding_mask"),
                                      inputNamed(*copy, "mask"), flagOf(builder, self, "use_nested_tensor"),
                                      flagOf(builder, self, "mask_check")}));
  return copy;
}

bool replaceNestedTensors(Graph& graph) {
  const bool found = std::ranges::any_of(
      allNodes(graph), [](Node* node) { return is(node, "aten::_nested_tensor_from_mask"); });
  if (found) NestedTensorReplacer().visit(graph.block());
  return found;
}

}  // namespace jitquant
