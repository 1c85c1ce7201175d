// Finds the KV caches of a method, for the two passes that extend them.
#pragma once

#include "backend/native/graph/graph.h"

namespace jitquant::native {

// cat([past, fresh], dim), where `past` is from an earlier step, and attention reads the result.
struct CacheUpdate {
  Node* cat;
  Value *past, *fresh;  // at the first step there may be no past
  int64_t dim;
};

class KvCaches {
 public:
  explicit KvCaches(NativeGraph& graph);

  // It declines if the cache may be changed in place or its strides are observed, among other things.
  Match<CacheUpdate> match(Node* cat) const;

  // Unlike `isNeverWritten`, this holds for an element of a list that the method assigns to.
  bool keepsItsValues(const Value* tensor) const;

 private:
  bool isFromEarlierStep(Value* past) const;
  bool reachesAttention(Value* cache) const;

  NativeGraph& graph_;
  bool writesSharedTensors_ = false;
  std::unordered_map<std::string, std::vector<Value*>> attributeReads_;  // of tensors that are state
};

}  // namespace jitquant::native
