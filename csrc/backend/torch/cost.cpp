// What torch's kernels cost. The passes were fitted to chains of convolutions and linear layers on one thread
// of a Skylake Xeon, and an int8 product to the benchmarks on a CPU with VNNI.
#include "backend/torch/torch_backend.h"

namespace jitquant {

double TorchBackend::cost(const Workload& work, const Format& format) const {
  constexpr double kCall = 3.5e5, kInt8Product = 0.3, kDepthwiseProduct = 5, kWeightByte = 2.5;
  if (format.activations == ActivationMode::Float) {
    constexpr double kFloatPass = 15;
    return kCall + (work.isDepthwise ? kDepthwiseProduct : 1.1) * work.multiplyAdds +
           4 * kWeightByte * work.weights + kFloatPass * (work.inputs + work.outputs);
  }
  const double products = (work.isDepthwise ? kDepthwiseProduct / 2 : kInt8Product) * work.multiplyAdds +
                          kWeightByte * work.weights;
  const double rows = work.isDepthwise ? 0 : std::max(work.windows, work.inputs);
  switch (format.activations) {
    case ActivationMode::Static:
      return kCall + products + 5 * rows + 20 * work.outputs;
    case ActivationMode::Dynamic:
      return kCall + products + 20 * rows + 20 * work.outputs;
    default:  // the dynamic kernel, with five float passes before it and two after it
      return 3 * kCall + products + 100 * rows + 60 * work.outputs;
  }
}

// Only a static kernel reads and writes int8. Quantizing and dequantizing are passes of their own.
double TorchBackend::cost(const Handover& handover) const {
  constexpr double kConversion = 11, kInt8Op = 8, kFloatOp = 40;
  const bool converts = handover.hasStaticWriter ? handover.hasOtherReaders : handover.hasStaticReaders;
  return (converts ? kConversion * handover.elements : 0) +
         (handover.hasStaticWriter ? kInt8Op : kFloatOp) * handover.elementsOfOps;
}

// In nanoseconds on one core of a Skylake Xeon, but for the products, whose saving lies between that CPU's
// and one with VNNI.
bool TorchBackend::beatsFloat(const Workload& work, const Format& format) const {
  constexpr double kSavedByProduct = 0.012, kSavedByWeight = 0.25;
  const bool isPerRow = format.activations == ActivationMode::PerRow;
  const double addedByElement = isPerRow ? 2.2 : 0.5, addedByCall = isPerRow ? 30'000 : -3'000;
  return kSavedByProduct * work.multiplyAdds + kSavedByWeight * work.weights >=
         addedByElement * (work.inputs + work.outputs) + addedByCall;
}

}  // namespace jitquant
