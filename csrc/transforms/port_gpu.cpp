#include "ir/builder.h"
#include "ir/marks.h"
#include "transforms/porting.h"

namespace jitquant {
namespace {

constexpr int kFusedConvGeneration = 2;

bool isGpu(const c10::Device& device) {
  return !device.is_cpu() && !device.is_meta();
}

bool isDevice(const Value* value) {
  return value->type()->kind() == c10::TypeKind::DeviceObjType;
}

bool pointAtCpu(Node* node) {
  if (isAnyOf(node, {"aten::cuda", "aten::pin_memory", "aten::_pin_memory"})) {
    replaceNode(node, node->input(0));
    return true;
  }
  if (node->kind() != prim::Constant || !isDevice(node->output()) ||
      !isGpu(torch::jit::toIValue(node->output())->toDevice()))
    return false;
  node->s_(attr::value, "cpu");
  return true;
}

bool holdsGpuDevice(const IValue& value) {
  bool found = false;
  if (value.isModule()) return false;  // its attributes are asked one by one
  value.visit([&](const IValue& part) {
    found |= part.isDevice() && isGpu(part.toDevice());
    return part.isModule() || part.isCustomClass() || part.isPyObject();
  });
  return found;
}

// In an attribute, or in a constant that freezing made of one.
bool storesGpuDevice(const Program& program) {
  bool found = false;
  forEachSlot(program.source, [&](const std::string&, const Module&, const Slot&, const IValue& value) {
    found |= holdsGpuDevice(value);
  });
  for (const Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      found |= node->kind() == prim::Constant && node->hasAttribute(attr::value) &&
               node->kindOf(attr::value) == torch::jit::AttributeKind::ival &&
               holdsGpuDevice(node->ival(attr::value));
    }
  }
  return found;
}

void replaceByDevice(Value* value, const c10::Device& device) {
  value->replaceAllUsesWith(Builder::before(value->node()).constant(device));
}

// A device that is read from an attribute, or taken out of a list, dict, tuple or object.
void pointReadsAtCpu(Node* node, const Module& root) {
  if (!isAnyOf(node, {"prim::GetAttr", "aten::__getitem__", "aten::get", "prim::ListUnpack",
                      "prim::TupleIndex", "prim::TupleUnpack"}))
    return;
  for (Value* output : node->outputs()) {
    const auto stored = storedValue(output, root);
    if (stored ? stored->isDevice() && isGpu(stored->toDevice()) : isDevice(output))
      replaceByDevice(output, at::kCPU);
  }
}

// torch.device(name) and torch.device(kind, index). Returns whether it named a GPU.
bool portDeviceCall(Node* node, Program& program) {
  const auto name = storedValue(node->input(0), program.source);
  const bool namesGpu =
      name && name->isString() && !name->toStringRef().starts_with("cpu") && name->toStringRef() != "meta";
  if (namesGpu) {
    replaceByDevice(node->output(), at::kCPU);
  } else if (node->inputs().size() == 2) {
    // A CPU needs no index, and only torch's optimizer can evaluate this form: the interpreter asserts.
    replaceNode(node, Builder::before(node).call("aten::device", {node->input(0)}, node->output()->type()));
    program.wasPorted = true;
  }
  return namesGpu;
}

// Only a GPU's driver can pin memory.
bool stopPinning(Node* node, const Module& root) {
  Value* flag = node->kind().is_aten() ? argument(node, "pin_memory") : nullptr;
  const auto stored = flag ? storedValue(flag, root) : std::nullopt;
  if (!flag || (stored && !(stored->isBool() && stored->toBool()))) return false;
  node->replaceInput(*node->schema().argumentIndexWithName("pin_memory"),
                     Builder::before(node).constant(false));
  return true;
}

bool unfuseConv(Node* node) {
  if (!isAnyOf(node, {"aten::cudnn_convolution_relu", "aten::cudnn_convolution_add_relu",
                      "aten::cudnn_convolution", "aten::miopen_convolution_relu",
                      "aten::miopen_convolution_add_relu", "aten::miopen_convolution"})) {
    return false;
  }
  Builder builder = Builder::before(node);
  const auto named = [&](const char* name) {
    return argument(node, name) ? argument(node, name) : builder.constant(IValue());
  };
  Value* result = builder.call(
      "aten::convolution", {node->input(0), node->input(1), named("bias"), named("stride"), named("padding"),
                            named("dilation"), false, std::vector<int64_t>{0}, named("groups")});
  markGeneration(result, kFusedConvGeneration);
  if (Value* addend = argument(node, "z")) {
    Value* alpha = argument(node, "alpha");
    result =
        markGeneration(builder.call("aten::add", {result, addend, alpha->mustBeNone() ? Operand(1) : alpha}),
                       kFusedConvGeneration);
  }
  replaceNode(node, functionalName(node).ends_with("relu") ? builder.call("aten::relu", {result}) : result);
  return true;
}

bool isReducedConstant(Node* node) {
  const bool isTensorConstant =
      node->kind() == prim::Constant && isTensor(node->output()) && node->hasAttribute(attr::value);
  return isTensorConstant && c10::isReducedFloatingType(node->t(attr::value).scalar_type());
}

// These casts act only on tensors of their device. Freezing has applied them to the weights if, and only
// if, those were on the GPU, and then the activations must follow.
bool portAutocast(Node* node, bool ranOnGpu) {
  if (!isAnyOf(node, {"aten::_autocast_to_reduced_precision", "aten::_autocast_to_full_precision"}) ||
      torch::jit::constant_as<bool>(argument(node, "cpu_enabled")) != false) {
    return false;
  }
  if (!ranOnGpu) {
    replaceNode(node, node->input(0));
    return false;
  }
  node->replaceInput(2, argument(node, "cuda_enabled"));
  if (Value* dtype = argument(node, "cuda_dtype")) node->replaceInput(4, dtype);
  return true;
}

}  // namespace

void moveToCpu(Program& program, Warnings& warnings) {
  const bool storesGpu = storesGpuDevice(program);
  bool moved = storesGpu;
  for (Method& method : program.methods) {
    const std::vector<Node*> nodes = allNodes(*method.graph);
    const bool hasReducedWeights = std::ranges::any_of(nodes, isReducedConstant);
    for (Node* node : nodes) {
      if (storesGpu) pointReadsAtCpu(node, program.source);
      if (is(node, "aten::device")) {
        moved |= portDeviceCall(node, program);
      } else if (functionalName(node).starts_with("aten::_autocast_")) {
        moved |= portAutocast(node, hasReducedWeights);
      } else {
        moved |= pointAtCpu(node) || stopPinning(node, program.source) || unfuseConv(node);
      }
    }
  }
  program.wasPorted |= moved;
  if (moved)
    warnings.emplace_back(
        "the module names a GPU device or pins memory for one; int8 kernels run on the CPU, so the result "
        "uses the CPU there");
}

}  // namespace jitquant
