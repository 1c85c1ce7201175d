// Calls of the runtime's ops, whose arguments later passes fill in by name.
#pragma once

#include "ir/builder.h"
#include "ops/conv.h"
#include "runtime/geometry.h"

namespace jitquant {

// Appends an epilogue that does nothing, and gives contiguous floats.
Value* insertWithEpilogue(Builder& builder, std::string_view kind, std::vector<Operand> arguments);

bool hasEpilogue(const Node* node);
bool isLayerCall(const Node* node);  // linear or conv

// Of a call with an epilogue: the number of dimensions after the channels.
int64_t dimsOf(Node* call);
// The same for the result of such a call, if it has any.
std::optional<int64_t> imageDimsOf(Value* value);

void setArgument(Node* call, std::string_view name, const Operand& operand);

template <typename Enum>
Enum enumArgument(Node* call, std::string_view name) {
  return static_cast<Enum>(*torch::jit::constant_as<int64_t>(argument(call, name)));
}

template <typename Enum>
int64_t codeOf(Enum value) {
  return static_cast<int64_t>(value);
}

runtime::Geometry geometryOf(const Conv& conv);
runtime::Geometry geometryOf(Node* call);

}  // namespace jitquant
