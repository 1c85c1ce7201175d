#include "ir/marks.h"

namespace jitquant {
namespace {

const Symbol& deferredMark() {
  static const Symbol mark = Symbol::attr("jitquant_deferred");
  return mark;
}

const Symbol& packingMark() {
  static const Symbol mark = Symbol::attr("jitquant_packing");
  return mark;
}

}  // namespace

Value* markDeferred(Value* call) {
  call->node()->i_(deferredMark(), 1);
  return call;
}

bool isMarkedDeferred(const Node* node) {
  return node->hasAttribute(deferredMark());
}

Value* markPacking(Value* call, const std::string& variant) {
  call->node()->s_(packingMark(), variant);
  return call;
}

std::optional<std::string> packingVariant(const Node* node) {
  return node->hasAttribute(packingMark()) ? std::optional(node->s(packingMark())) : std::nullopt;
}

}  // namespace jitquant
