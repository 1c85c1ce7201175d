#include "backend/native/passes.h"
#include "ir/marks.h"
#include "ops/table.h"

namespace jitquant {
namespace {

constexpr size_t kMostReadersOfNorm = 3;

// input * gains + offsets, along the last dimension.
struct Scaling {
  Value *input, *gains, *offsets;
  int64_t width;
};

std::optional<Scaling> matchScaling(Node* node, NativeGraph& native) {
  const auto of = [&](Value* input, Value* gains, Value* offsets) -> std::optional<Scaling> {
    if (is(gains->node(), "aten::expand_as") && gains->node()->input(1) == input)
      gains = gains->node()->input(0);
    const auto width = native.vectorWidth(gains);
    if (width <= 1 || (offsets && native.vectorWidth(offsets) != width) || !native.shapes.isFloat32(input))
      return std::nullopt;
    return Scaling{input, gains, offsets, *width};
  };
  if (is(node, "aten::addcmul") && native.number(node->input(3)) == 1)
    return of(node->input(1), node->input(2), node->input(0));
  if (!is(node, "aten::mul") || node->inputs().size() != 2) return std::nullopt;
  const auto first = of(node->input(0), node->input(1), nullptr);
  return first ? first : of(node->input(1), node->input(0), nullptr);
}

// The scaling after an `affine` argument, which may be None.
Value* compose(Builder& builder, Value* affine, const Scaling& scaling) {
  Value* gains = builder.reuse(scaling.gains);
  Value* offsets = scaling.offsets ? builder.reuse(scaling.offsets) : nullptr;
  if (affine->mustBeNone()) return insertAffine(builder, gains, offsets);
  const auto scaled = [&](int64_t row) {
    return builder.call("aten::mul", {builder.call("aten::select", {affine, 0, row}), gains});
  };
  return insertAffine(builder, scaled(0),
                      offsets ? builder.call("aten::add", {scaled(1), offsets, 1}) : scaled(1));
}

// Readers of only its shape can read its input instead.
bool isReadOnlyBy(Value* value, const std::function<bool(const Use&)>& takes) {
  return std::ranges::all_of(value->uses(),
                             [&](const Use& use) { return hasRule(use.user, Rule::Metadata) || takes(use); });
}

bool isLinearInput(const Use& use) {
  return is(use.user, "jitquant::linear") && use.offset == 0;
}

// A scaling becomes a call of `norm`: part of the one before it, or one of its own if linear layers will take
// it in.
void callScaling(Node* node, const Scaling& scaling, NativeGraph& native) {
  Node* norm = scaling.input->node();
  Builder builder = Builder::before(node);
  const bool extends =
      is(norm, "jitquant::norm") && !native.aliasing.isWritten(scaling.input) &&
      !native.aliasing.isPinned(scaling.input) && native.staysUntil(norm->input(0), norm, node) &&
      isReadOnlyBy(scaling.input, [&](const Use& use) {
        return use.user == node || (is(use.user, "aten::expand_as") && soleUser(use.user->output()) == node);
      });
  const auto affine = extends ? native.statics.tensor(norm->input(2)) : std::nullopt;
  if (affine ? affine->size(1) != scaling.width : !extends && !isReadOnlyBy(node->output(), isLinearInput))
    return;
  // A product can also widen a last dimension of one. That is not so after a norm, or in smoothing.
  const auto extents = native.shapes.extentsOf(scaling.input);
  const bool isWide = extents && !extents->empty() && extents->back().number() == scaling.width;
  if (!is(norm, "jitquant::norm") && !isWide && !isMarkedChannelScaling(node)) return;

  Value* result =
      extends ? builder.call("jitquant::norm", {norm->input(0), norm->input(1),
                                                compose(builder, norm->input(2), scaling), norm->input(3)})
              : builder.call("jitquant::norm", {scaling.input, codeOf(runtime::Norm::None),
                                                compose(builder, builder.constant(IValue()), scaling), 0.0});
  if (extends) native.passTakenIn(norm, result->node());
  native.noteTakenIn(node, result->node());
  native.replace(node->output(), result);
}

void moveIntoReaders(Node* norm, NativeGraph& native) {
  Value *input = norm->input(0), *output = norm->output();
  const auto takes = [&](const Use& use) {
    return isLinearInput(use) && native.staysUntil(input, norm, use.user) &&
           argument(use.user, "affine")->mustBeNone();
  };
  const std::vector<Use> uses = output->uses();
  if (native.aliasing.isPinned(output) || native.aliasing.isWritten(output) ||
      native.aliasing.isPinned(input))
    return;
  for (const Use& use : uses) {
    if (hasRule(use.user, Rule::Metadata) && !native.aliasing.isWritten(input))
      use.user->replaceInput(use.offset, input);
  }
  if (output->uses().size() > kMostReadersOfNorm || !std::ranges::all_of(output->uses(), takes)) return;
  for (const Use& use : std::vector(output->uses())) {
    for (const char* name : {"input", "norm", "affine", "eps"})
      setArgument(use.user, name, argument(norm, name));
    native.passTakenIn(norm, use.user);
  }
}

void takeInPadding(Node* call, NativeGraph& native) {
  Node* pad = call->input(0)->node();
  if (!hasFamily(pad, Family::Pad) || guardOf(pad, native.statics) || native.statics.isLate(pad->input(1)))
    return;
  const auto amounts = native.statics.ints(pad->input(1));
  runtime::Geometry geometry = geometryOf(call);
  if (!amounts || amounts->size() % 2 != 0 || std::ssize(*amounts) > 2 * geometry.dims ||
      geometry.transposed || std::ranges::any_of(*amounts, [](int64_t amount) { return amount < 0; }) ||
      !native.staysUntil(pad->input(0), pad, call) || !native.staysUntil(pad->output(), pad, call))
    return;
  for (size_t i = 0; i < amounts->size(); ++i) {
    runtime::Window& window = geometry.windows[runtime::kAxes - 1 - i / 2];
    (i % 2 ? window.after : window.before) += (*amounts)[i];
  }
  if (!geometry.isValid()) return;
  setArgument(call, "geometry", geometry.fields());
  call->replaceInput(0, pad->input(0));
}

// Calls read any layout, or copy just what they must.
void skipCopies(Node* call, NativeGraph& native) {
  const size_t inputs = is(call, "jitquant::attention")                   ? 3
                        : isLayerCall(call) || is(call, "jitquant::norm") ? 1
                                                                          : 0;
  for (size_t i = 0; i < inputs; ++i) {
    for (Node* copy; is(copy = call->input(i)->node(), "aten::contiguous") &&
                     native.staysUntil(copy->input(0), copy, call) &&
                     native.staysUntil(copy->output(), copy, call);)
      call->replaceInput(i, copy->input(0));
  }
}

}  // namespace

void fillPrologues(NativeGraph& native) {
  for (Node* node : allNodes(native.graph)) {
    skipCopies(node, native);
    if (is(node, "jitquant::conv")) takeInPadding(node, native);
    if (const auto scaling = native.seesLayout ? std::nullopt : matchScaling(node, native))
      callScaling(node, *scaling, native);
  }
  native.removeDeadCode();
  for (Node* node : allNodes(native.graph)) {
    skipCopies(node, native);
    if (is(node, "jitquant::norm")) moveIntoReaders(node, native);
  }
}

}  // namespace jitquant
