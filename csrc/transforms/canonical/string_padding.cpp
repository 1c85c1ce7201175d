#include "ops/conv.h"
#include "transforms/canonical/canonicalize.h"

namespace jitquant {

void resolveStringPadding(Graph& graph, StaticValues& statics) {
  for (Node* node : allNodes(graph)) {
    auto conv = convOf(node, statics);
    if (!conv || (conv->paddingMode != "same" && conv->paddingMode != "valid")) continue;
    std::vector<Margin> oneSided;
    for (int64_t d = 0; d < conv->dims; ++d) {
      const int64_t total = conv->paddingMode == "same" ? conv->dilation[d] * (conv->window[d] - 1) : 0;
      conv->padding.push_back(total / 2);
      oneSided.push_back({0, total % 2});
    }
    Builder builder = Builder::before(node);
    node->output()->replaceAllUsesWith(
        insertConv(builder, insertZeroPad(builder, node->input(0), oneSided), node, *conv));
    node->destroy();
  }
}

}  // namespace jitquant
