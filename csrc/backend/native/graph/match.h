// What a read-only matcher returns. There are three answers:
//
//   if (!is(node, "aten::cat")) return {};                               // not this pattern: nothing to say
//   if (parts > kMax) return Declined{"it has more than eight parts"};   // the report shows the reason
//   return FoundCat{...};
#pragma once

#include "ir/graph.h"

namespace jitquant::native {

struct Declined {
  std::string reason;
};

template <typename Found>
struct Match {
  Match() = default;
  Match(Found found) : found(std::move(found)) {}
  Match(Declined declined) : reason(std::move(declined.reason)) {}

  std::optional<Found> found;
  Reason reason;
};

// The reasons that many passes share.
inline const Declined kLayoutIsObserved{"later code depends on the strides of its result"};
inline const Declined kChangedInPlace{"one of its tensors is changed in place"};
inline const Declined kMayNotBeFloat32{"its input is not known to be float32"};
inline const Declined kArgumentsVary{"its arguments are not constant"};

}  // namespace jitquant::native
