#include "transforms/writes.h"

namespace jitquant {

void privatizeWrites(Graph& graph, Aliasing::QuantPairs pairs) {
  Aliasing::forEachNearlyPrivate(graph, pairs, [](const Aliasing::NearlyPrivate& found) {
    for (const Use& use : found.laterReaders) use.user->replaceInput(use.offset, found.result);
  });
}

}  // namespace jitquant
