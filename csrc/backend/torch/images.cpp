#include "backend/torch/after_kernels.h"

namespace jitquant {
namespace {

constexpr int64_t kImageChannels = 4;

// A batch would go to qnnpack's own threads, which then compete with torch's.
constexpr const char* kInterleave = R"(
def f(image: Tensor) -> Tensor:
    result = image
    if image.numel() >= 16384 and image.dim() == 4 and image.size(0) == 1 and image.is_contiguous():
        pixels = torch.channel_shuffle(image.view([1, -1, 1, 1]), image.size(1))
        result = pixels.view([1, image.size(2), image.size(3), image.size(1)]).permute([0, 3, 1, 2])
    return result
)";

}  // namespace

void interleaveImages(Graph& graph, const BatchChecks& checks, StaticValues& statics) {
  for (Node* node : allNodes(graph)) {
    if (!isAnyOf(node, {"quantized::conv2d", "quantized::conv2d_relu"})) continue;
    Node* source = checks.beforeAdding(node->input(0))->node();
    Node* packing = node->input(1)->node();
    if (!is(source, "aten::quantize_per_tensor") || statics.number(argument(packing, "groups")) != 1)
      continue;
    const int64_t channels = statics.tensor(packing->input(0))->size(1);
    if (channels > 1 && channels <= kImageChannels)
      node->replaceInput(0, Builder::before(node).script(kInterleave, {node->input(0)}));
  }
}

}  // namespace jitquant
