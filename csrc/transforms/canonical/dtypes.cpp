#include "analysis/aliasing.h"
#include "ir/builder.h"
#include "ops/gradients.h"
#include "ops/table.h"
#include "ops/traits.h"
#include "transforms/canonical/canonicalize.h"

namespace jitquant {
namespace {

constexpr const char* kOptionalToFloat = R"(
def f(tensor: Optional[Tensor]) -> Optional[Tensor]:
    return None if tensor is None else tensor.float()
)";

constexpr const char* kListToFloat = R"(
def f(tensors: List[Tensor]) -> List[Tensor]:
    return [tensor.float() for tensor in tensors]
)";

bool isCast(const Node* node) {
  return isAnyOf(node, {"aten::to", "aten::type_as"});
}

bool isMatrixProduct(Node* node) {
  return is(node, "aten::addmm") ? node->inputs().size() == 5
                                 : isAnyOf(node, {"aten::matmul", "aten::mm", "aten::linalg_matmul"}) &&
                                       node->inputs().size() == 2;
}

bool holdsIndices(Node* node, size_t input) {
  const std::string& name = node->schema().arguments()[input].name();
  return name == "indices" || name == "offsets" || name == "batch_sizes";
}

class Widener {
 public:
  Widener(Graph& graph, StaticValues& statics)
      : statics_(statics), aliasing_(graph), differentiated_(differentiatedNodes(graph, aliasing_)) {}

  bool run(Graph& graph) {
    for (Node* node : allNodes(graph)) {
      if (differentiated_.contains(node) || node->outputs().empty() || statics_.isStatic(node->output(0)))
        continue;
      if (hasRule(node, Rule::Weighted) || isMatrixProduct(node)) {
        widenLayer(node);
      } else if (!narrowed_.empty()) {
        sinkCast(node);
      }
    }
    return !narrowed_.empty();
  }

 private:
  struct Narrowed {
    Value* wide;
    Value* dtype;
  };

  // Null if the value is no such cast, or may be changed in place.
  const Narrowed* narrowed(Value* value) const {
    const auto found = narrowed_.find(value);
    return found == narrowed_.end() || pinned_.contains(value) ? nullptr : &found->second;
  }

  // The stored tensor behind `weight.to(x.dtype)`, transposed if the cast is.
  Value* uncast(Value* value) {
    Node* node = value->node();
    if (statics_.isStatic(value) || node->inputs().empty()) return value;
    if (!isCast(node) && !isAnyOf(node, {"prim::unchecked_cast", "aten::t"})) return value;
    Value* stored = uncast(node->input(0));
    if (!statics_.isStatic(stored) || aliasing_.isWritten(value)) return value;
    return is(node, "aten::t") ? Builder::before(node).call("aten::t", {stored}) : stored;
  }

  // The dtype that the layer computes in, if that may be other than float32.
  Value* narrowDtype(Builder& builder, Node* node) {
    std::vector<Value*> weights = node->inputs().slice(is(node, "aten::addmm") ? 1 : 0).vec();
    if (const Op* op = opOf(node)) weights = {node->input(op->weights[0])};
    for (Value* weight : weights) {
      Value* stored = uncast(weight);
      auto known = statics_.get(stored);
      if (known && known->isList() && !known->toListRef().empty()) known = IValue(known->toListRef()[0]);
      if (!known || !known->isTensor() || !known->toTensor().is_floating_point()) continue;
      if (!opOf(node) && known->toTensor().dim() != 2) continue;
      if (stored == weight)
        return known->toTensor().scalar_type() == at::kFloat
                   ? nullptr
                   : builder.constant(known->toTensor().scalar_type());
      if (opOf(node) && opOf(node)->inputs.empty()) return nullptr;
      Value* activation = opOf(node) ? node->input(0) : weights[weight == weights[0] ? 1 : 0];
      return narrowed(activation) ? narrowed(activation)->dtype
                                  : builder.call("prim::dtype", {activation}, c10::IntType::get());
    }
    return nullptr;
  }

  Value* widen(Builder& builder, Value* value) {
    if (const Narrowed* cast = narrowed(value)) return cast->wide;
    value = uncast(value);
    const TypePtr& type = value->type();
    if (isTensor(value) || statics_.tensor(value)) return builder.toDtype(builder.unwrap(value), at::kFloat);
    if (*type == *c10::OptionalType::ofTensor()) return builder.script(kOptionalToFloat, {value});
    if (!type->isSubtypeOf(*c10::ListType::ofTensors())) return value;
    std::vector<Value*> elements;
    if (value->node()->kind() == prim::ListConstruct && !aliasing_.isWritten(value)) {
      elements = value->node()->inputs().vec();
    } else if (const auto known = statics_.get(value)) {
      for (int64_t i = 0; i < std::ssize(known->toListRef()); ++i)
        elements.push_back(builder.call("aten::__getitem__", {value, i}));
    } else {
      return builder.script(kListToFloat, {value});
    }
    for (Value*& element : elements) element = widen(builder, element);
    return builder.list(c10::TensorType::get(), elements);
  }

  void narrow(Builder& builder, Value* old, Value* wide, Value* dtype) {
    Value* result = interpose(old, [&] { return builder.toDtype(wide, dtype); });
    narrowed_[result] = {wide, dtype};
    if (aliasing_.isPinned(old)) pinned_.insert(result);
  }

  void widenLayer(Node* node) {
    Builder before = Builder::before(node);
    Value* dtype = narrowDtype(before, node);
    if (!dtype) return;
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      if (!holdsIndices(node, i)) node->replaceInput(i, widen(before, node->input(i)));
    }
    Builder after = Builder::after(node);
    for (Value* output : hasFamily(node, Family::Bag) ? node->outputs().slice(0, 1) : node->outputs())
      narrow(after, output, output, dtype);
  }

  bool isSameDtype(Value* a, Value* b) {
    return a == b || (statics_.number(a) && statics_.number(a) == statics_.number(b));
  }

  // The one dtype that the op's activations were all cast to, or null.
  Value* commonDtype(const std::vector<Value*>& operands) {
    Value* dtype = nullptr;
    for (Value* operand : operands) {
      const Narrowed* cast = narrowed(operand);
      if (!cast || (dtype && !isSameDtype(dtype, cast->dtype))) return nullptr;
      dtype = cast->dtype;
    }
    return dtype;
  }

  void sinkCast(Node* node) {
    const Narrowed* first = node->inputs().empty() ? nullptr : narrowed(node->input(0));
    if (first && is(node, "prim::dtype")) return replaceNode(node, first->dtype);
    if (first && (hasRule(node, Rule::Metadata) || is(node, "prim::device"))) {
      node->replaceInput(0, first->wide);
      return;
    }
    if (node->outputs().size() != 1 || !isTensor(node->output()) || aliasing_.isPinned(node->output()))
      return;
    if (first && castsTo(node, first->dtype)) return replaceNode(node, node->input(0));

    const Op* op = opOf(node);
    const bool keepsDtype = op ? op->rule != Rule::Like && !guardOf(node, statics_)
                               : hasTrait(node, Trait::Activation) && !argument(node, "out");
    if (!keepsDtype || (op && op->schema == "aten::resize")) return;
    std::vector<Value*> operands;
    for (const Use& use : op ? activationUses(node) : std::vector<Use>{{node, 0}})
      operands.push_back(valueOf(use));
    Value* dtype = commonDtype(operands);
    if (!dtype) return;

    Builder builder = Builder::before(node);
    std::vector<Value*> inputs = node->inputs().vec();
    for (Value*& input : inputs) {
      const auto known = statics_.tensor(input);
      const bool isFloating = known ? known->is_floating_point() && known->dim() > 0
                                    : op && op->rule == Rule::Observed && !statics_.isStatic(input);
      if (narrowed(input) || isFloating || input == node->input(0)) input = widen(builder, input);
    }
    narrow(builder, node->output(), builder.repeat(node, inputs)->output(), dtype);
    node->destroy();
  }

  bool castsTo(Node* node, Value* dtype) {
    Value* target = is(node, "aten::_autocast_to_reduced_precision") ? argument(node, "cpu_dtype")
                    : is(node, "aten::to")                           ? argument(node, "dtype")
                                                                     : nullptr;
    Value* copies = argument(node, "copy");
    return target && isSameDtype(target, dtype) && (!copies || statics_.number(copies) == 0);
  }

  StaticValues& statics_;
  const Aliasing aliasing_;
  const std::unordered_set<Node*> differentiated_;
  std::unordered_map<Value*, Narrowed> narrowed_;
  std::unordered_set<Value*> pinned_;
};

}  // namespace

bool computeInFloat32(Graph& graph, StaticValues& statics) {
  return Widener(graph, statics).run(graph);
}

}  // namespace jitquant
