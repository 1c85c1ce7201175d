#include "quant/flow.h"

#include "ops/activation.h"
#include "ops/table.h"

namespace jitquant {
namespace {

// A mean of more values is much smaller than they are, and so deserves a range of its own.
constexpr int64_t kLargestInheritingWindow = 9;

}  // namespace

bool Flow::isStaticLayer(Node* node) const {
  const auto found = layers_.find(node);
  return found != layers_.end() && found->second->has(Precision::Static);
}

bool Flow::passesInt8(Node* node) {
  const Op* op = opOf(node);
  if (!op || (op->rule != Rule::Exact && !op->keepsPrecision) || node->outputs().empty()) return false;
  if (aliasing_.isPinned(node->output(0)) || whyNot(node, formatOf(Precision::Static), backend_, statics_))
    return false;
  if (op->rule == Rule::Exact || op->family != Family::Pool) return true;
  const auto window = statics_.ints(argument(node, "kernel_size"));
  return window && c10::multiply_integers(*window) <= kLargestInheritingWindow;
}

bool Flow::isWanted(Value* value) {
  if (const auto found = wanted_.find(value->unique()); found != wanted_.end()) return found->second;
  const bool wanted = std::ranges::any_of(value->uses(), [&](const Use& use) { return isWantedBy(use); });
  return wanted_[value->unique()] = wanted;
}

bool Flow::isWantedBy(const Use& use) {
  if (Value* output = branchOutputOf(use)) return isWanted(output);
  if (!isActivationUse(use)) return false;
  return isStaticLayer(use.user) ||
         (passesInt8(use.user) &&
          std::ranges::any_of(use.user->outputs(), [&](Value* output) { return isWanted(output); }));
}

Reason whyNot(Node* node, const Format& format, const Backend& backend, StaticValues& statics) {
  const Reason reason = guardOf(node, statics);
  return reason ? reason : backend.exceedsLimits(node, format, statics);
}

}  // namespace jitquant
