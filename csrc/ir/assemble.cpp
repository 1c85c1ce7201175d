#include "ir/assemble.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>

#include "ir/copy.h"
#include "ir/outline.h"

namespace jitquant {
namespace {

using Unit = torch::jit::CompilationUnit;

// A large table that stays in float would otherwise be in memory twice, until its source is dropped.
at::Tensor copyOnWriteIfLarge(const at::Tensor& tensor) {
  constexpr size_t kLarge = 16 << 20;
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const bool plain = c10::impl::cow::is_cow_data_ptr(storage.data_ptr()) ||
                     storage.data_ptr().get_context() == storage.data();
  if (tensor.nbytes() < kLarge || tensor.nbytes() != storage.nbytes() || !plain) return tensor.clone();
  if (!storage.allocator())
    storage.set_allocator(c10::GetCPUAllocator());  // a loaded tensor has none to copy with
  return at::_lazy_clone(tensor);
}

// The code of a result runs on the CPU, so the devices that it shows to its caller are that too.
IValue withCpuDevices(const IValue& value, const TypePtr& type) {
  const auto isDevice = [](const TypePtr& part) { return part->kind() == c10::TypeKind::DeviceObjType; };
  if (value.isDevice()) return value.toDevice().is_meta() ? value : IValue(c10::Device(at::kCPU));
  if (std::ranges::none_of(type->containedTypes(), isDevice)) return value;
  if (value.isList()) {
    const c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, withCpuDevices(list.get(i), list.elementType()));
    return list;
  }
  if (!value.isGenericDict()) return value;
  const c10::impl::GenericDict dict = value.toGenericDict().copy();
  for (const auto& entry : dict) entry.setValue(withCpuDevices(entry.value(), dict.valueType()));
  return dict;
}

Module emptyModule(const c10::QualifiedName& name, const std::shared_ptr<Unit>& unit) {
  Module module(name, unit, true);
  module.register_attribute("training", c10::BoolType::get(), false);
  return module;
}

class Assembler {
 public:
  Assembler(Program& program, const AssembleOptions& options)
      : program_(program),
        options_(options),
        // A unit of its own is freed with the result, where Python's would keep the graphs forever.
        unit_(new Unit, [keep = sourceUnit_](Unit* unit) { delete unit; }) {}

  Module run() {
    for (const Method& method : program_.methods) findWholeModules(method);
    Module root = mirror(program_.source);
    if (options_.keepTree) keepAll(program_.source);
    for (const std::string& path : options_.extraAttributes) keepPath(program_.source, path);
    if (options_.keepConstants) keepConstants();
    std::vector<Graph*> graphs;
    for (Method& method : program_.methods) {
      const Module source = *findSubmodule(program_.source, method.owner);
      if (!method.owner.empty() && !keepChain(method.owner)) continue;  // a whole module has its own methods
      adopt(*method.graph, root);
      Module owner = mirror(source);
      if (!method.owner.empty()) takeOwner(*method.graph, method.owner, owner);
      // One instance can stand at several paths.
      if (method.kind != Method::Kind::Plain || !owner.find_method(method.name)) addMethod(owner, method);
      graphs.push_back(method.graph.get());
    }
    // A module with its whole tree is one that passes will read again.
    if (!options_.keepTree) outlineBranches(graphs, *unit_);
    return root;
  }

 private:
  // Submodules that are still called, or used as values, are copied whole with their own types.
  void findWholeModules(const Method& method) {
    if (isUsedAsValue(method.graph->inputs()[0])) {
      fail("method '", method.name,
           "' hands the root module to code that cannot be inlined, such as a function under "
           "@torch.jit.ignore");
    }
    for (Node* node : allNodes(*method.graph)) {
      if (node->kind() != prim::GetAttr) continue;
      const auto module = moduleAt(node->output(), program_.source);
      if (module && isUsedAsValue(node->output())) whole_.insert(module->_ivalue().get());
    }
  }

  // Keeps the submodules down to this one. Returns whether it is mirrored.
  bool keepChain(const std::string& path) {
    if (path.empty()) return true;
    const auto [owner, name] = *findAttribute(program_.source, path);
    return keepChain(parentPath(path)) && keep(owner, name) && isMirrored(owner, name);
  }

  void keepConstants() {
    forEachModule(program_.source, [&](const std::string& path, const Module& module) {
      for (size_t i = 0; i < module.type()->numConstants(); ++i) {
        const std::string& name = module.type()->getConstantName(i);
        const IValue value = module.type()->getConstant(i);
        if (name.starts_with('_') || value.isNone() || !keepChain(path) || mirror(module).hasattr(name))
          continue;
        mirror(module).type()->addConstant(name,
                                           program_.wasPorted ? withCpuDevices(value, value.type()) : value);
      }
    });
  }

  // Turns a graph that takes the root into one that takes the submodule at `path`, below which all that it
  // reads lies.
  static void takeOwner(Graph& graph, const std::string& path, const Module& owner) {
    std::unordered_map<Value*, std::string> paths{{graph.inputs()[0], ""}};
    std::vector<Node*> chain;
    for (Node* node : allNodes(graph)) {
      const auto parent = node->kind() == prim::GetAttr ? paths.find(node->input()) : paths.end();
      if (parent == paths.end() || parent->second == path) continue;
      paths.emplace(node->output(), joinPath(parent->second, node->s(attr::name)));
      chain.push_back(node);
    }
    for (Node* node : chain | std::views::reverse) replaceNode(node, graph.inputs()[0]);
    graph.inputs()[0]->setType(owner.type());
  }

  Module mirror(const Module& source) {
    const auto found = mirrors_.find(source._ivalue().get());
    if (found != mirrors_.end()) return found->second;
    return mirrors_[source._ivalue().get()] = emptyModule(*source.type()->name(), unit_);
  }

  bool isMirrored(const Module& owner, const std::string& name) const {
    const IValue value = owner.attr(name);
    return value.isModule() && !whole_.contains(&value.toObjectRef()) &&
           !program_.state.contains({owner._ivalue().get(), name});
  }

  // Returns the type that the attribute has in the result.
  TypePtr keep(const Module& owner, const std::string& name) {
    Module target = mirror(owner);
    if (const auto existing = target.type()->findAttribute(name)) return existing;
    if (isMirrored(owner, name)) {
      target.register_module(name, mirror(owner.attr(name).toModule()));
      return target.type()->getAttribute(name);
    }
    const Slot slot{owner._ivalue().get(), name};
    const auto replacement = options_.overrides.find(slot);
    IValue value = replacement == options_.overrides.end() ? owner.attr(name) : replacement->second;
    const bool isOpaque = value.isTensor() && value.toTensor().defined() && value.toTensor().is_mkldnn();
    if (isOpaque) value = value.toTensor().to_dense();
    if (!options_.shareTensors || program_.state.contains(slot) || value.isObject())
      value = copier_.copy(value);
    if (value.isModule()) {
      forEachModule(value.toModule(), [](const std::string&, Module module) {
        if (module.hasattr("training")) module.setattr("training", false);
      });
    }
    const size_t index = owner.type()->getAttributeSlot(name);
    const TypePtr type = owner.type()->getAttribute(index);
    keepSourceUnitFor(type);
    if (program_.wasPorted) value = withCpuDevices(value, type);
    target.register_attribute(name, type, value, owner.type()->is_parameter(index),
                              owner.type()->is_buffer(index));
    return type;
  }

  void keepAll(const Module& owner) {
    for (size_t i = 0; i < owner.type()->numAttributes(); ++i) {
      const std::string& name = owner.type()->getAttributeName(i);
      const bool isNew = !mirror(owner).type()->hasAttribute(name);
      keep(owner, name);
      if (isNew && isMirrored(owner, name)) keepAll(owner.attr(name).toModule());
    }
  }

  void keepPath(const Module& owner, const std::string& path) {
    const std::string name = owner.type()->hasAttribute(path) ? path : path.substr(0, path.find('.'));
    keep(owner, name);
    if (!isMirrored(owner, name)) return;
    const Module child = owner.attr(name).toModule();
    name == path ? keepAll(child) : keepPath(child, path.substr(name.size() + 1));
  }

  void adopt(Graph& graph, const Module& root) {
    std::unordered_map<Value*, Module> mirrored{{graph.inputs()[0], program_.source}};
    graph.inputs()[0]->setType(root.type());
    for (Node* node : allNodes(graph)) {
      const bool isAccess = node->kind() == prim::GetAttr || node->kind() == prim::SetAttr;
      const auto owner = isAccess ? mirrored.find(node->input(0)) : mirrored.end();
      if (owner != mirrored.end()) {
        const std::string& name = node->s(attr::name);
        const TypePtr type = keep(owner->second, name);
        if (node->kind() == prim::GetAttr && isMirrored(owner->second, name)) {
          mirrored.emplace(node->output()->setType(type), owner->second.attr(name).toModule());
        }
        continue;
      }
      for (Value* output : node->outputs()) keepSourceUnitFor(output->type());
      if (node->kind() == prim::Constant && isTensor(node->output()) && !options_.shareTensors)
        ownConstant(node);
    }
  }

  // The copy of a view holds only its own elements, so a slice does not keep a whole weight alive.
  void ownConstant(Node* constant) {
    const at::Tensor tensor = constant->t(attr::value);
    if (!tensor.has_storage() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
    auto& [original, copy] = constants_[tensor.unsafeGetTensorImpl()];
    if (!copy.defined()) {
      original = tensor;
      copy = copyOnWriteIfLarge(tensor);
    }
    constant->t_(attr::value, copy);
  }

  void keepSourceUnitFor(const TypePtr& type) {
    if (isScriptClass(type)) *sourceUnit_ = program_.source._ivalue()->compilation_unit();
  }

  Program& program_;
  const AssembleOptions& options_;
  std::shared_ptr<std::shared_ptr<Unit>> sourceUnit_ = std::make_shared<std::shared_ptr<Unit>>();
  std::shared_ptr<Unit> unit_;
  ValueCopier copier_;
  std::unordered_set<const c10::ivalue::Object*> whole_;
  std::unordered_map<const c10::ivalue::Object*, Module> mirrors_;
  std::unordered_map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> constants_;
};

}  // namespace

Module assemble(Program& program, const AssembleOptions& options) {
  return Assembler(program, options).run();
}

Module newModule(const Module& owner, const std::string& typeName) {
  return emptyModule("__torch__.jitquant." + typeName, owner._ivalue()->compilation_unit());
}

}  // namespace jitquant
