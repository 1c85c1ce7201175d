#include "backend/native/calls.h"

namespace jitquant {

Value* insertWithEpilogue(Builder& builder, std::string_view kind, std::vector<Operand> arguments) {
  arguments.insert(arguments.end(), {codeOf(runtime::Activation::None), 0.0, 0.0,
                                     codeOf(runtime::Combine::None), IValue(), IValue(), IValue(), true});
  return builder.call(kind, arguments);
}

bool hasEpilogue(const Node* node) {
  return isLayerCall(node) || isAnyOf(node, {"jitquant::elementwise", "jitquant::group_norm",
                                             "jitquant::pool", "jitquant::resize", "jitquant::cat"});
}

bool isLayerCall(const Node* node) {
  return isAnyOf(node, {"jitquant::linear", "jitquant::conv"});
}

int64_t dimsOf(Node* call) {
  if (is(call, "jitquant::linear")) return 0;
  if (is(call, "jitquant::conv")) return geometryOf(call).dims;
  if (Value* windows = argument(call, "windows"))
    return torch::jit::toIValue(windows)->toIntList().size() / runtime::Geometry::kFieldsOfWindow;
  return *torch::jit::constant_as<int64_t>(argument(call, "dims"));
}

std::optional<int64_t> imageDimsOf(Value* value) {
  return hasEpilogue(value->node()) && dimsOf(value->node()) > 0 ? std::optional(dimsOf(value->node()))
                                                                 : std::nullopt;
}

void setArgument(Node* call, std::string_view name, const Operand& operand) {
  const size_t index = *call->schema().argumentIndexWithName(name);
  call->replaceInput(index, operand.value ? operand.value : Builder::before(call).constant(operand.constant));
}

runtime::Geometry geometryOf(const Conv& conv) {
  runtime::Geometry geometry{conv.transposed,    conv.batched,        conv.groups,
                             conv.inputChannels, conv.outputChannels, conv.dims};
  for (int64_t d = 0; d < conv.dims; ++d) {
    geometry.windows[runtime::kAxes - conv.dims + d] = {
        conv.window[d], conv.stride[d], conv.dilation[d], conv.padding[d],
        conv.padding[d] - (conv.transposed ? conv.outputPadding[d] : 0)};
  }
  return geometry;
}

runtime::Geometry geometryOf(Node* call) {
  return runtime::Geometry::from(torch::jit::toIValue(argument(call, "geometry"))->toIntVector());
}

}  // namespace jitquant
