// Values that do not depend on a method's arguments or on state: weights, and what is computed from them.
#pragma once

#include "ir/program.h"

namespace jitquant {

class StaticValues {
 public:
  // Mutable values may be trusted only after the program's state is known.
  enum class Trust { ImmutableOnly, All };

  explicit StaticValues(const Program& program, Trust trust = Trust::All);

  // Equal for two static values that are computed alike, in any method; empty if not static.
  std::optional<size_t> identity(Value* value);
  bool isStatic(Value* value) { return identity(value).has_value(); }

  // Whether a static value is computed from a deferred call, or from an attribute that is late.
  bool isDeferred(Value* value);
  bool isLate(Value* value);

  // Empty if the value is not static, is deferred, or its computation throws.
  std::optional<IValue> get(Value* value);
  std::optional<at::Tensor> tensor(Value* value);
  std::optional<double> number(Value* value);  // also of a tensor without dimensions
  std::optional<std::vector<int64_t>> ints(Value* value);

  // The instance that a chain of GetAttr from self names.
  std::optional<Module> module(Value* value);

 private:
  using Key = std::pair<const Graph*, size_t>;
  struct Facts {
    size_t identity = 0;
    bool deferred = false, late = false;
  };
  struct KeyHash {
    size_t operator()(const Key& key) const { return c10::get_hash(key.first, key.second); }
  };

  static Key keyOf(Value* value) { return {value->owningGraph(), value->unique()}; }
  const std::optional<Facts>& facts(Value* value);
  std::optional<Facts> derive(Value* value);
  std::optional<Facts> deriveAttribute(Node* read);
  size_t intern(const std::string& description);
  size_t intern(const IValue& value);
  std::optional<std::vector<IValue>> run(Node* node);

  const Program& program_;
  Trust trust_;
  std::unordered_map<Key, std::optional<Facts>, KeyHash> facts_;
  std::unordered_map<std::string, size_t> identities_;
  std::unordered_map<size_t, IValue> values_;
};

}  // namespace jitquant
