#include "ondevice/hoist.h"

#include "analysis/static_values.h"
#include "ir/marks.h"

namespace jitquant {
namespace {

// What an attribute holds until the device has quantized.
IValue blank(const TypePtr& type) {
  if (*type == *c10::TensorType::get()) return at::empty({0});
  if (*type == *c10::FloatType::get()) return 0.0;
  if (*type == *c10::IntType::get()) return 0;
  return *type == *c10::BoolType::get() ? IValue(false) : IValue();
}

class Hoister {
 public:
  Hoister(const Program& program, Builder& once, Module& bookkeeping, const std::string& name)
      : method_(program.methods[0]), statics_(program), once_(once), bookkeeping_(bookkeeping), name_(name) {}

  void run() {
    const auto nodes = allNodes(*method_.graph);
    const auto isStatic = [&](Node* node) {
      return !node->outputs().empty() && statics_.isStatic(node->output(0));
    };
    std::vector<Node*> staticNodes;
    std::vector<Use> uses;
    for (Node* node : nodes) {
      if (!isStatic(node)) continue;
      staticNodes.push_back(node);
      for (Value* output : node->outputs()) {
        if (!statics_.isDeferred(output)) continue;
        std::ranges::copy_if(output->uses(), std::back_inserter(uses),
                             [&](const Use& use) { return !isStatic(use.user); });
      }
    }
    for (const Use& use : uses) use.user->replaceInput(use.offset, read(use));
    for (Node* node : staticNodes | std::views::reverse) removeIfUnused(node);
  }

 private:
  Value* read(const Use& use) {
    Value* value = use.user->input(use.offset);
    const bool optional = blank(value->type()).isNone();
    std::string& attribute = attributes_[*statics_.identity(value)];
    if (attribute.empty()) {
      attribute = c10::str(method_.name, "_", attributes_.size());
      bookkeeping_.register_attribute(
          attribute, optional ? TypePtr(c10::OptionalType::create(value->type())) : value->type(),
          blank(value->type()));
      Value* result = compute(value);
      once_.setAttr(once_.readPath(name_), attribute,
                    isTensor(result) ? once_.call("aten::detach", {result}) : result);
    }
    Builder builder = Builder::before(use.user);
    Value* stored = builder.readPath(joinPath(name_, attribute));
    return optional ? builder.call("prim::unchecked_cast", {stored}, value->type()) : stored;
  }

  Value* compute(Value* value) {
    if (value->node()->kind() == prim::Param) return once_.readPath("");
    Node*& copy = copies_[*statics_.identity(value->node()->output(0))];
    if (!copy) {
      std::unordered_map<Value*, Value*> inputs;
      for (Value* input : value->node()->inputs()) inputs[input] = compute(input);
      copy = once_.insert(once_.readPath("")->owningGraph()->createClone(
          value->node(), [&](Value* input) { return inputs.at(input); }));
    }
    return copy->output(value->offset());
  }

  const Method& method_;
  StaticValues statics_;
  Builder& once_;
  Module& bookkeeping_;
  const std::string& name_;
  std::unordered_map<size_t, std::string> attributes_;
  std::unordered_map<size_t, Node*> copies_;
};

}  // namespace

void hoistDeferred(const Program& program, Builder& once, Module& bookkeeping, const std::string& name) {
  for (Node* node : allNodes(*program.methods[0].graph)) {
    if (packingVariant(node)) markDeferred(node->output(0));
  }
  Hoister(program, once, bookkeeping, name).run();
}

}  // namespace jitquant
