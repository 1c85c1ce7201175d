#include "ir/marks.h"

namespace jitquant {
namespace {

struct Marks {
  Symbol deferred = Symbol::attr("jitquant_deferred"), packing = Symbol::attr("jitquant_packing"),
         unpacking = Symbol::attr("jitquant_unpacking"), generation = Symbol::attr("jitquant_generation"),
         channelScaling = Symbol::attr("jitquant_channel_scaling");
};

const Marks& marks() {
  static const Marks all;
  return all;
}

}  // namespace

Value* markDeferred(Value* call) {
  call->node()->i_(marks().deferred, 1);
  return call;
}

bool isMarkedDeferred(const Node* node) {
  return node->hasAttribute(marks().deferred);
}

Value* markPacking(Value* call, const std::string& variant) {
  call->node()->s_(marks().packing, variant);
  return call;
}

std::optional<std::string> packingVariant(const Node* node) {
  return node->hasAttribute(marks().packing) ? std::optional(node->s(marks().packing)) : std::nullopt;
}

Value* markUnpacking(Value* call) {
  call->node()->i_(marks().unpacking, 1);
  return call;
}

bool isMarkedUnpacking(const Node* node) {
  return node->hasAttribute(marks().unpacking);
}

Value* markChannelScaling(Value* call) {
  call->node()->i_(marks().channelScaling, 1);
  return call;
}

bool isMarkedChannelScaling(const Node* node) {
  return node->hasAttribute(marks().channelScaling);
}

Value* markGeneration(Value* call, int generation) {
  if (generation > 1) call->node()->i_(marks().generation, generation);
  return call;
}

int markedGeneration(const Node* node) {
  return node->hasAttribute(marks().generation) ? static_cast<int>(node->i(marks().generation)) : 1;
}

}  // namespace jitquant
