#include "ir/copy.h"

namespace jitquant {
namespace {

class ModuleCloner {
 public:
  Module clone(const Module& source) {
    if (const auto found = clones_.find(source._ivalue().get()); found != clones_.end()) return found->second;
    const auto sourceType = source.type();
    const auto unit = source._ivalue()->compilation_unit();
    std::vector<IValue> slots;
    for (size_t i = 0; i < sourceType->numAttributes(); ++i) {
      const IValue value = slotValue(source, i);
      slots.push_back(value.isModule() ? IValue(clone(value.toModule())._ivalue()) : values_.copy(value));
    }

    const auto known = types_.find(sourceType.get());
    Module result =
        known == types_.end() ? Module(*sourceType->name(), unit, true) : Module(unit, known->second);
    if (known == types_.end()) {
      types_[sourceType.get()] = result.type();
      pending_.emplace_back(sourceType, result);
    }
    contents_.emplace_back(result, std::move(slots));
    return clones_[source._ivalue().get()] = result;
  }

  // After all instances, since an attribute's type may be known only from a later one.
  void defineTypes() {
    for (auto& [source, module] : pending_) {
      for (size_t i = 0; i < source->numAttributes(); ++i) {
        module.type()->addAttribute(source->getAttributeName(i), remap(source->getAttribute(i)),
                                    source->is_parameter(i), source->is_buffer(i));
      }
      for (size_t i = 0; i < source->numConstants(); ++i) {
        module.type()->addConstant(source->getConstantName(i), source->getConstant(i));
      }
      for (Method& method : methodsOf(*source)) {
        method.graph = method.graph->copy();
        inlineFunctionsOfModules(*method.graph);
        method.graph->remapTypes([&](const TypePtr& type) { return remap(type); });
        method.schema =
            method.schema.cloneWithRemappedTypes([&](const TypePtr& type) { return remap(type); });
        addMethod(module, method);
      }
    }
    for (auto& [module, slots] : contents_) {
      for (size_t i = 0; i < slots.size(); ++i) module._ivalue()->setSlot(i, slots[i]);
    }
  }

 private:
  // A function that takes a module, such as a submodule's hook, is compiled for the source's type.
  static void inlineFunctionsOfModules(Graph& graph) {
    for (Node* node : allNodes(graph)) {
      if (node->kind() != prim::CallFunction || !std::ranges::any_of(node->inputs(), isModule)) continue;
      const auto body = calleeOf(node)->graph()->copy();
      inlineFunctionsOfModules(*body);
      const torch::jit::WithInsertPoint here(node);
      node->output()->replaceAllUsesWith(torch::jit::insertGraph(graph, *body, node->inputs().slice(1))[0]);
      Node* function = node->input(0)->node();
      node->destroy();
      removeIfUnused(function);
    }
  }

  TypePtr remap(const TypePtr& type) const {
    const auto found = types_.find(type.get());
    return found == types_.end() ? type : TypePtr(found->second);
  }

  ValueCopier values_;
  std::unordered_map<const c10::ivalue::Object*, Module> clones_;
  std::unordered_map<const c10::Type*, c10::ClassTypePtr> types_;
  std::vector<std::pair<c10::ClassTypePtr, Module>> pending_;
  std::vector<std::pair<Module, std::vector<IValue>>> contents_;
};

}  // namespace

void ValueCopier::copyTensorsIn(const IValue& value) {
  if (value.isList() || value.isTuple()) {
    for (const IValue& element :
         value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef()) {
      copyTensorsIn(element);
    }
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) copyTensorsIn(entry.value());
  } else if (value.isObject()) {
    for (const IValue& slot : value.toObjectRef().slots()) copyTensorsIn(slot);
  }
  if (!value.isTensor() || copies_.contains(value)) return;
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined() || !tensor.has_storage() || tensor.is_quantized()) return;

  const at::NoGradGuard noGrad;
  c10::Storage& storage = storages_[tensor.storage().unsafeGetStorageImpl()];
  if (!storage)
    storage = at::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage()).clone().storage();
  at::Tensor copy = at::empty({0}, tensor.options());
  copy.set_(storage, tensor.storage_offset(), tensor.sizes(), tensor.strides());
  copies_[value] = copy.requires_grad_(tensor.requires_grad());
}

IValue ValueCopier::copy(const IValue& value) {
  if (value.isCustomClass()) return value;  // packed weights never change, and are slow to copy
  copyTensorsIn(value);
  return value.deepcopy(copies_);
}

Module cloneModule(const Module& module) {
  ModuleCloner cloner;
  Module result = cloner.clone(module);
  cloner.defineTypes();
  return result;
}

}  // namespace jitquant
