#include "compat/insert.h"

#include "compat/bags.h"
#include "compat/fusible_form.h"
#include "compat/replacements.h"
#include "ir/copy.h"
#include "ops/table.h"

namespace jitquant {
namespace {

using Kind = Replacement::Kind;

// A prepared module has no observers if it has nothing to observe, so only such a layer tells them apart.
void requirePrepared(const Module& module, const std::vector<ObservedClass>& classes, QuantType type) {
  bool hasLayer = false;
  for (const ObservedClass& owner : classes) {
    for (const ObservedMethod& method : owner.methods) {
      if (!method.sites.empty()) return;
      hasLayer |= std::ranges::any_of(allNodes(*method.method.graph), [&](Node* node) {
        const Op* op = opOf(node);
        return op &&
               (op->family == Family::Linear || (op->family == Family::Conv && type == QuantType::Static));
      });
    }
  }
  // Torch's prepare steps clone the module, which mangles the name of its class.
  const bool isClone = module.type()->name()->qualifiedName().find("___torch_mangle_") != std::string::npos;
  if (hasLayer || !isClone) {
    fail("method '", classes[0].methods[0].method.name, "' of the root module (",
         module.type()->name()->name(),
         ") reaches no observer: the module was not prepared, or is converted already; call prepare_jit or "
         "prepare_dynamic_jit first");
  }
}

class SiteRewriter {
 public:
  SiteRewriter(const ObservedClass& owner, const Site& site, const Replacement& replacement)
      : owner_(owner), call_(site.call), replacement_(replacement), builder_(Builder::before(site.call)) {}

  void run() {
    Value* observed = call_->input(1);
    if (replacement_.kind == Kind::Table) {
      for (const Use& use : std::vector(call_->output()->uses()))
        replaceBag(use, observed, replacement_.spec.tableBits);
    }
    call_->output()->replaceAllUsesWith(standIn(observed));
    Node* read = call_->input(0)->node();
    call_->destroy();
    removeIfUnused(read);
  }

 private:
  Value* standIn(Value* observed) {
    if (replacement_.kind == Kind::Float16)
      return builder_.call("aten::_saturate_weight_to_fp16", {observed});
    if (replacement_.kind != Kind::Pair && replacement_.kind != Kind::Triple) return observed;
    const ObserverSpec& spec = replacement_.spec;
    const auto dtype = [&] { return store("_scalar_type_", [&](size_t) { return IValue(spec.dtype); }); };
    if (replacement_.kind == Kind::Triple)
      return insertTriple(builder_, observed, builder_.constant(true), dtype());

    const auto& all = replacement_.qparams;
    QParamValues qparams;
    qparams.scale = store(
        "_scale_", [&](size_t i) { return spec.axis ? IValue(all[i].scale) : all[i].scale.item<double>(); });
    qparams.zeroPoint = store("_zero_point_", [&](size_t i) {
      return spec.axis ? IValue(all[i].zeroPoint) : all[i].zeroPoint.item<int64_t>();
    });
    if (spec.axis) qparams.axis = store("_axis_", [&](size_t) { return IValue(*spec.axis); });
    qparams.dtype = dtype();
    return insertPair(builder_, observed, qparams);
  }

  // Adds an attribute to the class, gives each instance its own value, and reads it.
  Value* store(const char* suffix, const std::function<IValue(size_t)>& valueIn) {
    const std::string stem = call_->input(1)->debugName() + suffix;
    size_t number = 0;
    while (owner_.type->hasAttribute(stem + std::to_string(number))) ++number;
    const std::string name = stem + std::to_string(number);
    const size_t slot = owner_.type->addAttribute(name, c10::unshapedType(valueIn(0).type()));
    for (size_t i = 0; i < owner_.instances.size(); ++i)
      owner_.instances[i].module._ivalue()->setSlot(slot, valueIn(i));
    return builder_.getAttr(call_->owningGraph()->inputs()[0], name);
  }

  const ObservedClass& owner_;
  Node* call_;
  const Replacement& replacement_;
  Builder builder_;
};

void removeObservers(const ObservedClass& owner) {
  std::set<std::string> unused;
  for (const ObservedMethod& method : owner.methods) {
    for (const Site& site : method.sites) unused.insert(site.observer);
  }
  for (const Method& method : methodsOf(*owner.type)) {
    for (Node* node : allNodes(*method.graph)) {
      if (node->kind() == prim::GetAttr) unused.erase(node->s(attr::name));
    }
  }
  for (const Instance& instance : owner.instances) {
    const size_t count = owner.type->numAttributes();
    if (count > 0) instance.module._ivalue()->setSlot(count - 1, slotValue(instance.module, count - 1));
  }
  for (size_t slot = owner.type->numAttributes(); slot-- > 0;) {
    const std::string name = owner.type->getAttributeName(slot);
    if (!unused.contains(name)) continue;
    for (const Instance& instance : owner.instances) instance.module._ivalue()->unsafeRemoveSlot(slot);
    owner.type->unsafeRemoveAttribute(name);
  }
}

}  // namespace

Method replaceObservers(Module& module, const std::string& method, QuantType type,
                        IfUncalibrated uncalibrated, Warnings& warnings) {
  if (module.hasattr("_jitquant")) {
    fail(
        "the root module was prepared by jitquant's own pipeline, which this pass does not take: use "
        "jitquant.convert_jit");
  }
  std::vector<ObservedClass> classes = findSites(module, method);
  requirePrepared(module, classes, type);
  std::map<const ObservedMethod*, std::vector<Replacement>> replacements;
  // Innermost first, so that an error names the layer and not the module around it.
  for (const ObservedClass& owner : classes | std::views::reverse) {
    for (const ObservedMethod& observed : owner.methods)
      replacements[&observed] = chooseReplacements(owner, observed, type, uncalibrated, warnings);
  }

  for (ObservedClass& owner : classes) {
    for (ObservedMethod& observed : owner.methods) {
      for (size_t i = 0; i < observed.sites.size(); ++i)
        SiteRewriter(owner, observed.sites[i], replacements[&observed][i]).run();
      observed.method.graph = overwriteMethod(*owner.type, observed.method.name, *observed.method.graph);
    }
    removeObservers(owner);
  }
  return classes[0].methods[0].method;
}

Module insertQuantDequant(const Module& module, const std::string& method, bool inplace, bool debug,
                          QuantType type, Warnings& warnings) {
  Module result = inplace ? module : cloneModule(module);
  const Method replaced = replaceObservers(result, method, type, IfUncalibrated::Pair, warnings);
  makeFusible(result, replaced, inlineAndFold(replaced.graph), type, debug, warnings);
  if (!inplace) return result;
  std::set<const c10::ClassType*> done;
  forEachModule(result, [&](const std::string&, const Module& part) {
    if (isObserverType(*part.type()) || !done.insert(part.type().get()).second) return;
    for (const auto* function : part.type()->methods()) recompileMethod(*part.type(), function->name());
  });
  return result;
}

}  // namespace jitquant
