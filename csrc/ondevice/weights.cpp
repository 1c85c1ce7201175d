#include "ondevice/weights.h"

#include "analysis/state.h"
#include "ir/copy.h"

namespace jitquant {
namespace {

bool isTensorList(const IValue& value) {
  return value.isList() && !value.toListRef().empty() &&
         std::ranges::all_of(value.toListRef(), &IValue::isTensor);
}

bool isWeight(const IValue& value) {
  return isTensorList(value) ||
         (value.isTensor() && value.toTensor().dim() > 0 && value.toTensor().is_floating_point());
}

// TorchScript can write an assignment only to such a name.
bool isIdentifier(const std::string& name) {
  return !std::isdigit(static_cast<unsigned char>(name[0])) &&
         std::ranges::all_of(name,
                             [](unsigned char letter) { return std::isalnum(letter) || letter == '_'; });
}

}  // namespace

void turnConstantsIntoAttributes(Module& root, const std::vector<std::string>& methods) {
  std::unordered_map<const void*, std::string> names;
  ValueCopier copier;
  size_t number = 0;
  for (const Method& method : methodsOf(*root.type())) {
    if (std::ranges::count(methods, method.name) == 0) continue;
    for (Node* node : allNodes(*method.graph)) {
      const auto value = node->kind() == prim::Constant ? torch::jit::toIValue(node->output()) : std::nullopt;
      if (!value || !isWeight(*value)) continue;
      std::string& name = names[value->internalToPointer()];
      if (name.empty()) {
        do name = c10::str("frozen_weight_", number++);
        while (root.hasattr(name));
        root.register_attribute(name, c10::unshapedType(node->output()->type()), copier.copy(*value), false,
                                value->isTensor());
      }
      node->output()->replaceAllUsesWith(Builder::before(node).readPath(name));
    }
    removeDeadCode(*method.graph);
  }
}

void markChangeable(Program& program, const std::set<Slot>& state) {
  const std::set<Slot> assignable = assignableSlots(program.source);
  forEachSlot(
      program.source, [&](const std::string&, const Module& owner, const Slot& slot, const IValue& value) {
        const bool holdsTensors = value.isTensor() || isTensorList(value);
        const bool isParameter = owner.type()->is_parameter(owner.type()->getAttributeSlot(slot.second));
        if (holdsTensors) program.late.insert(slot);
        // Training changes a tensor's values. Any other change can also change its shape.
        const bool keepsShape = value.isTensor() && (isParameter || !assignable.contains(slot));
        const bool sharesWeights = isTensorList(value) && slot.second == "_flat_weights";
        if (state.contains(slot) && !keepsShape && !sharesWeights && !value.isModule())
          program.kept.insert(slot);
      });
}

void insertFree(Builder& builder, const Module& root, const std::set<const void*>& storage) {
  std::set<Slot> freed;
  forEachSlot(root, [&](const std::string& path, const Module& owner, const Slot& slot, const IValue& value) {
    std::set<const void*> own;
    collectStorage(value, own);
    if (value.isList()) own.erase(value.internalToPointer());
    if (!isWeight(value) || !isIdentifier(slot.second) || !std::ranges::includes(storage, own) ||
        !freed.insert(slot).second)
      return;
    Value* empty = value.isTensor()
                       ? builder.script("def f():\n    return torch.zeros([0])", {})
                       : builder.list(owner.type()->getAttribute(slot.second)->containedType(0), {});
    builder.setAttr(builder.readPath(parentPath(path)), slot.second, empty);
  });
}

}  // namespace jitquant
