#include "transforms/branches.h"

#include "ops/activation.h"
#include "ops/table.h"

namespace jitquant {
namespace {

struct Copy {
  Node* layer;
  Node* last;  // the activation, if there is one
};

Copy copyInto(Block* arm, Node* node, Node* activation) {
  Builder builder = Builder::atEnd(arm);
  const auto clone = [&](Node* original, const std::function<Value*(Value*)>& inputs) {
    return builder.insert(arm->owningGraph()->createClone(original, inputs));
  };
  // Q/DQ goes into the lists that a layer reads, so each copy needs its own.
  Node* layer = makeFunctional(clone(node, [&](Value* input) {
    return input->node()->kind() == prim::ListConstruct && soleUser(input)
               ? clone(input->node(), std::identity())->output()
               : input;
  }));
  if (!activation) return {layer, layer};
  return {layer, clone(activation, [&](Value* input) {
            return input == node->output() ? layer->output() : builder.reuse(input);
          })};
}

}  // namespace

Node* branchOn(Value* condition, Layer& layer, StaticValues& statics,
               const std::function<void(Builder&, Value*, Value*)>& compare) {
  Node* node = layer.node;
  Node* activation = fusedActivation(node, statics);
  Node* branch = Builder::before(node).node("prim::If", {condition}, {});
  Block* int8Arm = branch->addBlock();
  Block* floatArm = branch->addBlock();
  const Copy rounded = copyInto(int8Arm, node, activation), exact = copyInto(floatArm, node, activation);
  if (compare) {
    Value* reference = copyInto(int8Arm, node, activation).last->output(0);
    Builder builder = Builder::atEnd(int8Arm);
    compare(builder, reference, rounded.last->output(0));
  }
  for (Value* output : (activation ? activation : node)->outputs()) {
    if (!output->hasUses()) continue;
    int8Arm->registerOutput(rounded.last->output(output->offset()));
    floatArm->registerOutput(exact.last->output(output->offset()));
    output->replaceAllUsesWith(branch->addOutput()->setType(output->type()));
  }
  if (activation) activation->destroy();
  node->destroy();
  layer.node = rounded.layer;
  return exact.layer;
}

}  // namespace jitquant
