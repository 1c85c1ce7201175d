// Copies of values and modules that keep what is shared, shared.
#pragma once

#include "ir/program.h"

namespace jitquant {

// Deep copies in which views of one storage stay views of one storage.
class ValueCopier {
 public:
  IValue copy(const IValue& value);

 private:
  void copyTensorsIn(const IValue& value);

  IValue::HashIdentityIValueMap copies_;
  std::unordered_map<const c10::StorageImpl*, c10::Storage> storages_;
};

// A deep copy with types of its own. Unlike Module::clone it keeps hooks, and takes instances that
// lack a slot of their type, which torch's prepare_jit leaves behind.
Module cloneModule(const Module& module);

}  // namespace jitquant
