// A pointwise program: a formula as a list of instructions, each of which may read earlier ones by position.
// The last one is the result. This is a stored format: see docs/native-format.md.
//
//   Program program;                                           // x * sigmoid(y)
//   const int64_t x = program.add(Opcode::Operand, 0), y = program.add(Opcode::Operand, 1);
//   program.add(Opcode::Multiply, x, program.add(Opcode::Sigmoid, y));
//   program.fields();                                          // as a file holds it
#pragma once

#include <bit>
#include <span>
#include <vector>

#include "runtime/check.h"
#include "runtime/format.h"

namespace jitquant::runtime {

struct Program {
  static constexpr int64_t kFieldBits = 8;

  static Program from(std::span<const int64_t> fields) {
    check(std::ssize(fields) <= kMaxInstructions, "a program can have at most ", kMaxInstructions,
          " instructions, not ", fields.size());
    Program program;
    program.instructions.reserve(fields.size());
    for (const int64_t field : fields) {
      const int64_t position = std::ssize(program.instructions), rest = field >> kFieldBits;
      const auto opcode = static_cast<Opcode>(field & 0xff);
      check(field >= 0 && opcode < Opcode::Count && rest >> 32 == 0, "there is no instruction ", field);
      const int64_t count = arityOf(opcode);
      const Instruction instruction = count == 0
                                          ? Instruction{opcode, {rest}}
                                          : Instruction{opcode, {rest & 0xff, rest >> 8 & 0xff, rest >> 16}};
      for (int64_t i = 0; i < count; ++i)
        check(instruction.arguments[i] < position, "instruction ", position, " reads a later one");
      program.instructions.push_back(instruction);
    }
    return program;
  }

  // One number an instruction: the opcode in the lowest byte, and above it the arguments, a byte each, or the
  // one argument of a leaf.
  std::vector<int64_t> fields() const {
    std::vector<int64_t> all;
    for (const auto& [opcode, arguments] : instructions) {
      all.push_back(static_cast<int64_t>(opcode) | arguments[0] << kFieldBits |
                    arguments[1] << 2 * kFieldBits | arguments[2] << 3 * kFieldBits);
    }
    return all;
  }

  // These return the new instruction's position.

  int64_t add(Opcode opcode, int64_t first, int64_t second = 0, int64_t third = 0) {
    instructions.push_back({opcode, {first, second, third}});
    return std::ssize(instructions) - 1;
  }

  int64_t addScalar(float value) { return add(Opcode::Scalar, std::bit_cast<uint32_t>(value)); }

  std::vector<Instruction> instructions;
};

}  // namespace jitquant::runtime
