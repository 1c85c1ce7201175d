#include "ir/builder.h"
#include "ir/marks.h"
#include "transforms/porting.h"

namespace jitquant {
namespace {

constexpr int kFusedConvGeneration = 2;

bool pointAtCpu(Node* node) {
  if (isAnyOf(node, {"aten::cuda", "aten::pin_memory"})) {
    replaceNode(node, node->input(0));
    return true;
  }
  if (node->kind() != prim::Constant || node->output()->type()->kind() != c10::TypeKind::DeviceObjType)
    return false;
  const c10::Device device = torch::jit::toIValue(node->output())->toDevice();
  if (device.is_cpu() || device.is_meta()) return false;
  node->s_(attr::value, "cpu");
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
  bool moved = false;
  for (Method& method : program.methods) {
    const std::vector<Node*> nodes = allNodes(*method.graph);
    const bool hasReducedWeights = std::ranges::any_of(nodes, isReducedConstant);
    for (Node* node : nodes) {
      const bool isAutocast = functionalName(node).starts_with("aten::_autocast_");
      moved |= isAutocast ? portAutocast(node, hasReducedWeights) : pointAtCpu(node) || unfuseConv(node);
    }
  }
  program.wasPorted |= moved;
  if (moved)
    warnings.emplace_back(
        "the module's code names a GPU device; int8 kernels run on the CPU, so the result uses the CPU "
        "there");
}

}  // namespace jitquant
