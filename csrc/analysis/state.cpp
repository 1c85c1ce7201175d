#include "analysis/state.h"

#include "analysis/aliasing.h"

namespace jitquant {
namespace {

using Assignments = std::set<std::pair<const c10::Type*, std::string>>;

void collectAssignments(Graph& graph, std::set<Graph*>& seen, Assignments& assignments) {
  if (!seen.insert(&graph).second) return;
  for (Node* node : allNodes(graph)) {
    if (node->kind() == prim::SetAttr) assignments.emplace(node->input(0)->type().get(), node->s(attr::name));
    if (node->kind() == prim::fork) collectAssignments(*node->g(attr::Subgraph), seen, assignments);
    if (node->kind() == prim::CallFunction && calleeOf(node))
      collectAssignments(*calleeOf(node)->graph(), seen, assignments);
  }
}

void addSlotsSharingStorage(const Module& root, std::set<Slot>& state) {
  std::set<const void*> changing;
  forEachSlot(root, [&](const std::string&, const Module&, const Slot& slot, const IValue& value) {
    if (state.contains(slot)) collectStorage(value, changing);
  });
  if (changing.empty()) return;
  forEachSlot(root, [&](const std::string&, const Module&, const Slot& slot, const IValue& value) {
    std::set<const void*> own;
    collectStorage(value, own);
    if (std::ranges::any_of(own, [&](const void* storage) { return changing.contains(storage); }))
      state.insert(slot);
  });
}

}  // namespace

void collectStorage(const IValue& value, std::set<const void*>& found) {
  if (value.isTensor()) {
    if (value.toTensor().has_storage()) found.insert(value.toTensor().storage().unsafeGetStorageImpl());
  } else if (value.isList()) {
    found.insert(value.internalToPointer());
    for (const IValue& element : value.toListRef()) collectStorage(element, found);
  } else if (value.isTuple()) {
    for (const IValue& element : value.toTupleRef().elements()) collectStorage(element, found);
  } else if (value.isGenericDict()) {
    found.insert(value.internalToPointer());
    for (const auto& entry : value.toGenericDict()) collectStorage(entry.value(), found);
  }
}

std::set<Slot> assignableSlots(const Module& root) {
  Assignments assignments;
  std::set<Graph*> seen;
  forEachModule(root, [&](const std::string&, const Module& module) {
    for (const Method& method : methodsOf(*module.type())) {
      if (method.name != "__setstate__") collectAssignments(*method.graph, seen, assignments);
    }
  });
  std::set<Slot> slots;
  forEachSlot(root, [&](const std::string&, const Module& owner, const Slot& slot, const IValue&) {
    if (assignments.contains({owner.type().get(), slot.second})) slots.insert(slot);
  });
  return slots;
}

std::set<Slot> findState(const Program& program) {
  std::set<Slot> state;
  for (const Method& method : program.methods) {
    const Aliasing aliasing(*method.graph);
    for (Node* node : allNodes(*method.graph)) {
      const auto known = slotOf(node, program.source);
      if (!known) continue;
      const Slot& slot = *known;
      if (node->kind() == prim::SetAttr) {
        state.insert(slot);
      } else if (const auto child = moduleAt(node->output(), program.source)) {
        if (!isUsedAsValue(node->output())) continue;
        forEachSlot(*child, [&](const std::string&, const Module&, const Slot& inner, const IValue&) {
          state.insert(inner);
        });
      } else if (aliasing.isWritten(node->output()) ||
                 (aliasing.isStored(node->output()) &&
                  !node->output()->type()->isSubtypeOf(*c10::NumberType::get()))) {
        state.insert(slot);
      }
    }
  }
  addSlotsSharingStorage(program.source, state);
  return state;
}

std::set<const void*> storageReadBy(Graph& graph, const Module& root) {
  std::set<const void*> storage;
  for (Node* node : allNodes(graph)) {
    const auto owner = node->kind() == prim::GetAttr ? moduleAt(node->input(), root) : std::nullopt;
    if (!owner) continue;
    const IValue value = owner->attr(node->s(attr::name));
    if (!value.isModule()) {
      collectStorage(value, storage);
    } else if (isUsedAsValue(node->output())) {
      forEachSlot(value.toModule(), [&](const std::string&, const Module&, const Slot&, const IValue& inner) {
        collectStorage(inner, storage);
      });
    }
  }
  return storage;
}

}  // namespace jitquant
