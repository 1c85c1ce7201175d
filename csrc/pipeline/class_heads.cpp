#include "pipeline/class_heads.h"

#include <cctype>

#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

// The two innermost names of the layer's path, in lower case. The indices of a Sequential are no names.
std::string innermostNames(Node* layer) {
  std::vector<std::string> names{"", ""};
  std::istringstream path(pathOf(layer));
  for (std::string name; std::getline(path, name, '.');) {
    if (name.find_first_not_of("0123456789") != std::string::npos) names.push_back(name);
  }
  std::string text = names[names.size() - 2] + "." + names.back();
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

bool mentions(const std::string& text, std::initializer_list<const char*> words) {
  return std::ranges::any_of(words, [&](const char* word) { return text.find(word) != std::string::npos; });
}

bool readsPooledFeatures(Node* layer, StaticValues& statics) {
  Node* source = layer->input(is(layer, "aten::addmm") ? 1 : 0)->node();
  while (hasTrait(source, Trait::Reshapes) || isAnyOf(source, {"aten::dropout", "aten::layer_norm"}))
    source = source->input(0)->node();
  if (is(source, "aten::mean") && source->inputs().size() > 2) {
    const auto dims = statics.ints(source->input(1));
    return dims && dims->size() > 1;
  }
  if (!isAnyOf(source,
               {"aten::adaptive_avg_pool1d", "aten::adaptive_avg_pool2d", "aten::adaptive_avg_pool3d"}))
    return false;
  // A scripted pool computes its sizes from the input's, and nearly always asks for one pixel.
  const auto sizes = statics.ints(source->input(1));
  return !sizes || std::ranges::all_of(*sizes, [](int64_t size) { return size == 1; });
}

// Of a matrix product; 0 if its weight is not known.
int64_t outputWidth(Node* layer, StaticValues& statics) {
  if (hasFamily(layer, Family::Conv)) return 0;
  const auto weight = statics.tensor(layer->input(is(layer, "aten::addmm") ? 2 : 1));
  return weight && weight->dim() == 2 ? weight->size(is(layer, "aten::linear") ? 0 : 1) : 0;
}

}  // namespace

int64_t vocabularySize(const Program& program, StaticValues& statics) {
  int64_t rows = 0;
  for (const Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) {
      const auto table = is(node, "aten::embedding") ? statics.tensor(node->input(0)) : std::nullopt;
      if (table && table->dim() == 2) rows = std::max(rows, table->size(0));
    }
  }
  return rows;
}

bool isClassHead(Node* layer, int64_t vocabulary, StaticValues& statics) {
  const std::string names = innermostNames(layer);
  if (mentions(names, {"class", "cls", "logit", "lm_head", "ctc", "vocab"})) return true;
  if (vocabulary > 0 && outputWidth(layer, statics) == vocabulary) return true;
  return !mentions(names, {"embed", "proj", "feature", "regress", "box"}) &&
         readsPooledFeatures(layer, statics);
}

}  // namespace jitquant
