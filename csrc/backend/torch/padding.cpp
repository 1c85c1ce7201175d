#include "analysis/aliasing.h"
#include "backend/torch/layout.h"
#include "backend/torch/margins.h"
#include "backend/torch/speed.h"
#include "ops/activation.h"
#include "ops/conv.h"
#include "ops/table.h"
#include "ops/traits.h"

namespace jitquant {
namespace {

// The conv's own padding plus that of a zero pad before it, and the tensor that both apply to.
std::pair<Value*, std::vector<Margin>> totalPadding(Node* node, const Conv& conv, StaticValues& statics,
                                                    const Aliasing& aliasing) {
  std::vector<Margin> margins;
  for (int64_t amount : conv.padding) margins.push_back({amount, amount});
  Node* pad = node->input(0)->node();
  if (!hasFamily(pad, Family::Pad) || guardOf(pad, statics) || !soleUser(pad->output()) ||
      aliasing.isPinned(pad->input(0)) || (aliasing.isWritten(pad->input(0)) && !soleUser(pad->input(0)))) {
    return {node->input(0), margins};
  }
  const auto amounts = statics.ints(pad->input(1));
  if (!amounts || std::ssize(*amounts) > 2 * conv.dims ||
      std::ranges::any_of(*amounts, [](int64_t n) { return n < 0; })) {
    return {node->input(0), margins};
  }
  for (size_t i = 0; i < amounts->size() / 2; ++i) {
    margins[conv.dims - 1 - i].before += (*amounts)[2 * i];
    margins[conv.dims - 1 - i].after += (*amounts)[2 * i + 1];
  }
  return {pad->input(0), margins};
}

constexpr const char* kHasNoPositions = R"(
def f(y: Tensor, dims: int) -> bool:
    return y.size(-1) * y.size(-min(dims, 2)) * y.size(-dims) == 0
)";

// Puts `result` in the conv's place, with `cut` applied after the conv's activation.
void replaceConv(Node* node, Value* result, int64_t dims, StaticValues& statics,
                 const std::function<Value*(Builder&, Value*)>& cut) {
  Node* activation = fusedActivation(node, statics);
  node->output()->replaceAllUsesWith(result);
  Value* whole = activation ? activation->output() : result;
  Builder builder = Builder::after(whole->node());
  interpose(whole, [&] {
    Value* kept = cut(builder, whole);
    builder.when(builder.script(kHasNoPositions, {kept, dims}), [](Builder& arm) {
      arm.raise("the padded input of a convolution is smaller than its window");
    });
    return kept;
  });
}

// A centred window that is larger, with zeros on one side, reads the same inputs as one-sided padding.
// That costs far less than padding the input. An odd size leaves one output too many, which is cut off.
bool growWindow(Node* node, Value* input, const Conv& conv, const std::vector<Margin>& margins,
                StaticValues& statics) {
  Conv grown = conv;
  std::vector<Margin> zeros;
  for (int64_t d = 0; d < conv.dims; ++d) {
    grown.window[d] += 2;
    grown.padding[d] = grown.window[d] / 2;
    const int64_t offset = grown.padding[d] - margins[d].before;
    if (offset < 0 || offset > 2 || margins[d].before + margins[d].after >= conv.window[d]) return false;
    zeros.push_back({offset, 2 - offset});
  }
  if (!conv.isDepthwise() || !hasFastKernel(grown)) return false;
  Builder builder = Builder::before(node);
  Value* weight = insertZeroPad(builder, node->input(1), zeros);
  Value* result = insertConv(builder, input, node, grown);
  result->node()->replaceInput(1, weight);
  replaceConv(node, result, conv.dims, statics, [&](Builder& cutter, Value* value) {
    for (int64_t d = 0; d < conv.dims; ++d) {
      value = insertCrop(cutter, value, input, d - conv.dims,
                         margins[d].before + margins[d].after - conv.window[d], conv.stride[d]);
    }
    return value;
  });
  return true;
}

// One more row or column in the window evens out one-sided padding. On the few channels of an image,
// that costs less than a padded copy.
bool evenOutWindow(Node* node, Value* input, Conv conv, const std::vector<Margin>& margins) {
  constexpr int64_t kMaxChannels = 4;
  if (conv.groups != 1 || conv.inputChannels > kMaxChannels) return false;
  std::vector<Margin> zeros;
  for (int64_t d = 0; d < conv.dims; ++d) {
    conv.padding[d] = std::max(margins[d].before, margins[d].after);
    zeros.push_back({conv.padding[d] - margins[d].before, conv.padding[d] - margins[d].after});
    const int64_t growth = zeros[d].before + zeros[d].after;
    if (growth > 1 || conv.dilation[d] != 1 || conv.padding[d] >= conv.window[d] || conv.stride[d] == 1)
      return false;
  }
  Builder builder = Builder::before(node);
  const int padding = *node->schema().argumentIndexWithName("padding");
  node->replaceInput(0, input);
  node->replaceInput(1, insertZeroPad(builder, node->input(1), zeros));
  node->replaceInput(padding, builder.constant(conv.padding));
  return true;
}

// The fast grouped kernels want a padding of half the window. Where that is more than was asked for,
// the input is padded up to a whole stride more, and the extra outputs are cut off. Any size works.
void centreWindow(Node* node, Value* input, Conv conv, std::vector<Margin> margins, StaticValues& statics) {
  std::vector<Margin> cuts(conv.dims);
  for (int64_t d = 0; d < conv.dims; ++d) {
    conv.padding[d] = conv.window[d] / 2;
    for (const auto side : {&Margin::before, &Margin::after}) {
      const int64_t excess = std::max<int64_t>(conv.padding[d] - margins[d].*side, 0);
      cuts[d].*side = (excess + conv.stride[d] - 1) / conv.stride[d];
      margins[d].*side += cuts[d].*side * conv.stride[d] - conv.padding[d];
    }
  }
  if (!hasFastKernel(conv)) return;

  Builder builder = Builder::before(node);
  replaceConv(node, insertConv(builder, insertZeroPad(builder, input, margins), node, conv), conv.dims,
              statics, [&](Builder& cutter, Value* value) {
                for (int64_t d = 0; d < conv.dims; ++d) {
                  if (cuts[d].before == 0 && cuts[d].after == 0) continue;
                  const IValue end = cuts[d].after > 0 ? IValue(-cuts[d].after) : IValue();
                  value = cutter.call("aten::slice", {value, d - conv.dims, cuts[d].before, end, 1});
                }
                return value;
              });
}

}  // namespace

void absorbPadding(Graph& graph, StaticValues& statics) {
  const Aliasing aliasing(graph);
  // An output that is cut to size is no longer contiguous.
  const bool mayCut = !codeSeesLayout(graph, aliasing);
  bool cut = false;
  for (Node* node : allNodes(graph)) {
    auto conv = convOf(node, statics);
    if (!conv || conv->transposed || !conv->paddingMode.empty()) continue;
    const auto [input, margins] = totalPadding(node, *conv, statics, aliasing);
    Conv absorbed = *conv;
    for (int64_t d = 0; d < conv->dims; ++d) absorbed.padding[d] = margins[d].before;
    const bool symmetric = std::ranges::all_of(margins, [](const Margin& m) { return m.before == m.after; });
    if (symmetric && hasFastKernel(absorbed)) {
      if (input == node->input(0)) continue;
      Builder builder = Builder::before(node);
      node->output()->replaceAllUsesWith(insertConv(builder, input, node, absorbed));
    } else if (evenOutWindow(node, input, *conv, margins)) {
      continue;
    } else if (mayCut && !hasFastKernel(*conv)) {
      cut = true;
      if (conv->stride[0] == 1 || !growWindow(node, input, *conv, margins, statics))
        centreWindow(node, input, *conv, margins, statics);
    }
  }
  if (!cut) return;
  protectViews(graph, aliasing);
  removeDeadCode(graph);
  makeResultsContiguous(graph, [](Node* node) { return hasFamily(node, Family::Conv); });
}

}  // namespace jitquant
