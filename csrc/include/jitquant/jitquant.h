// The C++ API. Bad input throws jitquant::Error, and leaves the given module as it was.
#pragma once

#include <jitquant/types.h>

namespace jitquant {

// Inserts the observers that `qconfigs` name. Run a static result on typical inputs, then convert it.
// `shareWeights` saves a copy of them, for a result that is converted at once and with nothing preserved.
torch::jit::Module prepare(const torch::jit::Module& module, const QConfigs& qconfigs, QuantType type,
                           Warnings& warnings, bool shareWeights = false);

// The same with jitquant's own statistics and choices. The result shares its weights with `module`, and
// runs only in a process that links jitquant. Layers that no input reaches get what needs no calibration.
torch::jit::Module prepareTuned(const torch::jit::Module& module, Mode mode, const Choices& choices,
                                Warnings& warnings);

// Takes the result of either function above, or of torch's prepare_jit, which alone needs `type`.
torch::jit::Module convert(const torch::jit::Module& prepared, QuantType type, const ConvertOptions& options,
                           Warnings& warnings);

// Adds reset_observers_<m>, observe_<m>, quantize_<m> and quantized_<m> for each of the methods.
torch::jit::Module prepareOnDevice(const torch::jit::Module& module, const QConfigs& qconfigs,
                                   const std::vector<std::string>& methods, QuantType type,
                                   Warnings& warnings);

torch::jit::Module fuseConvBatchNorm(const torch::jit::Module& module, Warnings& warnings);

// The decisions that convert or prepareOnDevice stored in a module.
std::vector<LayerReport> explain(const torch::jit::Module& module);

// These take what torch's prepare steps produce, and torch's finalize steps take what they return.
torch::jit::Module insertQuantDequant(const torch::jit::Module& module, const std::string& method,
                                      bool inplace, bool debug, QuantType type, Warnings& warnings);
torch::jit::Module insertQuantDequantOnDevice(const torch::jit::Module& module, const std::string& method,
                                              bool inplace, bool debug, QuantType type, Warnings& warnings);
void replicateChooseQParams(torch::jit::Graph& graph);
void replicateQuantize(torch::jit::Graph& graph);
void replicateDequantize(torch::jit::Graph& graph);

}  // namespace jitquant
