// A backend is a set of kernels. The stages above it ask what it supports and what that costs, and then hand
// it the placed graphs. They know none of its kernels.
#pragma once

#include "layers/placement.h"

namespace jitquant {

// What a layer's kernel asks of int8 weights.
struct WeightLimits {
  bool sevenBits = false;    // its sums can saturate, and it cannot narrow its activations instead
  bool oneScale = false;     // not one for each output channel
  Reason whySymmetric = {};  // if it takes no zero point but 0
};

// What one call of a layer works on.
struct Workload {
  double multiplyAdds = 0;
  double weights = 0, activations = 0;  // elements, of the inputs and the outputs together
};

struct Abilities {
  // Its kernels round weights and float inputs themselves, to a grid for each channel or each row. So the
  // graph gets no Q/DQ nodes, and ops without a weight are for the backend to take in.
  bool roundsForItself = false;
  int64_t linearBits = 8;       // of a linear layer's weights, unless someone chooses otherwise
  bool upsamplesLines = false;  // it has a kernel for 1-D upsampling
};

// Tuned adds the rewrites that only serve speed.
enum class Lowering { Plain, Tuned };

class Backend {
 public:
  virtual ~Backend() = default;

  // Support. The op table's own guards are checked apart from these.

  virtual Abilities abilities() const { return {}; }
  // Why it has no kernel for this kind of layer in this format.
  virtual Reason lacksKernel(Node* layer, const Format& format) const = 0;
  // Why its kernel cannot take the arguments of this op, which may be a layer or not.
  virtual Reason exceedsLimits(Node* op, const Format& format, StaticValues& statics) const = 0;

  // Cost, from shapes alone.

  // The precision that runs the layer fastest, or why none beats float.
  virtual Choice fastest(const Layer& layer, StaticValues& statics) const = 0;

  // The time of a call, in that of one multiply-add in a large float product.
  virtual double cost(const Workload& work, const Format& format) const = 0;

  // Number formats.

  virtual WeightLimits weightLimits(Node* /*layer*/, StaticValues&) const { return {}; }
  // Whether products of 8-bit activations and 8-bit weights can saturate on some CPU that runs the file.
  virtual bool fullRangeSaturates() const { return false; }

  // Rewrites.

  // Brings float ops into the shapes that its kernels are fast on. Layers keep their number and order.
  virtual void adaptShapes(Graph&, StaticValues&) const {}
  // The tensor that `op` is to read in place of `quantized`: itself, or a copy that lies otherwise in memory.
  virtual Value* inSafeLayout(Node* /*op*/, Value* quantized) const { return quantized; }
  // After placement: lets float code and callers see memory laid out as the float ops left it.
  virtual void protectLayout(Graph&) const {}
  // Replaces each placed op by a kernel call, and names the kernel in its layer's report. Packing stays in
  // the graph as a static computation, to be folded or handed to the device.
  virtual void lower(Program& program, const Placement& placement, Lowering lowering,
                     StaticValues& statics) const = 0;
  // A private method for `root` that fails to load, and says why, in a process that lacks the kernels.
  virtual std::optional<Method> requirement(const Module& /*root*/) const { return std::nullopt; }
};

}  // namespace jitquant
