#include "ops/shapes.h"

#include "ir/marks.h"
#include "ops/conv.h"
#include "ops/guards.h"
#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

bool isNamed(Node* node, std::initializer_list<std::string_view> names) {
  return node->kind().is_aten() &&
         std::ranges::count(names, std::string_view(functionalName(node)).substr(6)) > 0;
}

// The result has the sizes of the first input, and is float32 just if that is.
bool keepsSizes(Node* node) {
  return hasTrait(node, Trait::KeepsRank) && !isNamed(node, {"dequantize", "quantize_per_tensor"})
             ? true
             : isNamed(node, {"clone", "detach", "neg", "silu", "rms_norm", "group_norm", "batch_norm",
                              "hardswish"});
}

bool picksElements(Node* node) {
  return isNamed(node, {"reshape", "transpose", "permute", "unsqueeze", "squeeze", "flatten", "unflatten",
                        "expand", "slice", "select", "narrow", "t", "repeat_interleave"}) ||
         (is(node, "aten::view") && !node->schema().overload_name().starts_with("dtype"));
}

bool isFunctionOfElement(Node* node) {
  return hasTrait(node, Trait::Activation) || hasFamily(node, Family::Clamp) ||
         isNamed(node, {"cos", "sin", "sqrt", "rsqrt", "erf", "exp", "hardsigmoid"});
}

bool isArithmetic(Node* node) {
  return isNamed(node, {"add", "sub", "mul", "div", "pow", "addcmul"});
}
bool isCast(Node* node) {
  return isNamed(node, {"to", "softmax"});
}
bool isMatrixProduct(Node* node) {
  return isAnyOf(node, {"aten::matmul", "aten::bmm", "aten::scaled_dot_product_attention"});
}

// It raises unless its input is float32, and so is its result.
bool isFloat32Layer(Node* node, StaticValues& statics) {
  if (!hasRule(node, Rule::Weighted)) return false;
  const auto weights = weightUses(node);
  const auto weight = weights.empty() ? std::nullopt : statics.tensor(floatWeight(valueOf(weights[0])));
  return weight && weight->scalar_type() == at::kFloat;
}

std::optional<size_t> indexIn(const Extents& extents, std::optional<double> dim, size_t spare = 0) {
  const auto rank = static_cast<double>(extents.size() + spare);
  return dim && *dim >= -rank && *dim < rank
             ? std::optional(static_cast<size_t>(*dim < 0 ? *dim + rank : *dim))
             : std::nullopt;
}

Extent productOf(const Extents& extents) {
  return std::accumulate(extents.begin(), extents.end(), Extent(), std::multiplies());
}

std::optional<Extent> quotientOf(const Extent& whole, const Extent& part) {
  if (part.factor == 0 || whole.factor % part.factor != 0 ||
      !std::ranges::includes(whole.unknowns, part.unknowns))
    return std::nullopt;
  Extent rest{whole.factor / part.factor};
  std::ranges::set_difference(whole.unknowns, part.unknowns,
                              std::inserter(rest.unknowns, rest.unknowns.end()));
  return rest;
}

}  // namespace

Extent Extent::operator*(const Extent& other) const {
  Extent product = *this;
  __builtin_mul_overflow(factor, other.factor, &product.factor);  // no tensor that large exists
  product.unknowns.insert(other.unknowns.begin(), other.unknowns.end());
  return product;
}

Shapes::Shapes(Graph& graph, StaticValues& statics, const Aliasing& aliasing)
    : statics_(statics), aliasing_(aliasing) {
  markFloat32Inputs(graph);
  const std::function<void(Block*)> walk = [&](Block* block) {
    for (Node* node : block->nodes()) {
      std::ranges::for_each(node->blocks(), walk);
      if (!node->outputs().empty() && !statics.isStatic(node->output(0))) visit(node);
    }
  };
  walk(graph.block());
}

void Shapes::markFloat32Inputs(Graph& graph) {
  for (Node* layer : allNodes(graph)) {
    if (!isFloat32Layer(layer, statics_) || opOf(layer)->isLookup()) continue;
    for (Value* value = layer->input(0);
         value->node()->owningBlock() == layer->owningBlock() && float32_.insert(value->unique()).second;) {
      Node* node = value->node();
      if (!keepsSizes(node) && !picksElements(node) && !isMatrixProduct(node) &&
          !isMarkedChannelScaling(node))
        break;
      value = node->input(is(node, "aten::addcmul") ? 1 : 0);
    }
  }
}

bool Shapes::isFloat32(Value* tensor) {
  if (!isTensor(tensor) || !statics_.isStatic(tensor)) return float32_.contains(tensor->unique());
  const auto known = statics_.tensor(tensor);
  return known && known->scalar_type() == at::kFloat && known->layout() == at::kStrided;
}

std::optional<Extents> Shapes::extentsOf(Value* tensor) {
  if (const auto found = extents_.find(tensor->unique()); found != extents_.end()) return found->second;
  if (tensor->type()->isSubtypeOf(*c10::NumberType::get()) || numbers_.contains(tensor->unique()))
    return Extents();
  const auto known = isTensor(tensor) ? statics_.tensor(tensor) : std::nullopt;
  if (!known || known->is_nested()) return std::nullopt;
  Extents extents;
  for (const int64_t size : known->sizes()) extents.push_back({size});
  return extents;
}

std::optional<Extent> Shapes::extentOf(Value* number) {
  if (const auto found = numbers_.find(number->unique()); found != numbers_.end()) return found->second;
  const auto known = statics_.isLate(number) ? std::nullopt : statics_.get(number);
  const bool isWhole = known && (known->isInt() || (known->isTensor() && known->toTensor().dim() == 0 &&
                                                    known->toTensor().scalar_type() == at::kLong));
  const int64_t value = !isWhole ? -1 : known->isInt() ? known->toInt() : known->toTensor().item<int64_t>();
  return value >= 0 ? std::optional(Extent{value}) : std::nullopt;
}

std::optional<int64_t> Shapes::fromEnd(Value* tensor, Value* dim) {
  const auto number = statics_.isLate(dim) ? std::nullopt : statics_.number(dim);
  if (number && *number < 0) return *number;
  const auto extents = extentsOf(tensor);
  const auto index = extents ? indexIn(*extents, number) : std::nullopt;
  return index ? std::optional(static_cast<int64_t>(*index) - std::ssize(*extents)) : std::nullopt;
}

void Shapes::copy(Value* from, Value* to) {
  if (isFloat32(from)) float32_.insert(to->unique());
  if (const auto extents = extentsOf(from)) extents_[to->unique()] = *extents;
}

void Shapes::visit(Node* node) {
  if (node->kind() == prim::ListUnpack) return inferParts(node);
  for (Value* output : node->kind() == prim::If ? node->outputs() : c10::ArrayRef<Value*>()) {
    Value *first = node->blocks()[0]->outputs()[output->offset()],
          *second = node->blocks()[1]->outputs()[output->offset()];
    if (!isTensor(output) || aliasing_.isPinned(output)) continue;
    if (isFloat32(first) && isFloat32(second)) float32_.insert(output->unique());
    const Known one = extentsOf(first), other = extentsOf(second);
    if (!one || !other || one->size() != other->size()) continue;
    Extents& either = extents_[output->unique()];
    for (size_t i = 0; i < one->size(); ++i)
      either.push_back((*one)[i] == (*other)[i] ? (*one)[i] : unknown());
  }
  if (node->inputs().empty() || !node->blocks().empty() || !node->maybeSchema()) return;
  Value* output = node->output(0);
  if (isTensor(output) && givesFloat32(node)) float32_.insert(output->unique());
  // A write can change a tensor's sizes too.
  if (aliasing_.isPinned(output) || aliasing_.isPinned(node->input(0))) return;
  if (const auto number = aliasing_.isWritten(output) ? std::nullopt : measure(node)) {
    numbers_[output->unique()] = *number;
  } else if (auto extents = isTensor(output) ? infer(node) : std::nullopt) {
    extents_[output->unique()] = std::move(*extents);
  }
}

bool Shapes::givesFloat32(Node* node) {
  if (isFloat32Layer(node, statics_)) return true;
  if (isCast(node) || is(node, "aten::mean")) {
    Value* dtype = argument(node, "dtype");
    if (dtype && !dtype->mustBeNone()) return statics_.number(dtype) == static_cast<int>(at::kFloat);
    return dtype && isFloat32(node->input(0));
  }
  if (is(node, "aten::type_as")) return isFloat32(node->input(1));
  if (hasFamily(node, Family::Concat)) {
    Node* list = node->input(0)->node();
    return list->kind() == prim::ListConstruct && soleUser(list->output()) &&
           std::ranges::all_of(list->inputs(), [&](Value* part) { return isFloat32(part); });
  }
  if (isArithmetic(node) || hasFamily(node, Family::Clamp)) {
    const auto fits = [&](Value* input) {
      return !isTensor(input) || isFloat32(input) || statics_.number(input) || extentOf(input);
    };
    return std::ranges::all_of(node->inputs(), fits) &&
           std::ranges::any_of(node->inputs(), [&](Value* input) { return isFloat32(input); });
  }
  const bool follows = keepsSizes(node) || picksElements(node) || isFunctionOfElement(node) ||
                       isMatrixProduct(node) || hasFamily(node, Family::Pool) ||
                       hasFamily(node, Family::Pad) || hasFamily(node, Family::Upsample);
  return follows && isFloat32(node->input(0));
}

Extent Shapes::sizeOf(Value* tensor, int64_t dim) {
  const Known extents = extentsOf(tensor);
  if (const auto index = extents ? indexIn(*extents, dim) : std::nullopt) return (*extents)[*index];
  while (keepsSizes(tensor->node()) && !aliasing_.isPinned(tensor->node()->input(0)))
    tensor = tensor->node()->input(0);
  return sizesWithoutRank_.try_emplace({tensor->unique(), dim}, unknown()).first->second;
}

std::optional<Extent> Shapes::measure(Node* node) {
  Value* input = node->input(0);
  const auto dim =
      node->inputs().size() == 2 ? torch::jit::constant_as<IValue>(node->input(1)) : std::nullopt;
  if (dim && dim->isInt() && is(node, "aten::size")) return sizeOf(input, dim->toInt());
  if (dim && dim->isInt() && is(node, "aten::__getitem__") && is(input->node(), "aten::size")) {
    Value* tensor = input->node()->input(0);
    return aliasing_.isWritten(input) || aliasing_.isPinned(tensor)
               ? std::nullopt
               : std::optional(sizeOf(tensor, dim->toInt()));
  }
  if (const Known extents = is(node, "aten::dim") ? extentsOf(input) : std::nullopt)
    return Extent{std::ssize(*extents)};
  if (isAnyOf(node, {"prim::NumToTensor", "aten::Int"})) return extentOf(input);
  if (!isAnyOf(node, {"aten::mul", "aten::floordiv", "aten::floor_divide"}) || node->inputs().size() != 2)
    return std::nullopt;
  const auto first = extentOf(input), second = first ? extentOf(node->input(1)) : std::nullopt;
  if (!second) return std::nullopt;
  return is(node, "aten::mul") ? *first * *second
         : second->number()    ? quotientOf(*first, *second)
                               : std::nullopt;
}

Shapes::Known Shapes::broadcast(const Known& first, const Known& second) {
  if (!first || !second) return std::nullopt;
  if (first->size() < second->size()) return broadcast(second, first);
  Extents result = *first;
  for (size_t i = 0; i < second->size(); ++i) {
    Extent& own = result[result.size() - second->size() + i];
    const Extent& other = (*second)[i];
    if (own == other || other == Extent()) continue;
    own = own == Extent() || other.number() ? other : own.number() ? own : unknown();
  }
  return result;
}

Shapes::Known Shapes::infer(Node* node) {
  if (hasRule(node, Rule::Weighted)) return inferLayer(node);
  if (hasFamily(node, Family::Concat)) return inferConcatenated(node);
  if (picksElements(node) && isNamed(node, {"view", "reshape", "expand"})) return inferResized(node);
  if (is(node, "aten::arange")) return Extents{unknown()};
  Known extents = extentsOf(node->input(0));
  if (!extents) return std::nullopt;
  if (isArithmetic(node) || hasFamily(node, Family::Clamp) || isNamed(node, {"masked_fill"})) {
    for (Value* input : node->inputs().slice(1))
      extents = isTensor(input) ? broadcast(extents, extentsOf(input)) : extents;
    return extents;
  }
  if (keepsSizes(node) || isFunctionOfElement(node) || isCast(node) || is(node, "aten::type_as"))
    return extents;
  if (!isMatrixProduct(node)) return inferView(node, *extents);

  const bool attends = is(node, "aten::scaled_dot_product_attention");
  Known right = extentsOf(node->input(attends ? 2 : 1));
  if (!right || extents->size() < 2 || right->size() < 2) return std::nullopt;
  if (attends) {  // its heads may be grouped, and its keys may broadcast too
    const Known keys = extentsOf(node->input(1));
    if (!keys || std::max(keys->size(), right->size()) > extents->size()) return std::nullopt;
    std::generate(extents->begin(), extents->end() - 2, [&] { return unknown(); });
    extents->back() = right->back();
    return extents;
  }
  extents->back() = right->end()[-2] = Extent();
  return broadcast(extents, right);
}

Shapes::Known Shapes::inferLayer(Node* node) {
  const Op& op = *opOf(node);
  if (const auto conv = convOf(node, statics_)) {
    const Known input = extentsOf(node->input(0));
    if (!input && !conv->batched) return std::nullopt;
    Extents extents(input ? input->size() : conv->dims + 2);
    if (std::ssize(extents) <= conv->dims) return std::nullopt;
    std::ranges::generate(extents, [&] { return unknown(); });
    extents.end()[-conv->dims - 1] = {conv->outputChannels};
    return extents;
  }
  if (op.family != Family::Linear && op.family != Family::Embedding) return std::nullopt;
  const bool isLinear = op.family == Family::Linear;
  const Known weight = extentsOf(floatWeight(node->input(op.weights[0])));
  Known extents = extentsOf(node->input(isLinear ? 0 : 1));
  if (!weight || weight->size() != 2 || !extents || (isLinear && extents->empty())) return std::nullopt;
  if (isLinear) extents->pop_back();
  extents->push_back((*weight)[isLinear ? 0 : 1]);
  return extents;
}

Shapes::Known Shapes::inferView(Node* node, Extents extents) {
  const auto dimAt = [&](size_t input, size_t spare = 0) {
    return input < node->inputs().size() && !statics_.isLate(node->input(input))
               ? indexIn(extents, statics_.number(node->input(input)), spare)
               : std::nullopt;
  };
  if (const auto order = is(node, "aten::permute") ? statics_.ints(node->input(1)) : std::nullopt) {
    Extents permuted;
    for (const int64_t dim : *order)
      permuted.push_back(indexIn(extents, dim) ? extents[*indexIn(extents, dim)] : unknown());
    return permuted;
  }
  const auto dim =
      picksElements(node) && !isInPlace(node) ? dimAt(1, is(node, "aten::unsqueeze")) : std::nullopt;
  if (!dim) return std::nullopt;
  const auto at = extents.begin() + static_cast<int64_t>(*dim);
  if (is(node, "aten::unsqueeze")) {
    extents.insert(at, Extent());
  } else if (is(node, "aten::select")) {
    extents.erase(at);
  } else if (isAnyOf(node, {"aten::slice", "aten::narrow"})) {
    *at = unknown();
  } else if (const auto other = is(node, "aten::transpose") ? dimAt(2) : std::nullopt) {
    std::swap(*at, extents[*other]);
  } else if (const auto last = is(node, "aten::flatten") ? dimAt(2) : std::nullopt; last && *last >= *dim) {
    const auto end = extents.begin() + static_cast<int64_t>(*last) + 1;
    *at = productOf({at, end});
    extents.erase(at + 1, end);
  } else {
    return std::nullopt;
  }
  return extents;
}

Shapes::Known Shapes::inferResized(Node* node) {
  Value* list = node->input(1);
  std::vector<std::optional<Extent>> sizes;
  if (const auto numbers = statics_.isLate(list) ? std::nullopt : statics_.ints(list)) {
    for (const int64_t size : *numbers)
      sizes.push_back(size >= 0 ? std::optional(Extent{size}) : std::nullopt);
  } else if (list->node()->kind() == prim::ListConstruct && !aliasing_.isWritten(list)) {
    for (Value* size : list->node()->inputs()) sizes.push_back(extentOf(size));
  } else {
    return std::nullopt;
  }
  Extents extents;
  for (const auto& size : sizes) extents.push_back(size.value_or(Extent()));
  const Known input = extentsOf(node->input(0));
  const bool isDetermined =
      input && !is(node, "aten::expand") && std::ranges::count(sizes, std::optional<Extent>()) == 1;
  const auto rest = isDetermined ? quotientOf(productOf(*input), productOf(extents)) : std::nullopt;
  // With a size of zero among the others, any would do, and only -1 raises.
  const bool isLeftOpen =
      list->node()->kind() != prim::ListConstruct ||
      std::ranges::any_of(list->node()->inputs(), [&](Value* size) { return statics_.number(size) == -1; });
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (!sizes[i]) extents[i] = rest && isLeftOpen ? *rest : unknown();
  }
  return extents;
}

Shapes::Known Shapes::inferConcatenated(Node* node) {
  Node* list = node->input(0)->node();
  for (Value* part : list->kind() == prim::ListConstruct && soleUser(list->output())
                         ? list->inputs()
                         : c10::ArrayRef<Value*>()) {
    Known extents = extentsOf(part);
    // cat passes over an empty vector, whatever its other parts are.
    const auto dim =
        extents && extents->size() > 1 ? indexIn(*extents, statics_.number(node->input(1))) : std::nullopt;
    if (!dim) continue;
    (*extents)[*dim] = unknown();
    return extents;
  }
  return std::nullopt;
}

void Shapes::inferParts(Node* unpack) {
  Node* split = unpack->input()->node();
  if (!isAnyOf(split, {"aten::split", "aten::split_with_sizes", "aten::chunk"}) ||
      !isTensor(split->input(0)) || !soleUser(split->output()))
    return;
  const Known whole = extentsOf(split->input(0));
  const auto dim = whole ? indexIn(*whole, statics_.number(split->input(2))) : std::nullopt;
  const auto sizes = is(split, "aten::split_with_sizes") ? statics_.ints(split->input(1)) : std::nullopt;
  for (Value* part : unpack->outputs()) {
    if (isFloat32(split->input(0))) float32_.insert(part->unique());
    if (!dim || aliasing_.isPinned(part)) continue;
    (extents_[part->unique()] = *whole)[*dim] =
        sizes && part->offset() < sizes->size() ? Extent{(*sizes)[part->offset()]} : unknown();
  }
}

}  // namespace jitquant
