// Decides what each observer call becomes, and works out its qparams for each instance. Nothing is changed.
#pragma once

#include "observe/observer.h"
#include "qdq/propagate.h"
#include "qdq/sites.h"

namespace jitquant {

struct Replacement {
  enum class Kind { Nothing, Pair, Triple, Float16, Table };

  Kind kind = Kind::Nothing;
  ObserverSpec spec;
  std::vector<QParams> qparams;  // Pair: one for each instance
};

// One for each of the method's sites.
std::vector<Replacement> chooseReplacements(const ObservedClass& owner, const ObservedMethod& method,
                                            QuantType type, Target target, Warnings& warnings);

}  // namespace jitquant
