// A backend is a set of kernels. The stages above it ask what it supports and what that costs, and then hand
// it the planned graphs. It places its own activations, and no other stage knows its kernels.
//
//   plan(program, layers, settings, choices, backend, &calibration, statics);
//   backend.lower({program, layers, settings, source, statics, Lowering::Tuned});
#pragma once

#include "layers/layer.h"

namespace jitquant {

struct Settings;
class QParamSource;

// What one call of a layer works on.
struct Workload {
  double multiplyAdds = 0;
  double weights = 0, inputs = 0, outputs = 0;  // in elements
  double windows = 0;                           // the elements of a convolution's im2col matrix
  bool isDepthwise = false;
};

// A tensor on its way from one layer to those that read it.
struct Handover {
  double elements = 0;
  double elementsOfOps = 0;  // that pools, sums and other ops without a weight read on the way
  bool hasStaticWriter = false, hasStaticReaders = false, hasOtherReaders = false;
};

// What holds for all of a backend's kernels.
struct Capabilities {
  // What a request for dynamic quantization gives: qparams per tensor, or per token.
  Precision dynamicPrecision = Precision::Dynamic;
  // A static input has qparams for each channel, which makes cross-layer equalization needless.
  bool perChannelActivations = false;
  // A convolution in any number of dimensions can choose qparams for each im2col row.
  bool perWindowConvolutions = false;
  // It rounds a convolution's weights by the covariance of its input; see quant/error_feedback.h.
  bool feedsErrorsForward = false;
  // Without it, 1-D upsampling is rewritten as 2-D upsampling of one row.
  bool has1dUpsampling = false;
  // 8-bit activations times 8-bit weights can saturate an accumulator on some CPU that runs the file.
  bool fullRangeSaturates = false;
  Reason whySymmetricWeights = {};  // if a weight's zero point must be 0
  int64_t linearBits = 8;           // of a linear layer's weights, unless a choice says otherwise
};

enum class Lowering {
  Debug,  // stop at Q/DQ nodes around float ops, if the backend has such a form
  Plain,
  Tuned,  // with the rewrites that only serve speed
};

struct LoweringJob {
  Program& program;
  Layers& layers;  // the plan
  const Settings& settings;
  QParamSource& source;
  StaticValues& statics;
  Lowering lowering;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // Support. The op table's own guards are checked apart from these.

  virtual Capabilities capabilities() const = 0;
  // Why it has no kernel for this kind of layer in this format.
  virtual Reason lacksKernel(Node* layer, const Format& format) const = 0;
  // Why its kernel cannot take the arguments of this op, which may be a layer or not.
  virtual Reason exceedsLimits(Node* op, const Format& format, StaticValues& statics) const = 0;

  // Cost, from shapes alone.

  // The precision that runs the layer fastest, or why none beats float.
  virtual Choice fastest(const Layer& layer, StaticValues& statics) const = 0;
  // The time of a call, in that of one multiply-add in a large float GEMM.
  virtual double cost(const Workload& work, const Format& format) const = 0;
  // The time between the calls: quantizing, dequantizing, and the ops on the way.
  virtual double cost(const Handover& handover) const = 0;
  // Whether a linear layer's kernel is at least as fast as float, on CPUs with and without VNNI.
  virtual bool beatsFloat(const Workload&, const Format&) const { return true; }

  // Rewrites, before calibration and after it.

  // May respell float ops, so that calibration sees the tensors that the kernels will. Layers keep their
  // number and order.
  virtual void prepare(Graph&, StaticValues&) const {}
  // Decides which activations are quantized, and replaces each planned layer by a kernel call. Every layer
  // ends with a kernel or a reason in its report. Packing may stay in the graph as a static computation, to
  // be folded or handed to the device.
  virtual void lower(const LoweringJob& job) const = 0;

  // A private method for the lowered program that fails to load, and says why, in a process that lacks its
  // kernels.
  virtual std::optional<Method> requirement(const Program&) const { return std::nullopt; }
};

}  // namespace jitquant
