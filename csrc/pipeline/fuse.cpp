// fuse_conv_bn_jit. The folded weights stay attributes of their submodule, so that qconfigs still find them.
#include <jitquant/jitquant.h>

#include "analysis/state.h"
#include "ir/assemble.h"
#include "ir/builder.h"
#include "ops/table.h"
#include "pipeline/interface.h"
#include "transforms/canonical/canonicalize.h"
#include "transforms/flatten.h"
#include "transforms/fold.h"

namespace jitquant {
namespace {

struct Folded {
  Use use;
  std::string owner;
  at::Tensor value;
  std::string self;  // the path of the module whose method has the use
};

std::vector<Folded> computedConvOperands(Program& program) {
  StaticValues statics(program);
  std::vector<Folded> operands;
  for (Method& method : program.methods) {
    foldBatchNorm(*method.graph, statics);
    removeDeadCode(*method.graph);
    for (Node* node : allNodes(*method.graph)) {
      if (const Op* op = opOf(node); !op || op->family != Family::Conv) continue;
      for (size_t input : {1, 2}) {
        const auto value = node->input(input)->node()->inputs().size() > 1
                               ? statics.tensor(node->input(input))
                               : std::nullopt;
        if (value) operands.push_back({{node, input}, ownerPathOf(node->input(1)), *value, method.owner});
      }
    }
  }
  return operands;
}

std::set<Slot> slotsRead(const Program& program, const Module& result) {
  std::set<Slot> slots;
  for (const Method& method : program.methods) {
    const Module root = *findSubmodule(result, method.owner);
    for (Node* node : allNodes(*method.graph)) {
      if (const auto slot = node->kind() == prim::GetAttr ? slotOf(node, root) : std::nullopt)
        slots.insert(*slot);
    }
  }
  return slots;
}

}  // namespace

Module fuseConvBatchNorm(const Module& module, Warnings& warnings) {
  Program program(module, callableSubmodules(module, {}));
  flatten(program, warnings);
  const std::vector<Folded> operands = computedConvOperands(program);
  // With stand-ins for the operands, what is still read shows which attributes can be written over.
  for (const Folded& operand : operands)
    operand.use.user->replaceInput(operand.use.offset,
                                   Builder::before(operand.use.user).constant(at::empty({0})));
  for (Method& method : program.methods) removeDeadCode(*method.graph);

  const Module result = assemble(program, {.keepTree = true});
  std::set<Slot> taken = slotsRead(program, result);
  for (const auto& [use, ownerPath, value, self] : operands) {
    const bool isBelow = self.empty() || ownerPath.starts_with(self + ".");
    const std::string path = isBelow && findSubmodule(result, ownerPath) ? ownerPath : self;
    Module owner = *findSubmodule(result, path);
    std::string name = use.offset == 1 ? "weight" : "bias";
    const auto isFree = [&] {
      const TypePtr type = owner.type()->findAttribute(name);
      return (!type || c10::TensorType::get()->isSubtypeOf(*type)) && !owner.type()->hasConstant(name) &&
             taken.emplace(owner._ivalue().get(), name).second;
    };
    while (!isFree()) name = "fused_" + name;
    if (owner.hasattr(name)) {
      owner.setattr(name, value);
    } else {
      owner.register_parameter(name, value, /*is_buffer=*/false);
    }
    Builder builder = Builder::before(use.user);
    Value* read = builder.readPath(joinPath(path, name).substr(self.empty() ? 0 : self.size() + 1));
    use.user->replaceInput(
        use.offset, use.offset == 1 && !isTensor(read) ? builder.call("prim::unchecked_cast", {read}) : read);
  }
  for (Method& method : program.methods) removeDeadCode(*method.graph);
  return result;
}

}  // namespace jitquant
