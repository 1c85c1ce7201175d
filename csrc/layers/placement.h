// What placing Q/DQ nodes has made of a graph. A backend lowers from these records, and does not read the
// decisions back from the nodes.
#pragma once

#include "ir/builder.h"
#include "layers/layer.h"
#include "ops/activation.h"

namespace jitquant {

struct QParamValues {
  Value* scale = nullptr;
  Value* zeroPoint = nullptr;
  Value* axis = nullptr;  // if per channel
  Value* dtype = nullptr;
};

struct RoundedWeight {
  Value* original = nullptr;
  Value* quantized = nullptr;  // null for float16
  QParamValues qparams = {};
  bool usesRowExtremes = false;  // a table whose qparams are just each row's minimum and maximum
};

// The grid of each channel of a static input: its scale is `scale * factors[c]`.
struct ChannelQParams {
  Value* scale = nullptr;
  Value* zeroPoints = nullptr;
  Value* factors = nullptr;  // if they are not all 1; layers that share a weight have the same
  Value* means = nullptr;    // of the channels, if they are known
};

// A layer, or an op that works on int8 tensors without being one.
struct PlacedOp {
  Node* node = nullptr;    // the float op, which still has the other arguments
  Layer* layer = nullptr;  // if it is one
  Format format = {.activations = ActivationMode::Static};

  // One for each of the op's activation uses: int8 tensors if they are static, else float ones.
  std::vector<Value*> inputs = {};
  std::vector<RoundedWeight> weights = {};
  Value* reducesRange = nullptr;  // dynamic: whether the grid has only 7 bits

  Node* activation = nullptr;  // fused into the layer
  Bounds bounds = {};          // of that activation
  Value* output = nullptr;     // static: the int8 tensor that the kernel's result replaces
  QParamValues outputQParams = {};

  // For a backend that rounds for itself. It gets no int8 tensors, and rounded weights only for
  // `weight_only`.
  std::function<ChannelQParams(Builder&)> insertInputQParams = {};  // without a scale, if it is not static
  at::Tensor outputRange = {};  // [2, channels]: the ends of each, if they are known
};

// For each method's graph, in program order.
using Placement = std::map<Graph*, std::vector<PlacedOp>>;

}  // namespace jitquant
