// A pointwise program by itself. With a program of one leaf, it is a copy into another layout.
#pragma once

#include "runtime/kernels/common/interpreter.h"

namespace jitquant::runtime {
namespace {

class PointwiseKernel {
 public:
  PointwiseKernel(const PointwiseParams& params, int64_t, Workspace& workspace)
      : params_(params), interpreter_(&params.program, workspace) {
    // An operand that has to be transposed is read in squares, and others along their rows.
    bool transposes = false;
    for (const InputRows& operand : params.program.operands) transposes |= operand.channelStride > 1;
    const int64_t maxVectors = Interpreter::kTileVectors / (transposes ? kLanes : 1);
    width_ = min(params.channels, maxVectors * kLanes);
    rows_ = Interpreter::kTileVectors / ceilDiv(width_, kLanes);
    across_ = ceilDiv(params.channels, width_);
  }

  int64_t tasks() const { return ceilDiv(params_.rows, rows_) * across_; }
  int64_t work() const { return tasks() * Interpreter::kTileVectors * 2 * (params_.program.count + 2); }

  void run(Range tasks) {
    const int64_t channels = params_.channels;
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t row = task / across_ * rows_, channel = task % across_ * width_,
                    width = min(width_, channels - channel);
      const Area area{row, min(rows_, params_.rows - row), channel, width, ceilDiv(width, kLanes)};
      float* output = params_.output + row * channels + channel;
      if (isCopy()) {
        copyRows(area, output);
        continue;
      }
      LooseFloats* destination = nullptr;
      if (width % kLanes == 0 && (area.rows == 1 || width == channels))
        destination = reinterpret_cast<LooseFloats*>(output);
      const LooseFloats* values = interpreter_.run(area, nullptr, destination);
      if (values == destination) continue;
      for (int64_t i = 0; i < area.rows; ++i, values += area.vectors, output += channels) {
        forVectors(width, [=](int64_t start, int64_t lanes) {
          store(output + start, values[start / kLanes], lanes);
        });
      }
    }
  }

 private:
  bool isCopy() const {
    const Instruction& first = params_.program.steps->instruction;
    return params_.program.count == 1 && first.opcode == Opcode::Operand && first.arguments[0] == 0 &&
           params_.program.operands[0].channelStride == 1;
  }

  void copyRows(const Area& area, float* output) const {
    const InputRows& input = params_.program.operands[0];
    for (int64_t done = 0; done < area.rows;) {
      const EvenRows even = evenRowsAt(input, area.row + done, area.rows - done);
      const float* row = static_cast<const float*>(input.data) + even.offset + area.channel;
      for (const int64_t end = done + even.count; done < end;
           ++done, row += even.stride, output += params_.channels)
        copyBytes(reinterpret_cast<uint8_t*>(output), reinterpret_cast<const uint8_t*>(row),
                  area.width * sizeof(float));
    }
  }

  const PointwiseParams& params_;
  Interpreter interpreter_;
  int64_t width_, rows_, across_;  // of a tile, and the tiles in a row
};

}  // namespace
}  // namespace jitquant::runtime
