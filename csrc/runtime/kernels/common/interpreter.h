// Runs a pointwise program on a tile that stays in L1. Each instruction is one loop over the tile, so that
// decoding it costs little.
#pragma once

#include "runtime/kernels/common/functions.h"
#include "runtime/kernels/common/strided.h"

namespace jitquant::runtime {
namespace {

class Interpreter {
 public:
  static constexpr int64_t kTileVectors = 64;

  Interpreter(const ProgramParams* program, Workspace& workspace)
      : program_(program), slots_(workspace.take<Floats>(program ? program->slots * kTileVectors : 0)) {}

  // Returns the area's values, with `area.vectors` a row, which must be a power of two if the program has
  // channel constants. `own`, if it is given, is operand 0 in that form. They may be put in `destination`.
  [[gnu::noinline]] const LooseFloats* run(const Area& area, const Floats* own,
                                           LooseFloats* destination = nullptr) {
    Value values[kMaxInstructions];
    const int64_t count = area.rows * area.vectors;
    Value result{};
    LooseFloats* slot = nullptr;
    for (const Step *step = program_->steps, *end = step + program_->count; step != end; ++step) {
      Floats* room = slots_ + step->slot * kTileVectors;
      const bool isLeaf = arityOf(step->instruction.opcode) == 0;
      slot = room;
      if (destination && step + 1 == end && !isLeaf) slot = destination;
      result = values[step->slot] =
          isLeaf ? leaf(step->instruction, area, own, room) : apply(step->instruction, values, count, slot);
    }
    if (result.mask == kEach) return result.vectors;
    for (int64_t i = count - 1; i > 0; --i) slot[i] = slot[i & result.mask];
    return slot;
  }

 private:
  // Vector i of the tile is vectors[i & mask], so a scalar or a channel constant is stored and computed once.
  struct Value {
    const LooseFloats* vectors;
    int64_t mask;
  };
  static constexpr int64_t kEach = kTileVectors - 1;

  Value leaf(const Instruction& instruction, const Area& area, const Floats* own, Floats* slot) const {
    const int64_t argument = instruction.arguments[0];
    if (instruction.opcode == Opcode::Scalar) {
      slot[0] = Floats(Words{} + static_cast<uint32_t>(argument));
      return {slot, 0};
    }
    if (instruction.opcode == Opcode::Channel) {
      const float* constants = program_->constants + argument * program_->constantStride + area.channel;
      forVectors(area.width, [=](int64_t start, int64_t lanes) {
        slot[start / kLanes] = load(constants + start, lanes);
      });
      return {slot, area.vectors - 1};
    }
    if (argument == 0 && own) return {own, kEach};
    const InputRows& operand = program_->operands[argument];
    if (!operand.qparams.scales && operand.channelStride == 1 && area.width == area.vectors * kLanes) {
      const EvenRows even = evenRowsAt(operand, area.row, area.rows);
      if (even.count == area.rows && (area.rows == 1 || even.stride == area.width))
        return {reinterpret_cast<const LooseFloats*>(addressOf(operand, area.row, area.channel)), kEach};
    }
    loadValues(operand, area, slot);
    return {slot, kEach};
  }

  static Floats truthOf(Ints holds) { return Floats(holds & Ints(splat(1))); }

  static Value apply(const Instruction& instruction, const Value* values, int64_t count, LooseFloats* slot) {
    const int64_t arity = arityOf(instruction.opcode);
    const Value a = values[instruction.arguments[0]], b = arity > 1 ? values[instruction.arguments[1]] : a,
                c = arity > 2 ? values[instruction.arguments[2]] : a;
    const Value result{slot, a.mask | b.mask | c.mask};
    count = min(count, result.mask + 1);
    const auto unary = [=](auto function) {
      for (int64_t i = 0; i < count; ++i) slot[i] = function(a.vectors[i]);
      return result;
    };
    const auto binary = [=](auto function) {
#pragma GCC unroll 2
      for (int64_t i = 0; i < count; ++i) slot[i] = function(a.vectors[i & a.mask], b.vectors[i & b.mask]);
      return result;
    };
    switch (instruction.opcode) {
      using enum Opcode;
        // clang-format off
      case Negate: return unary([](Floats x) { return -x; });
      case Abs: return unary([](Floats x) { return abs(x); });
      case Sign: return unary([](Floats x) { return truthOf(x > 0) - truthOf(x < 0); });
      case Floor: return unary([](Floats x) { return roundDown(x); });
      case Ceil: return unary([](Floats x) { return -roundDown(-x); });
      case Round: return unary([](Floats x) { return roundToEven(x); });
      case Trunc: return unary([](Floats x) { return withSignOf(x, roundDown(abs(x))); });
      case Sqrt: return unary([](Floats x) { return sqrt(x); });
      case Exp: return unary([](Floats x) { return exp(x); });
      case Expm1: return unary([](Floats x) { return expm1(x); });
      case Log: return unary([](Floats x) { return log(x); });
      case Log1p: return unary([](Floats x) { return log1p(x); });
      case Sin: return unary([](Floats x) { return sine<0>(x); });
      case Cos: return unary([](Floats x) { return sine<1>(x); });
      case Tanh: return unary([](Floats x) { return exactTanh(x); });
      case Erf: return unary([](Floats x) { return erf(x); });
      case Sigmoid: return unary([](Floats x) { return 1 / (1 + exp(-x)); });
      case Silu: return unary([](Floats x) { return silu(x); });
      case Gelu: return unary([](Floats x) { return kExactGelu(x); });
      case GeluTanh: return unary([](Floats x) { return kTanhGelu(x); });
      case Add: return binary([](Floats x, Floats y) { return x + y; });
      case Subtract: return binary([](Floats x, Floats y) { return x - y; });
      case Multiply: return binary([](Floats x, Floats y) { return x * y; });
      case Divide: return binary([](Floats x, Floats y) { return x / y; });
      case Minimum: return binary([](Floats x, Floats y) { return x != x ? x : min(x, y); });
      case Maximum: return binary([](Floats x, Floats y) { return x != x ? x : max(x, y); });
      case Power: return binary([](Floats x, Floats y) { return power(x, y); });
      case Prelu: return binary([](Floats x, Floats y) { return x < 0 ? x * y : x; });
      case Less: return binary([](Floats x, Floats y) { return truthOf(x < y); });
      case LessEqual: return binary([](Floats x, Floats y) { return truthOf(x <= y); });
      case Equal: return binary([](Floats x, Floats y) { return truthOf(x == y); });
      case NotEqual: return binary([](Floats x, Floats y) { return truthOf(x != y); });
      // clang-format on
      default:
        for (int64_t i = 0; i < count; ++i)
          slot[i] = a.vectors[i & a.mask] != 0 ? b.vectors[i & b.mask] : c.vectors[i & c.mask];
        return result;
    }
  }

  const ProgramParams* program_;
  Floats* slots_;
};

}  // namespace
}  // namespace jitquant::runtime
