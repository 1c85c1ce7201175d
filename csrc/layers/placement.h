// What placing Q/DQ nodes has made of a graph. Lowering reads these records, and does not read the decisions
// back from the nodes.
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

// A layer, or an op that works on int8 tensors without being one.
struct PlacedOp {
  Node* node = nullptr;    // the float op, which still has the other arguments
  Layer* layer = nullptr;  // if it is one
  Format format = {.activations = ActivationMode::Static};

  // One for each of the op's activation uses: int8 tensors if they are static, else float ones.
  std::vector<Value*> inputs = {};
  std::vector<RoundedWeight> weights = {};
  Value* reducesRange = nullptr;  // dynamic: whether the input is quantized to 7 bits

  Node* activation = nullptr;  // fused into the layer
  Bounds bounds = {};          // of that activation
  Value* output = nullptr;     // static: the int8 tensor that the kernel's result replaces
  QParamValues outputQParams = {};
};

// For each method's graph, in program order.
using Placement = std::map<Graph*, std::vector<PlacedOp>>;

}  // namespace jitquant
