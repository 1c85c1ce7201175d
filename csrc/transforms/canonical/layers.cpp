#include "ir/builder.h"
#include "ops/conv.h"
#include "ops/table.h"
#include "transforms/canonical/canonicalize.h"

namespace jitquant {
namespace {

std::optional<at::Tensor> staticMatrix(Value* value, StaticValues& statics) {
  const auto tensor = statics.tensor(value);
  const bool fits =
      tensor && tensor->dim() == 2 && tensor->scalar_type() == at::kFloat && tensor->layout() == at::kStrided;
  return fits ? tensor : std::nullopt;
}

bool isBias(Value* value, int64_t channels, StaticValues& statics) {
  const auto tensor = statics.tensor(value);
  return tensor && tensor->scalar_type() == at::kFloat && tensor->dim() == 1 && tensor->size(0) == channels;
}

// Takes in the `+ bias` that follows a product.
void absorbBias(Node* linear, int64_t channels, StaticValues& statics) {
  Node* add = soleUser(linear->output());
  if (!add || !opOf(add) || opOf(add)->schema != "aten::add.Tensor" || statics.number(add->input(2)) != 1)
    return;
  const bool biasFirst = add->input(1) == linear->output();
  Value* bias = add->input(biasFirst ? 0 : 1);
  if (!isBias(bias, channels, statics) || add->owningBlock() != linear->owningBlock()) return;
  linear->replaceInput(2, Builder::before(linear).reuse(bias));
  add->output()->replaceAllUsesWith(linear->output());
  add->removeAllInputs();
}

void rewriteProduct(Node* node, StaticValues& statics) {
  const auto weight = staticMatrix(node->input(1), statics);
  if (!weight || statics.isStatic(node->input(0))) return;
  Builder builder = Builder::before(node);
  Value* result =
      builder.call("aten::linear", {node->input(0), builder.call("aten::t", {node->input(1)}), IValue()});
  node->output()->replaceAllUsesWith(result);
  absorbBias(result->node(), weight->size(1), statics);
}

// weight @ x is the transpose of a linear layer's output. A vector is its own transpose.
constexpr const char* kLeftProduct = R"(
def f(weight: Tensor, x: Tensor) -> Tensor:
    rows = -min(x.dim(), 2)
    return torch.linear(x.transpose(rows, -1), weight).transpose(rows, -1).contiguous()
)";

void rewriteLeftProduct(Node* node, StaticValues& statics) {
  if (!staticMatrix(node->input(0), statics) || statics.isStatic(node->input(1))) return;
  node->output()->replaceAllUsesWith(
      Builder::before(node).script(kLeftProduct, {node->input(0), node->input(1)}));
}

void rewriteLeftAddmm(Node* node, StaticValues& statics) {
  const auto beta = statics.number(node->input(3));
  if (!staticMatrix(node->input(1), statics) || statics.isStatic(node->input(2)) || !beta) return;
  Builder builder = Builder::before(node);
  Value* result = builder.script(kLeftProduct, {node->input(1), node->input(2)});
  if (statics.number(node->input(4)) != 1) result = builder.call("aten::mul", {result, node->input(4)});
  if (*beta != 0) result = builder.call("aten::add", {result, node->input(0), node->input(3)});
  node->output()->replaceAllUsesWith(result);
}

void rewriteAddmm(Node* node, StaticValues& statics) {
  const auto weight = staticMatrix(node->input(2), statics);
  const auto beta = statics.number(node->input(3)), alpha = statics.number(node->input(4));
  if (!weight || !beta || !alpha || statics.isStatic(node->input(1))) return;
  Builder builder = Builder::before(node);
  const auto scaled = [&](Value* value, double factor) {
    return factor == 1 ? value : builder.call("aten::mul", {value, factor});
  };
  const bool hasBias = *beta != 0 && isBias(node->input(0), weight->size(1), statics);
  Value* result =
      builder.call("aten::linear", {node->input(1), scaled(builder.call("aten::t", {node->input(2)}), *alpha),
                                    hasBias ? Operand(scaled(node->input(0), *beta)) : Operand(IValue())});
  if (!hasBias && *beta != 0) result = builder.call("aten::add", {result, node->input(0), node->input(3)});
  node->output()->replaceAllUsesWith(result);
}

void spellOutWeights(Node* node, size_t index, StaticValues& statics) {
  const auto known = statics.get(node->input(index));
  if (!known || !known->isTensorList()) return;
  Builder builder = Builder::before(node);
  Node* source = node->input(index)->node();
  std::vector<Value*> elements;
  for (size_t i = 0; i < known->toListRef().size(); ++i) {
    elements.push_back(source->kind() == prim::ListConstruct
                           ? source->input(i)
                           : builder.call("aten::__getitem__", {source->output(node->input(index)->offset()),
                                                                static_cast<int64_t>(i)}));
  }
  node->replaceInput(index, builder.list(c10::TensorType::get(), elements));
}

// A list of one number stands for all spatial dimensions, which some kernels and ONNX do not know.
void spellOutGeometry(Node* node, int64_t dims, StaticValues& statics) {
  for (const char* name : {"kernel_size", "stride", "padding", "dilation", "output_padding"}) {
    const auto index = node->schema().argumentIndexWithName(name);
    const auto list =
        index && !statics.isLate(node->input(*index)) ? statics.ints(node->input(*index)) : std::nullopt;
    if (list && list->size() == 1 && dims > 1)
      node->replaceInput(*index, Builder::before(node).constant(std::vector(dims, list->front())));
  }
}

}  // namespace

void unifyLayers(Graph& graph, StaticValues& statics) {
  std::vector<Node*> absorbed;
  for (Node* node : allNodes(graph)) {
    if (isAnyOf(node, {"aten::add", "aten::add_"}) && node->inputs().empty()) {
      absorbed.push_back(node);
    } else if (isAnyOf(node, {"aten::matmul", "aten::mm", "aten::linalg_matmul"}) &&
               node->inputs().size() == 2) {
      rewriteProduct(node, statics);
      rewriteLeftProduct(node, statics);
    } else if (is(node, "aten::addmm") && node->inputs().size() == 5) {
      rewriteAddmm(node, statics);
      rewriteLeftAddmm(node, statics);
    } else if (const Op* op = opOf(node); op && op->family == Family::Recurrent) {
      spellOutWeights(node, op->weights[0], statics);
    } else if (op && op->family == Family::Pool) {
      spellOutGeometry(node, op->spatialDims, statics);
    } else if (const auto conv = convOf(node, statics)) {
      spellOutGeometry(node, conv->dims, statics);
    }
  }
  for (Node* node : absorbed) node->destroy();
}

}  // namespace jitquant
