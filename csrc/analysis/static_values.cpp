#include "analysis/static_values.h"

#include <ATen/ScalarOps.h>
#include <torch/csrc/jit/runtime/operator.h>

#include "analysis/aliasing.h"
#include "ir/marks.h"

namespace jitquant {
namespace {

bool isImmutable(const TypePtr& type) {
  switch (type->kind()) {
    case c10::TypeKind::TupleType:
    case c10::TypeKind::OptionalType:
      return std::ranges::all_of(type->containedTypes(), isImmutable);
    case c10::TypeKind::IntType:
    case c10::TypeKind::FloatType:
    case c10::TypeKind::NumberType:
    case c10::TypeKind::BoolType:
    case c10::TypeKind::StringType:
    case c10::TypeKind::NoneType:
    case c10::TypeKind::DeviceObjType:
      return true;
    default:
      return false;
  }
}

bool isStructural(Node* node) {
  return isAnyOf(node, {"prim::ListConstruct", "prim::TupleConstruct", "prim::ListUnpack",
                        "prim::TupleUnpack", "prim::unchecked_cast"});
}

// The tracer records a Python number as a constant tensor, which after a save no longer promotes like a
// number: arange(n) / 4.0 would be float64. torch's executor reads it as a number again.
bool hasTracedNumber(Node* node) {
  if (!isAnyOf(node, {"aten::add", "aten::sub", "aten::mul", "aten::div"}) || node->inputs().size() < 2 ||
      !isTensor(node->input(0)) || !isTensor(node->input(1)))
    return false;
  const auto constant = torch::jit::constant_as<at::Tensor>(node->input(1));
  return constant && constant->dim() == 0 && constant->scalar_type() == at::kDouble;
}

// Whether the node gives the same result at every call, and does nothing else.
bool isPure(Node* node) {
  if (isStructural(node) || packingVariant(node)) return true;
  if (!node->blocks().empty() || node->hasSideEffects() || isMarkedUnpacking(node) || !node->maybeSchema() ||
      isInPlace(node))
    return false;
  const std::string_view name = node->kind().toQualString();
  const bool stock = name.starts_with("aten::") || name.starts_with("prim::");
  const bool uninitialized = name.find("empty") != std::string_view::npos;
  // Without arguments it reads a global, such as the grad mode. Dequantize must stay for lowering to see.
  const bool readsWorld = node->inputs().empty() || name.find("autocast") != std::string_view::npos ||
                          isAnyOf(node, {"prim::requires_grad", "prim::grad", "prim::id"});
  return stock && !uninitialized && !readsWorld && !node->isNondeterministic() &&
         !isAnyOf(node, {"aten::dequantize", "aten::_saturate_weight_to_fp16", "aten::wait"});
}

void runStructural(Node* node, torch::jit::Stack& stack) {
  if (node->kind() == prim::ListConstruct) {
    c10::impl::GenericList list(node->output()->type()->containedType(0));
    for (const IValue& element : stack) list.push_back(element);
    stack = {list};
  } else if (node->kind() == prim::TupleConstruct) {
    stack = {c10::ivalue::Tuple::create(stack)};
  } else if (node->kind() == prim::ListUnpack) {
    stack = stack[0].toListRef().vec();
  } else if (node->kind() == prim::TupleUnpack) {
    stack = stack[0].toTupleRef().elements().vec();
  }
}

}  // namespace

StaticValues::StaticValues(const Program& program, Trust trust) : program_(program), trust_(trust) {
  if (trust != Trust::All) return;
  for (const Method& method : program.methods) {
    const Aliasing aliasing(*method.graph);
    // In program order, which also keeps the recursion of later questions shallow.
    for (Node* node : allNodes(*method.graph)) {
      for (Value* output : node->outputs()) {
        const bool changes = node->kind() != prim::Constant && !isModule(output) &&
                             (aliasing.isWritten(output) || aliasing.isStored(output));
        if (changes && !isImmutable(output->type())) facts_[keyOf(output)] = std::nullopt;
        facts(output);
      }
    }
  }
}

size_t StaticValues::intern(const std::string& description) {
  return identities_.try_emplace(description, identities_.size()).first->second;
}

size_t StaticValues::intern(const IValue& value) {
  std::string description = value.tagKind() + " ";
  if (value.isDouble()) {
    description += std::to_string(std::bit_cast<uint64_t>(value.toDouble()));
  } else if (value.isIntList() || value.isString() || !value.isPtrType()) {
    description += c10::str(value);
  } else {
    description += c10::str(value.internalToPointer());
  }
  const size_t id = intern(description);
  values_.try_emplace(id, value);  // which also keeps the address from being used again
  return id;
}

const std::optional<StaticValues::Facts>& StaticValues::facts(Value* value) {
  const auto found = facts_.find(keyOf(value));
  if (found != facts_.end()) return found->second;
  const auto derived = derive(value);
  return facts_[keyOf(value)] = derived;
}

std::optional<StaticValues::Facts> StaticValues::derive(Value* value) {
  Node* node = value->node();
  if (value == value->owningGraph()->inputs()[0] && isModule(value))
    return Facts{intern(program_.source._ivalue())};
  if (node->kind() == prim::Constant) {
    if (value->type()->kind() == c10::TypeKind::FunctionType) return std::nullopt;
    return Facts{intern(*torch::jit::toIValue(value))};
  }
  if (node->kind() == prim::GetAttr && !isMarkedDeferred(node)) return deriveAttribute(node);
  if (node->kind() == prim::Param) return std::nullopt;
  if (trust_ == Trust::ImmutableOnly && !isImmutable(value->type())) return std::nullopt;

  Facts result{.deferred = isMarkedDeferred(node)};
  std::string description =
      c10::str(node->kind().toQualString(), " ", value->offset(), " ", value->type()->str());
  description += node->hasAttribute(attr::name) ? node->s(attr::name) : packingVariant(node).value_or("");
  for (Value* input : node->inputs()) {
    const auto& known = facts(input);
    if (!known) return std::nullopt;
    description += " " + std::to_string(known->identity);
    result.deferred |= known->deferred;
    result.late |= known->late;
  }
  if (!isMarkedDeferred(node) && !isPure(node)) return std::nullopt;
  // A late tensor may get other values, but keeps its shape and dtype.
  result.late &= !isAnyOf(
      node, {"aten::size", "aten::dim", "aten::numel", "prim::dtype", "prim::device", "prim::is_nested",
             "prim::is_cuda", "aten::len", "aten::is_floating_point", "aten::__is__", "aten::__isnot__"});
  result.identity = intern(description);
  return result;
}

std::optional<StaticValues::Facts> StaticValues::deriveAttribute(Node* read) {
  const auto owner = module(read->input());
  if (!owner) return std::nullopt;
  const Slot slot{owner->_ivalue().get(), read->s(attr::name)};
  if (program_.state.contains(slot) || program_.kept.contains(slot)) return std::nullopt;
  IValue value = slotValue(*owner, owner->type()->getAttributeSlot(slot.second));
  if (slot.second == "training" && value.isBool()) value = false;

  const bool trusted = value.isModule() || value.isNone() || isImmutable(read->output()->type()) ||
                       (trust_ == Trust::All && !value.isObject());
  if (!trusted) return std::nullopt;
  return Facts{.identity = intern(value), .late = program_.late.contains(slot)};
}

std::optional<size_t> StaticValues::identity(Value* value) {
  const auto& known = facts(value);
  return known ? std::optional(known->identity) : std::nullopt;
}

bool StaticValues::isDeferred(Value* value) {
  return facts(value) && facts(value)->deferred;
}

bool StaticValues::isLate(Value* value) {
  return facts(value) && facts(value)->late;
}

std::optional<std::vector<IValue>> StaticValues::run(Node* node) {
  torch::jit::Stack stack;
  for (Value* input : node->inputs()) {
    auto value = get(input);
    if (!value) return std::nullopt;
    stack.push_back(std::move(*value));
  }
  if (hasTracedNumber(node)) stack[1] = at::native::wrapped_scalar_tensor(stack[1].toTensor().item());
  try {
    const at::NoGradGuard noGrad;
    if (isStructural(node)) {
      runStructural(node, stack);
    } else {
      if (node->schema().is_vararg()) stack.emplace_back(static_cast<int64_t>(node->inputs().size()));
      node->getOperation()(stack);
    }
  } catch (const std::exception& error) {
    const std::string_view text = error.what();  // libtorch has no type of error for it on a CPU
    if (dynamic_cast<const std::bad_alloc*>(&error) || text.find("can't allocate memory") != text.npos ||
        text.starts_with("not enough memory"))
      throw std::bad_alloc();
    return std::nullopt;  // code that is never reached may be invalid
  }
  return stack.size() == node->outputs().size() ? std::optional(std::move(stack)) : std::nullopt;
}

std::optional<IValue> StaticValues::get(Value* value) {
  const auto known = facts(value);
  if (!known || known->deferred) return std::nullopt;
  if (const auto found = values_.find(known->identity); found != values_.end()) return found->second;
  const auto results = run(value->node());
  if (!results) return std::nullopt;
  const IValue& result = (*results)[value->offset()];
  // A tensor that only feeds the next step is not kept, which halves the peak memory of packing.
  if (!result.isTensor() || value->uses().size() > 1) values_.emplace(known->identity, result);
  for (size_t i = 0; results->size() > 1 && packingVariant(value->node()) && i < results->size(); ++i)
    values_.emplace(*identity(value->node()->output(i)), (*results)[i]);
  return result;
}

std::optional<at::Tensor> StaticValues::tensor(Value* value) {
  const auto known = get(value);
  return known && known->isTensor() && known->toTensor().defined() ? std::optional(known->toTensor())
                                                                   : std::nullopt;
}

std::optional<double> StaticValues::number(Value* value) {
  const auto known = get(value);
  if (!known) return std::nullopt;
  if (known->isTensor() && known->toTensor().dim() == 0 && !known->toTensor().is_complex()) {
    return known->toTensor().item<double>();
  }
  if (known->isBool()) return known->toBool();
  return known->isInt() || known->isDouble() ? std::optional(known->toScalar().toDouble()) : std::nullopt;
}

std::optional<std::vector<int64_t>> StaticValues::ints(Value* value) {
  const auto known = get(value);
  if (known && known->isInt()) return std::vector{known->toInt()};
  return known && known->isIntList() ? std::optional(known->toIntVector()) : std::nullopt;
}

std::optional<Module> StaticValues::module(Value* value) {
  const auto known = isModule(value) ? get(value) : std::nullopt;
  return known && known->isModule() ? std::optional(known->toModule()) : std::nullopt;
}

}  // namespace jitquant
