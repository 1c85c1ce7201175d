// Decides what each observer call becomes, and works out its qparams for each instance. Nothing is changed.
#pragma once

#include "compat/sites.h"
#include "observe/observer.h"

namespace jitquant {

struct Replacement {
  enum class Kind { Nothing, Pair, Triple, Float16, Table };

  Kind kind = Kind::Nothing;
  ObserverSpec spec;
  std::vector<QParams> qparams;  // Pair: one for each instance
};

// What an observer that saw no data becomes. People convert uncalibrated modules to look at the graph.
enum class IfUncalibrated { Pair, Nothing };

// One for each of the method's sites.
std::vector<Replacement> chooseReplacements(const ObservedClass& owner, const ObservedMethod& method,
                                            QuantType type, IfUncalibrated uncalibrated, Warnings& warnings);

}  // namespace jitquant
