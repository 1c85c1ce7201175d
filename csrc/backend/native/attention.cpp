#include "backend/native/passes.h"
#include "ops/guards.h"
#include "ops/table.h"

namespace jitquant {
namespace {

constexpr int kMostStepsToProjection = 16;

struct FoundAttention {
  Value *query = nullptr, *key = nullptr, *value = nullptr;
  Value* mask = nullptr;
  runtime::Masking masking = runtime::Masking::Fused;
  bool castsMask = false;  // the model casts its weights back, so it works with a float64 mask too
  double fill = 0;
  Operand scale = IValue(), isCausal = false;
  int64_t repeats = 1;
  std::vector<Node*> steps = {};  // from the last back to the first
};

class AttentionMatcher {
 public:
  AttentionMatcher(Node* last, NativeGraph& native) : last_(last), native_(native) {}

  std::optional<FoundAttention> match() {
    found_.steps = {last_};
    if (!(is(last_, "aten::scaled_dot_product_attention") ? matchFused() : matchSpelledOut()))
      return std::nullopt;
    shareRepeatedHeads();
    const auto stays = [&](Value* operand) {
      return !operand || found_.steps.size() == 1 || isStable(operand);
    };
    const bool isSafe = native_.shapes.isFloat32(found_.query) &&
                        !native_.aliasing.isPinned(last_->output()) && stays(found_.query) &&
                        stays(found_.key) && stays(found_.mask);
    return isSafe ? std::optional(found_) : std::nullopt;
  }

 private:
  bool isStable(Value* value) const {
    return !native_.aliasing.isPinned(value) && !native_.aliasing.isWritten(value);
  }

  bool matchFused() {
    const auto grouped = native_.number(argument(last_, "enable_gqa"));
    found_.query = last_->input(0), found_.key = last_->input(1), found_.value = last_->input(2),
    found_.mask = last_->input(3);
    found_.scale = argument(last_, "scale"), found_.isCausal = argument(last_, "is_causal");
    found_.repeats = grouped == 1 ? 0 : 1;
    return grouped && native_.number(argument(last_, "dropout_p")) == 0;
  }

  static bool isProduct(Node* node) {
    return isAnyOf(node, {"aten::matmul", "aten::bmm"}) && node->inputs().size() == 2;
  }

  // The node that made the first input of the earliest step, if nothing else reads that.
  Node* before() const {
    Value* value = found_.steps.back()->input(0);
    return soleUser(value) && value->node()->owningBlock() == last_->owningBlock() &&
                   !native_.aliasing.isPinned(value)
               ? value->node()
               : last_->owningBlock()->param_node();
  }

  bool takeIf(bool holds) {
    if (holds) found_.steps.push_back(before());
    return holds;
  }

  bool isFloat32(Value* dtype) const {
    return dtype->mustBeNone() || native_.number(dtype) == static_cast<int>(at::kFloat);
  }

  // matmul treats a vector otherwise.
  bool isMatrix(Value* operand) const {
    Node* node = operand->node();
    const auto dim = [&](size_t input) {
      return is(node, "aten::transpose") ? native_.number(node->input(input)) : std::nullopt;
    };
    return native_.shapes.extentsOf(operand).value_or(Extents()).size() >= 2 ||
           (dim(1) && dim(2) && (std::max(dim(1), dim(2)) >= 1 || std::min(dim(1), dim(2)) <= -2));
  }

  bool matchSpelledOut() {
    if (!isProduct(last_)) return false;
    while (takeIf(is(before(), "aten::to") && before()->schema().overload_name() == "dtype" &&
                  isFloat32(before()->input(1)))) {
    }
    Node* softmax = before();
    if (!takeIf(is(softmax, "aten::softmax") && softmax->inputs().size() == 3 &&
                isFloat32(softmax->input(2))))
      return false;
    const bool isCast = found_.steps.size() > 2 || !softmax->input(2)->mustBeNone();
    found_.masking = runtime::Masking::Add;
    found_.castsMask = takeIf(matchMask(before())) && isCast && found_.masking == runtime::Masking::Add &&
                       !native_.shapes.isFloat32(found_.mask);
    double scale = 1;
    for (Node* node; isAnyOf(node = before(), {"aten::mul", "aten::mul_", "aten::div", "aten::div_"}) &&
                     node->inputs().size() == 2 &&
                     takeIf(std::isnormal(native_.number(node->input(1)).value_or(0)));)
      scale *= std::pow(*native_.number(node->input(1)), functionalName(node) == "aten::mul" ? 1 : -1);
    found_.scale = scale;
    Node* product = before();
    if (!takeIf(isProduct(product)) || native_.shapes.fromEnd(softmax->input(0), softmax->input(1)) != -1)
      return false;
    found_.query = product->input(0), found_.value = last_->input(1);
    if (!isMatrix(found_.query) || !isMatrix(product->input(1)) || !isMatrix(found_.value) ||
        !isStable(product->input(1)))
      return false;
    found_.key = transposed(product->input(1));
    return true;
  }

  bool matchMask(Node* node) {
    if (node->inputs().size() != 3 || !isTensor(node->input(1)) || !native_.number(node->input(2)))
      return false;
    const bool fills = functionalName(node) == "aten::masked_fill";
    if (!fills && (functionalName(node) != "aten::add" || native_.number(node->input(2)) != 1 ||
                   native_.number(node->input(1))))
      return false;
    found_.mask = node->input(1);
    found_.masking = fills ? runtime::Masking::Fill : runtime::Masking::Add;
    found_.fill = *native_.number(node->input(2));
    return true;
  }

  Value* transposed(Value* keys) {
    Node* node = keys->node();
    if (is(node, "aten::transpose")) {
      const auto first = native_.shapes.fromEnd(keys, node->input(1)),
                 second = native_.shapes.fromEnd(keys, node->input(2));
      if (first && second && *first + *second == -3) return node->input(0);
    }
    return Builder::before(last_).call("aten::transpose", {keys, -2, -1});
  }

  // reshape(expand(unsqueeze(x, 2), [b, h, n, s, d]), [b, h * n, s, d]) gives x and n.
  std::pair<Value*, int64_t> unrepeated(Value* value) const {
    Node* reshape = value->node();
    Node* expand = isAnyOf(reshape, {"aten::reshape", "aten::view"}) ? reshape->input(0)->node() : reshape;
    Node* unsqueeze = is(expand, "aten::expand") ? expand->input(0)->node() : expand;
    if (expand == reshape || unsqueeze == expand || !is(unsqueeze, "aten::unsqueeze")) return {value, 1};
    Value* source = unsqueeze->input(0);
    const auto own = native_.shapes.extentsOf(source), wide = native_.shapes.extentsOf(expand->output());
    if (!own || !wide || own->size() != 4 || wide->size() != 5 || (*wide)[2].number() < 1 ||
        native_.shapes.fromEnd(unsqueeze->output(), unsqueeze->input(1)) != -3 || !isStable(source) ||
        !isStable(value))
      return {value, 1};
    const auto& e = *own;
    const bool repeats = *wide == Extents{e[0], e[1], (*wide)[2], e[2], e[3]} &&
                         native_.shapes.extentsOf(value) == Extents{e[0], e[1] * (*wide)[2], e[2], e[3]};
    return repeats ? std::pair(source, (*wide)[2].factor) : std::pair(value, int64_t{1});
  }

  void shareRepeatedHeads() {
    const auto [key, repeats] = unrepeated(found_.key);
    const auto [value, valueRepeats] = unrepeated(found_.value);
    if (found_.repeats != 1 || repeats != valueRepeats ||
        native_.shapes.extentsOf(found_.query).value_or(Extents()).size() < 3)
      return;
    found_.key = key, found_.value = value, found_.repeats = repeats;
  }

  Node* last_;
  NativeGraph& native_;
  FoundAttention found_;
};

// The products are rounded only if the layers before them are, so that the accuracy search has a say.
bool comesFromInt8Layer(Value* value, NativeGraph& native) {
  for (int step = 0; step < kMostStepsToProjection && !value->node()->inputs().empty(); ++step) {
    Node* node = value->node();
    if (hasRule(node, Rule::Weighted))
      return native.records.contains(node) &&
             native.records.at(node)->format.activations != ActivationMode::Float;
    value = node->kind() == prim::ListConstruct ? node->inputs().back() : node->input(0);
  }
  return false;
}

}  // namespace

void callAttention(NativeGraph& native) {
  for (Node* node : native.seesLayout ? std::vector<Node*>() : allNodes(native.graph)) {
    const auto found = AttentionMatcher(node, native).match();
    if (!found) continue;
    const bool mayRound =
        std::ranges::all_of(std::array{found->query, found->key, found->value},
                            [&](Value* operand) { return comesFromInt8Layer(operand, native); });
    Builder builder = Builder::before(node);
    Value* mask = found->castsMask ? builder.toDtype(found->mask, at::kFloat) : found->mask;
    Value* result = builder.call(
        "jitquant::attention",
        {found->query, found->key, found->value, mask ? Operand(mask) : IValue(), codeOf(found->masking),
         found->fill, found->scale, found->isCausal, found->repeats, mayRound});
    for (Node* step : found->steps) native.noteTakenIn(step, result->node());
    native.replace(node->output(), result);
    for (Node* step : found->steps | std::views::drop(1)) native.remove(step);
  }
}

}  // namespace jitquant
