// What the runtime's kernels cost. The passes were fitted to chains of convolutions and linear layers on one
// thread of a Skylake Xeon, and an int8 product to the benchmarks on a CPU with VNNI.
#include "backend/native/native_backend.h"

namespace jitquant {

double NativeBackend::cost(const Workload& work, const Format& format) const {
  constexpr double kCall = 3.5e5, kInt8Product = 0.25, kDepthwiseProduct = 5, kWeightByte = 2.5;
  const double bytes = format.weights == WeightFormat::Float32 ? 4
                       : format.weights == WeightFormat::Int4  ? 0.625
                                                               : 1;
  const double common = kCall + bytes * kWeightByte * work.weights + 5 * work.outputs;
  if (format.activations == ActivationMode::Float)
    return common + (work.isDepthwise ? kDepthwiseProduct : 1.1) * work.multiplyAdds + 15 * work.inputs;
  const double products = (work.isDepthwise ? kDepthwiseProduct / 2 : kInt8Product) * work.multiplyAdds;
  if (format.activations == ActivationMode::Static) return common + products + 5 * work.inputs;
  // Each im2col row is quantized by itself, so an input is rounded once for each window that holds it.
  return common + products + 15 * work.inputs + 22 * work.windows;
}

// Any layer's epilogue can requantize, so only the readers decide. If one of them needs floats, the tensor is
// four times as large, and each static reader quantizes it in a pass of its own.
double NativeBackend::cost(const Handover& handover) const {
  constexpr double kFloatWrite = 10, kQuantize = 10, kInt8Op = 5, kFloatOp = 20;
  if (!handover.hasOtherReaders) return kInt8Op * handover.elementsOfOps;
  return (kFloatWrite + (handover.hasStaticReaders ? kQuantize : 0)) * handover.elements +
         kFloatOp * handover.elementsOfOps;
}

}  // namespace jitquant
