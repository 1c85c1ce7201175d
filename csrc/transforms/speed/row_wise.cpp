#include "transforms/speed/row_wise.h"

#include "ir/builder.h"
#include "ops/guards.h"
#include "ops/shape_rules.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

// A number or a vector broadcasts to every row alike.
bool isSameForEachRow(Value* operand, Shapes& shapes) {
  if (!c10::TensorType::get()->isSubtypeOf(*operand->type()) || isNone(operand, shapes.statics)) return true;
  const auto constant = shapes.statics.tensor(operand);
  const auto rank = constant ? constant->dim() : shapes.rankOf(operand);
  return rank && *rank <= 1;
}

bool isElementwise(Node* node) {
  return hasTrait(node, Trait::Activation) || hasTrait(node, Trait::Pointwise) || broadcasts(node) ||
         std::ranges::count(node->getOperator().getTags(), at::Tag::pointwise) > 0;
}

bool isConversion(Node* node) {
  return isAnyOf(node, {"aten::to", "aten::type_as", "aten::contiguous", "aten::detach"});
}

// A channels-last format needs a certain rank.
bool takesAnyRank(Node* node, Shapes& shapes) {
  Value* format = argument(node, "memory_format");
  return isNone(format, shapes.statics) ||
         shapes.statics.number(format) == static_cast<double>(c10::MemoryFormat::Contiguous);
}

bool worksAlongLastDim(Node* node, Shapes& shapes) {
  const bool reduces = isAnyOf(node, {"aten::mean", "aten::sum", "aten::var", "aten::std", "aten::amax",
                                      "aten::amin", "aten::norm", "aten::linalg_vector_norm"});
  if (!reduces && !isAnyOf(node, {"aten::softmax", "aten::log_softmax", "aten::glu", "aten::slice",
                                  "aten::narrow", "aten::chunk", "aten::split", "aten::split_with_sizes"}))
    return false;
  Value* keepsDim = argument(node, "keepdim");
  if (reduces && !(keepsDim && torch::jit::constant_as<bool>(keepsDim) == true)) return false;
  const auto dims = wholeNumbers(argument(node, "dim"), shapes);
  return dims && dims->size() == 1 &&
         (dims->front() == -1 || dims->front() + 1 == shapes.rankOf(node->input(0)));
}

}  // namespace

std::vector<Use> rowUses(Node* node, Shapes& shapes) {
  if (plainOpName(node).empty() || node->inputs().empty() || node->outputs().size() != 1 ||
      node->isNondeterministic() || !takesAnyRank(node, shapes))
    return {};
  std::vector<Use> uses;
  if (isElementwise(node) && isTensor(node->output())) {
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      if (!isSameForEachRow(node->input(i), shapes)) uses.emplace_back(node, i);
    }
  } else if (is(node, "aten::expand_as")) {
    if (isSameForEachRow(node->input(0), shapes)) uses.emplace_back(node, 1);
  } else if (is(node, "aten::linear")) {
    if (shapes.rankOf(node->input(1)) == 2 && isSameForEachRow(node->input(2), shapes))
      uses.emplace_back(node, 0);
  } else if (isAnyOf(node, {"aten::layer_norm", "aten::rms_norm"})) {
    if (const auto sizes = shapes.statics.ints(node->input(1)); sizes && sizes->size() == 1)
      uses.emplace_back(node, 0);
  } else if (isConversion(node) || worksAlongLastDim(node, shapes)) {
    uses.emplace_back(node, 0);
  }
  const auto readsTensor = [](const Use& use) { return isTensor(valueOf(use)); };
  return std::ranges::all_of(uses, readsTensor) ? uses : std::vector<Use>();
}

void countDimFromEnd(Node* node) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  const auto index = schema ? schema->argumentIndexWithName("dim") : std::nullopt;
  if (!index) return;
  const bool isList = !c10::IntType::get()->isSubtypeOf(*schema->arguments()[*index].type());
  node->replaceInput(*index, Builder::before(node).constant(isList ? IValue(std::vector<int64_t>{-1}) : -1));
}

}  // namespace jitquant
