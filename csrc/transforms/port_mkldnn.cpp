#include "analysis/aliasing.h"
#include "ir/builder.h"
#include "ir/marks.h"
#include "transforms/porting.h"

namespace jitquant {
namespace {

constexpr int kMkldnnGeneration = 2;

bool namesMkldnn(const Node* node) {
  const std::string_view kind = node->kind().toQualString();
  return kind.find("mkldnn") != kind.npos || kind.find("MKLDNN") != kind.npos;
}

class MkldnnPorter {
 public:
  explicit MkldnnPorter(Program& program) : program_(program) {}

  void run(Graph& graph) {
    const std::vector<Node*> nodes = allNodes(graph);
    const auto makesOpaque = [&](Node* node) { return namesMkldnn(node) && !is(node, "prim::is_mkldnn"); };
    if (std::ranges::none_of(nodes, makesOpaque)) return;
    program_.wasPorted = true;
    const Aliasing aliasing(graph);
    const bool hasSparse = std::ranges::any_of(
        nodes, [](Node* node) { return functionalName(node).find("sparse") != std::string::npos; });
    for (Node* node : nodes) {
      Builder builder = Builder::before(node);
      if (Value* dense = denseWeight(builder, node)) {
        replaceNode(node, dense);
      } else if (is(node, "aten::to_mkldnn") || (is(node, "aten::to_dense") && !hasSparse)) {
        replaceNode(node, convertLayout(builder, node, aliasing));
      } else if (is(node, "prim::BroadcastMKLDNNTensors")) {
        dropBroadcast(node);
      } else if (namesMkldnn(node)) {
        replaceNode(node, markGeneration(plainOp(builder, node), kMkldnnGeneration));
      }
    }
  }

 private:
  Value* denseWeight(Builder& builder, Node* node) {
    IValue value;
    if (is(node, "prim::ConstantMKLDNNTensor")) value = node->t(attr::value);
    if (node->kind() == prim::GetAttr)
      value = storedValue(node->output(), program_.source).value_or(IValue());
    if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_mkldnn()) return nullptr;
    at::Tensor& dense = dense_[value.unsafeToTensorImpl()];
    if (!dense.defined()) dense = value.toTensor().to_dense();
    return builder.constant(dense);
  }

  // Both conversions copy, which matters only if one side changes afterwards.
  static Value* convertLayout(Builder& builder, Node* node, const Aliasing& aliasing) {
    Value* value = node->input(0);
    const bool changes = aliasing.isWritten(node->output()) && is(node, "aten::to_mkldnn");
    if (changes || aliasing.isPinned(value)) value = builder.call("aten::clone", {value, IValue()});
    return node->input(1)->mustBeNone() ? value : builder.toDtype(value, node->input(1));
  }

  // The plain ops broadcast by themselves, unless they work in place.
  static void dropBroadcast(Node* node) {
    for (Value* output : node->outputs()) {
      for (const Use& use : std::vector(output->uses())) {
        if (use.offset == 0) makeFunctional(use.user);
      }
      output->replaceAllUsesWith(node->input(output->offset()));
    }
    node->destroy();
  }

  static Value* plainOp(Builder& builder, Node* node) {
    static const std::map<std::string, std::string> kSameArguments{
        {"aten::mkldnn_linear", "aten::linear"},
        {"aten::mkldnn_max_pool2d", "aten::max_pool2d"},
        {"aten::mkldnn_max_pool3d", "aten::max_pool3d"},
        {"aten::mkldnn_adaptive_avg_pool2d", "aten::adaptive_avg_pool2d"},
        {"aten::_mkldnn_reshape", "aten::reshape"},
        {"aten::_mkldnn_transpose", "aten::transpose"},
        {"prim::MKLDNNHardSwish", "aten::hardswish"},
        {"prim::MKLDNNHardSigmoid", "aten::hardsigmoid"},
        {"prim::MKLDNNScalarMul", "aten::mul"},
        {"prim::MKLDNNLayerNorm", "aten::layer_norm"},
    };
    const std::string name = functionalName(node);
    if (kSameArguments.contains(name))
      return builder.call(kSameArguments.at(name), {node->inputs().begin(), node->inputs().end()});
    if (name == "prim::is_mkldnn") return builder.constant(false);
    if (name == "prim::MKLDNNHardTanh" || name == "prim::MKLDNNClamp")
      return builder.call("aten::hardtanh", {node->input(0), node->f(attr::min_val), node->f(attr::max_val)});
    if (name.ends_with("::mkldnn_convolution")) {
      return builder.call("aten::convolution",
                          {node->input(0), node->input(1), node->input(2), argument(node, "stride"),
                           argument(node, "padding"), argument(node, "dilation"), false,
                           std::vector<int64_t>{0}, argument(node, "groups")});
    }
    fail(describePath(pathOf(node)), " uses ", name,
         ", which works on MKL-DNN tensors and has no plain form here; save the model before to_mkldnn or "
         "optimize_for_inference");
  }

  Program& program_;
  std::unordered_map<const void*, at::Tensor> dense_;
};

}  // namespace

void leaveMkldnn(Program& program) {
  MkldnnPorter porter(program);
  for (Method& method : program.methods) porter.run(*method.graph);
}

}  // namespace jitquant
