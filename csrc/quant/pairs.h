// Writes and reads the quantize and dequantize nodes. Every path to Q/DQ goes through here.
#pragma once

#include "analysis/static_values.h"
#include "ir/builder.h"
#include "layers/placement.h"

namespace jitquant {

QParamValues uint8QParams(Builder& builder, const UInt8QParams& qparams);
QParamValues qparamsOfTensor(Builder& builder, Value* quantized);

// The scale and zero point that a method of `module` returns when the graph runs.
QParamValues qparamsFromCall(Builder& builder, Value* module, const std::string& method,
                             const std::vector<Operand>& arguments = {});

// Those that a quantize node was given.
QParamValues qparamsOfQuantize(Node* quantize);

Value* insertQuantize(Builder& builder, Value* value, const QParamValues& qparams);
Value* insertDequantize(Builder& builder, Value* quantized);
Value* insertPair(Builder& builder, Value* value, const QParamValues& qparams);

// choose_qparams, quantize and dequantize.
Value* insertTriple(Builder& builder, Value* value, Value* reduceRange, Value* dtype);

// Gives each of the uses a dequantize of its own, directly before the user.
void dequantizeEachUse(Value* quantized, const std::vector<Use>& uses);

bool isQuantize(const Node* node);

// What `value` is the dequantized copy of, or null.
Value* dequantizedFrom(Value* value);

// The quantize node of the pair, or the choose_qparams node of the triple, that ends in `value`; or null.
Node* pairQuantize(Value* value);
Node* tripleChoice(Value* value);

// Removes the pair or triple that ends in `value`, if nothing uses it.
void removeUnusedPair(Value* value);

// The node that set the qparams of a quantized tensor, or of all in a list; null if that is not one node.
Node* qparamsOrigin(Value* quantized);
std::optional<UInt8QParams> knownQParams(Value* quantized, StaticValues& statics);

}  // namespace jitquant
