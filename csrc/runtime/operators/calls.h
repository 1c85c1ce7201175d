// The ops of a native file, as a binding calls them. docs/native-format.md says what their arguments mean.
#pragma once

#include <variant>

#include "runtime/operators/context.h"
#include "runtime/schemas.h"

namespace jitquant::runtime {

using Argument = std::variant<std::monostate, Tensor, int64_t, double, bool, Sizes, std::vector<double>>;

// Reads the arguments in the order of the schema. Those that an op of format 1 lacks are empty or zero.
class Arguments {
 public:
  explicit Arguments(std::span<const Argument> all) : rest_(all) {}

  template <typename T>
  std::optional<T> optional() {
    const T* value = next<T>();
    return value ? std::optional(*value) : std::nullopt;
  }

  Tensor tensor() { return *next<Tensor>(); }
  OptionalTensor optionalTensor() { return optional<Tensor>(); }
  int64_t integer() { return optional<int64_t>().value_or(0); }
  float real() { return static_cast<float>(optional<double>().value_or(0)); }
  bool flag() { return optional<bool>().value_or(false); }

  template <typename T = int64_t>
  std::span<const T> list() {
    const auto* values = next<std::vector<T>>();
    return values ? *values : std::span<const T>();
  }

  template <typename Enum>
  Enum choice(const char* role) {
    const int64_t value = integer();
    check(value >= 0 && value < static_cast<int64_t>(Enum::Count), "there is no ", role, " ", value);
    return static_cast<Enum>(value);
  }

  // Of a table's or a matrix's weights.
  WeightType weightType(bool mayBeFloat = false) {
    const int64_t bits = integer();
    check(bits == 8 || bits == 4 || (bits == 32 && mayBeFloat), "weights have 8 or 4 bits, not ", bits);
    return static_cast<WeightType>(bits);
  }

 private:
  template <typename T>
  const T* next() {
    if (rest_.empty()) return nullptr;
    const Argument& argument = rest_.front();
    rest_ = rest_.subspan(1);
    return argument.index() == 0 ? nullptr : &std::get<T>(argument);
  }

  std::span<const Argument> rest_;
};

// As many as the schema says.
using Results = std::array<Tensor, 3>;

using Call = Results(Context&, Arguments&);

// Each reads its arguments, checks them, and runs its operators. An overload shares the function of its op.
namespace calls {
Call linear, conv, elementwise, groupNorm, pool, resize, cat, norm, imageNorm, attention, rotate, recurrent,
    cell, embedding, tiedEmbedding, embeddingBag, shuffle, matmul, pointwise, softmax, reduce;
Call convBlock, rearrange, gather;
Call cachedAttention, appendCache, stackCache;
Call packWeight, packDepthwise, arrangeConv, packTable;
}  // namespace calls

Call* callOf(OpKind kind);

}  // namespace jitquant::runtime
