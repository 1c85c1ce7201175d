#include "ops/einsum.h"

namespace jitquant {
namespace {

// Empty for a diagonal, and for an ellipsis that does not lead.
std::optional<Subscripts> parseSubscripts(std::string text) {
  const bool hasEllipsis = text.starts_with("...");
  if (hasEllipsis) text.erase(0, 3);
  const bool isPlain = std::ranges::all_of(
      text, [&](unsigned char label) { return std::isalpha(label) && std::ranges::count(text, label) == 1; });
  return isPlain ? std::optional(Subscripts{text, hasEllipsis}) : std::nullopt;
}

}  // namespace

std::optional<Contraction> parseEinsum(Node* einsum, StaticValues& statics) {
  const auto equation = statics.isLate(einsum->input(0)) ? std::nullopt : statics.get(einsum->input(0));
  Node* list = einsum->input(1)->node();
  if (!equation || !equation->isString() || list->kind() != prim::ListConstruct ||
      list->inputs().size() != 2 || !soleUser(list->output()))
    return std::nullopt;
  std::string text = equation->toStringRef();
  std::erase(text, ' ');
  const size_t comma = text.find(','), arrow = text.find("->");
  if (comma >= arrow) return std::nullopt;
  const auto left = parseSubscripts(text.substr(0, comma));
  const auto right = parseSubscripts(text.substr(comma + 1, arrow - comma - 1));
  if (!left || !right) return std::nullopt;
  const bool hasEllipsis = left->hasEllipsis || right->hasEllipsis;
  std::string both = left->labels + right->labels, unsummed = both;
  std::erase_if(unsummed, [&](char label) { return left->has(label) && right->has(label); });
  std::ranges::sort(unsummed);
  const auto result =
      arrow == text.npos ? Subscripts{unsummed, hasEllipsis} : parseSubscripts(text.substr(arrow + 2));
  if (!result || result->hasEllipsis != hasEllipsis ||
      !std::ranges::all_of(unsummed, [&](char label) { return result->has(label); }))
    return std::nullopt;

  Contraction found{list->input(0), list->input(1), *left, *right, *result};
  for (const char label : result->labels) {
    if (both.find(label) == both.npos) return std::nullopt;
    (!right->has(label) ? found.m : !left->has(label) ? found.n : found.batch) += label;
  }
  std::ranges::copy_if(left->labels, std::back_inserter(found.k),
                       [&](char label) { return !result->has(label); });
  return found.k.empty() ? std::nullopt : std::optional(found);
}

Extent sizeAtLabel(Value* tensor, const Subscripts& subscripts, char label, Shapes& shapes) {
  if (subscripts.hasEllipsis) return shapes.sizeOf(tensor, subscripts.fromEnd(label));
  return shapes.extentsAtRank(tensor, std::ssize(subscripts.labels))[subscripts.labels.find(label)];
}

}  // namespace jitquant
