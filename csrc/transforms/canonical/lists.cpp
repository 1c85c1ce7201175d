#include "ir/builder.h"
#include "ops/traits.h"
#include "transforms/canonical/canonicalize.h"

namespace jitquant {
namespace {

bool onlyReads(Node* user) {
  return hasTrait(user, Trait::ReadsList);
}

bool isPlainAppend(const Use& use, Node* list) {
  return is(use.user, "aten::append") && use.offset == 0 && use.user->owningBlock() == list->owningBlock() &&
         !use.user->output()->hasUses();
}

// Gives each reader a list of its own, with what has been appended by then.
void unshare(Node* list) {
  std::vector<Use> uses = list->output()->uses();
  if (!std::ranges::all_of(uses,
                           [&](const Use& use) { return onlyReads(use.user) || isPlainAppend(use, list); }))
    return;
  std::ranges::stable_sort(
      uses, [](const Use& a, const Use& b) { return a.user != b.user && a.user->isBefore(b.user); });
  std::vector<Value*> elements = list->inputs().vec();
  for (const Use& use : uses) {
    if (onlyReads(use.user)) {
      use.user->replaceInput(use.offset, Builder::before(use.user).list(c10::TensorType::get(), elements));
    } else {
      elements.push_back(use.user->input(1));
      use.user->destroy();
    }
  }
}

void forwardElements(Node* reader) {
  Node* list = reader->input(0)->node();
  if (list->kind() != prim::ListConstruct || !soleUser(list->output())) return;
  const auto size = std::ssize(list->inputs());
  if (reader->kind() == prim::ListUnpack && std::ssize(reader->outputs()) == size) {
    for (Value* output : reader->outputs()) output->replaceAllUsesWith(list->input(output->offset()));
  } else if (is(reader, "aten::__getitem__")) {
    const auto index = torch::jit::constant_as<int64_t>(reader->input(1));
    if (index && *index >= -size && *index < size)
      reader->output()->replaceAllUsesWith(list->input((*index + size) % size));
  }
}

}  // namespace

void foldListAppends(Graph& graph) {
  std::vector<Node*> lists;
  for (Node* node : allNodes(graph)) {
    if (node->kind() == prim::ListConstruct && *node->output()->type() == *c10::ListType::ofTensors())
      lists.push_back(node);
  }
  for (Node* list : lists) unshare(list);
  for (Node* node : allNodes(graph)) {
    if (onlyReads(node)) forwardElements(node);
  }
  removeDeadCode(graph);
}

}  // namespace jitquant
