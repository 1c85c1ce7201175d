#include "ops/shapes.h"

#include "ir/marks.h"
#include "ops/conv.h"
#include "ops/shape_rules.h"
#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

// Sizes are followed back through at most this many ops, which keeps the analysis linear.
constexpr int kMaxSizeSteps = 64;

bool raises(Block* arm) {
  return std::ranges::any_of(arm->nodes(), [](Node* node) { return node->kind() == prim::RaiseException; });
}

// The split, chunk or unbind that made a list, if nothing changes the list.
Node* splitBehind(Value* list) {
  Node* split = list->node();
  const bool isSplit = isAnyOf(split, {"aten::split", "aten::split_with_sizes", "aten::chunk", "aten::unbind",
                                       "aten::tensor_split", "aten::unsafe_chunk", "aten::unsafe_split"});
  const auto reads = [](const Use& use) { return hasTrait(use.user, Trait::ReadsList); };
  return isSplit && isTensor(split->input(0)) && std::ranges::all_of(list->uses(), reads) ? split : nullptr;
}

}  // namespace

Extent Extent::operator*(const Extent& other) const {
  Extent product = *this;
  __builtin_mul_overflow(factor, other.factor, &product.factor);  // no tensor that large exists
  product.unknowns.insert(other.unknowns.begin(), other.unknowns.end());
  return product;
}

std::optional<Extent> Extent::dividedBy(const Extent& part) const {
  if (part.factor == 0 || factor % part.factor != 0 || !std::ranges::includes(unknowns, part.unknowns))
    return std::nullopt;
  Extent rest{factor / part.factor};
  std::ranges::set_difference(unknowns, part.unknowns, std::inserter(rest.unknowns, rest.unknowns.end()));
  return rest;
}

Extent productOf(const Extents& extents) {
  return std::accumulate(extents.begin(), extents.end(), Extent(), std::multiplies());
}

Shapes::Shapes(Graph& graph, StaticValues& statics, const Aliasing& aliasing)
    : statics(statics), aliasing(aliasing) {
  markFloat32Inputs(graph);
  const std::function<void(Block*)> walk = [&](Block* block) {
    for (Node* node : block->nodes()) {
      std::ranges::for_each(node->blocks(), walk);
      if (node->kind() == prim::If) {
        visitBranch(node);
        visitRankCheck(node);
      } else if (!node->outputs().empty() && !node->inputs().empty() && !statics.isStatic(node->output(0))) {
        visit(node);
      }
    }
  };
  walk(graph.block());
}

void Shapes::markFloat32Inputs(Graph& graph) {
  for (Node* layer : allNodes(graph)) {
    if (!isFloat32Layer(layer, statics) || opOf(layer)->isLookup()) continue;
    for (Value* value = layer->input(0); value->node()->owningBlock() == layer->owningBlock() &&
                                         dtypes_.emplace(value->unique(), at::kFloat).second;) {
      Node* node = value->node();
      if (!keepsDtype(node) && !isMarkedChannelScaling(node)) break;
      value = node->input(is(node, "aten::addcmul") ? 1 : 0);
    }
  }
}

std::optional<at::ScalarType> Shapes::dtypeOf(Value* tensor) {
  if (isTensor(tensor) && statics.isStatic(tensor)) {
    const auto known = statics.tensor(tensor);
    return known && known->layout() == at::kStrided ? std::optional(known->scalar_type()) : std::nullopt;
  }
  const auto found = dtypes_.find(tensor->unique());
  return found == dtypes_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Extents> Shapes::extentsOf(Value* tensor) {
  if (const auto found = extents_.find(tensor->unique()); found != extents_.end()) return found->second;
  if (tensor->type()->isSubtypeOf(*c10::NumberType::get()) || numbers_.contains(tensor->unique()))
    return Extents();
  const auto known = isTensor(tensor) ? statics.tensor(tensor) : std::nullopt;
  if (!known || known->is_nested()) return std::nullopt;
  Extents extents;
  for (const int64_t size : known->sizes()) extents.push_back({size});
  return extents;
}

std::optional<int64_t> Shapes::rankOf(Value* tensor) {
  const auto extents = extentsOf(tensor);
  return extents ? std::optional(std::ssize(*extents)) : std::nullopt;
}

std::optional<Extent> Shapes::extentOf(Value* number) {
  if (const auto found = numbers_.find(number->unique()); found != numbers_.end()) return found->second;
  const auto known = statics.isLate(number) ? std::nullopt : statics.get(number);
  const bool isWhole = known && (known->isInt() || (known->isTensor() && known->toTensor().dim() == 0 &&
                                                    known->toTensor().scalar_type() == at::kLong));
  const int64_t value = !isWhole ? -1 : known->isInt() ? known->toInt() : known->toTensor().item<int64_t>();
  return value >= 0 ? std::optional(Extent{value}) : std::nullopt;
}

std::optional<int64_t> Shapes::fromEnd(Value* tensor, Value* dim) {
  const auto number = statics.isLate(dim) ? std::nullopt : statics.number(dim);
  if (!number || *number < 0) return number;
  const auto rank = rankOf(tensor);
  return rank && *number < static_cast<double>(*rank) ? std::optional(static_cast<int64_t>(*number) - *rank)
                                                      : std::nullopt;
}

void Shapes::copy(Value* from, Value* to) {
  if (const auto dtype = dtypeOf(from)) dtypes_[to->unique()] = *dtype;
  if (const auto extents = extentsOf(from)) extents_[to->unique()] = *extents;
}

Extent Shapes::functionOf(const std::string& name, const Extents& arguments) {
  return functions_.try_emplace({name, arguments}, unknown()).first->second;
}

// The operand whose sizes the tensor has, whatever its rank; else null.
Value* Shapes::sameSizedInput(Value* tensor) {
  Node* node = tensor->node();
  if (tensor->offset() != 0) return nullptr;
  Value* source = keepsSizes(node) ? node->input(0) : nullptr;
  for (Value* input : broadcasts(node) ? node->inputs() : c10::ArrayRef<Value*>()) {
    if (!c10::TensorType::get()->isSubtypeOf(*input->type()) || input == source || rankOf(input) == 0)
      continue;
    if (source) return nullptr;
    source = input;
  }
  return source && isTensor(source) && !aliasing.isPinned(source) && !aliasing.isPinned(tensor) ? source
                                                                                                : nullptr;
}

Extent Shapes::sizeOf(Value* tensor, int64_t dim) {
  for (int step = 0; step < kMaxSizeSteps; ++step) {
    if (const auto extents = extentsOf(tensor)) {
      const int64_t rank = std::ssize(*extents);
      if (dim >= -rank && dim < rank) return (*extents)[(dim + rank) % rank];
      break;
    }
    if (aliasing.isPinned(tensor)) return unknown();
    Node* node = tensor->node();
    Value* source = sameSizedInput(tensor);
    const auto weight = is(node, "aten::linear") ? extentsOf(node->input(1)) : std::nullopt;
    if (weight && weight->size() == 2 && dim == -1) return weight->front();
    if (weight && weight->size() == 2 && dim < 0) source = node->input(0);
    if (const auto conv = dim < 0 ? convOf(node, statics) : std::nullopt; conv && dim == -conv->dims - 1)
      return {conv->outputChannels};
    if (!source) break;
    tensor = source;
  }
  return sizesWithoutRank_.try_emplace({tensor->unique(), dim}, unknown()).first->second;
}

Extents Shapes::extentsAtRank(Value* tensor, int64_t rank) {
  if (const auto extents = extentsOf(tensor); extents && std::ssize(*extents) == rank) return *extents;
  // A linear layer keeps all sizes but the last, by whichever end they are counted.
  Value* rows = is(tensor->node(), "aten::linear") && rankOf(tensor->node()->input(1)) == 2 &&
                        !aliasing.isPinned(tensor)
                    ? tensor->node()->input(0)
                    : tensor;
  Extents extents;
  for (int64_t dim = 0; dim < rank; ++dim) {
    const Extent fromEnd = sizeOf(tensor, dim - rank);
    extents.push_back(fromEnd.number() ? fromEnd : sizeOf(dim + 1 < rank ? rows : tensor, dim));
  }
  return extents;
}

void Shapes::visitBranch(Node* branch) {
  for (Value* output : branch->outputs()) {
    if (!isTensor(output) || aliasing.isPinned(output)) continue;
    Value *first = branch->blocks()[raises(branch->blocks()[0]) ? 1 : 0]->outputs()[output->offset()],
          *second = branch->blocks()[raises(branch->blocks()[1]) ? 0 : 1]->outputs()[output->offset()];
    if (const auto dtype = dtypeOf(first); dtype && dtype == dtypeOf(second))
      dtypes_[output->unique()] = *dtype;
    const auto one = extentsOf(first), other = extentsOf(second);
    if (!one || !other || one->size() != other->size()) continue;
    Extents& either = extents_[output->unique()];
    for (size_t i = 0; i < one->size(); ++i)
      either.push_back((*one)[i] == (*other)[i] ? (*one)[i] : unknown());
  }
}

// `if x.dim() != 4: raise`, where x is made. Its own `dim` has been visited, and so stays unknown.
void Shapes::visitRankCheck(Node* branch) {
  Node* test = branch->input()->node();
  if (!isAnyOf(test, {"aten::ne", "aten::eq"}) || !is(test->input(0)->node(), "aten::dim") ||
      !raises(branch->blocks()[is(test, "aten::ne") ? 0 : 1]))
    return;
  Value* tensor = test->input(0)->node()->input();
  const auto rank = extentOf(test->input(1));
  if (rank && rank->number() && rank->factor <= kMaxRank && !aliasing.isPinned(tensor) &&
      !extentsOf(tensor) && tensor->node()->owningBlock() == branch->owningBlock())
    extents_[tensor->unique()] = extentsAtRank(tensor, rank->factor);
}

void Shapes::visitPart(Value* part, Node* split, int64_t index, std::optional<int64_t> count) {
  if (const auto dtype = dtypeOf(split->input(0))) dtypes_[part->unique()] = *dtype;
  if (aliasing.isPinned(part) || aliasing.isPinned(split->input(0))) return;
  if (auto extents = inferPart(split, index, count, *this)) extents_[part->unique()] = std::move(*extents);
}

void Shapes::visit(Node* node) {
  Node* split = node->kind() == prim::ConstantChunk ? node : splitBehind(node->input(0));
  if (split && (node == split || node->kind() == prim::ListUnpack)) {
    for (Value* part : node->outputs())
      visitPart(part, split, static_cast<int64_t>(part->offset()), std::ssize(node->outputs()));
    return;
  }
  if (split && is(node, "aten::__getitem__"))
    return visitPart(node->output(), split, torch::jit::constant_as<int64_t>(node->input(1)).value_or(-1),
                     {});
  if (node->kind() == prim::ListUnpack && is(node->input()->node(), "aten::size")) {  // b, c, h, w = x.shape
    Value* tensor = node->input()->node()->input(0);
    if (aliasing.isWritten(node->input()) || aliasing.isPinned(tensor)) return;
    const Extents extents = extentsAtRank(tensor, std::ssize(node->outputs()));
    for (Value* size : node->outputs()) numbers_[size->unique()] = extents[size->offset()];
    return;
  }
  if (!node->blocks().empty() || !node->maybeSchema()) return;
  Value* output = node->output(0);
  if (const auto dtype = isTensor(output) ? inferDtype(node, *this) : std::nullopt)
    dtypes_.emplace(output->unique(), *dtype);
  // A write can change a tensor's sizes too.
  if (aliasing.isPinned(output)) return;
  if (const auto number = aliasing.isWritten(output) ? std::nullopt : measure(node)) {
    numbers_[output->unique()] = *number;
  } else if (auto extents = isTensor(output) ? inferExtents(node, *this) : std::nullopt) {
    extents_[output->unique()] = std::move(*extents);
  }
}

std::optional<Extent> Shapes::measure(Node* node) {
  Value* input = node->input(0);
  const auto dim =
      node->inputs().size() == 2 ? torch::jit::constant_as<IValue>(node->input(1)) : std::nullopt;
  if (dim && dim->isInt() && is(node, "aten::size")) return sizeOf(input, dim->toInt());
  if (dim && dim->isInt() && is(node, "aten::__getitem__") && is(input->node(), "aten::size")) {
    Value* tensor = input->node()->input(0);
    return aliasing.isWritten(input) || aliasing.isPinned(tensor)
               ? std::nullopt
               : std::optional(sizeOf(tensor, dim->toInt()));
  }
  if (const auto rank = is(node, "aten::dim") ? rankOf(input) : std::nullopt) return Extent{*rank};
  if (isAnyOf(node, {"prim::NumToTensor", "aten::Int"})) return extentOf(input);
  return measureArithmetic(node);
}

std::optional<Extent> Shapes::measureArithmetic(Node* node) {
  const bool adds = isAnyOf(node, {"aten::add", "aten::sub"});
  const bool divides = isAnyOf(node, {"aten::floordiv", "aten::floor_divide"});
  if (!adds && !divides && !isAnyOf(node, {"aten::mul", "aten::remainder"})) return std::nullopt;
  if (node->inputs().size() != 2 &&
      !(adds && node->inputs().size() == 3 && extentOf(node->input(2)) == Extent()))
    return std::nullopt;
  const auto first = extentOf(node->input(0)), second = first ? extentOf(node->input(1)) : std::nullopt;
  if (!second) return std::nullopt;
  if (is(node, "aten::mul")) return *first * *second;
  const bool areNumbers = first->number() && second->number();
  const int64_t a = first->factor, b = second->factor;
  if (adds && b == 0) return first;
  if (is(node, "aten::sub")) return areNumbers && a >= b ? std::optional(Extent{a - b}) : std::nullopt;
  if (int64_t sum = 0; adds)
    return areNumbers && !__builtin_add_overflow(a, b, &sum) ? Extent{sum}
                                                             : functionOf("add", {*first, *second});
  if (b == 0) return std::nullopt;
  if (areNumbers) return Extent{divides ? a / b : a % b};
  if (const auto exact = second->number() ? first->dividedBy(*second) : std::nullopt)
    return divides ? *exact : Extent{0};
  return functionOf(divides ? "floordiv" : "remainder", {*first, *second});
}

}  // namespace jitquant
