// Quantizes a TorchScript file from C++, so far as that needs no calibration.
#include <jitquant/jitquant.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: quantize_file FLOAT.pt QUANTIZED.pt\n";
    return 2;
  }
  try {
    jitquant::Warnings warnings;
    const auto prepared =
        jitquant::prepareTuned(torch::jit::load(argv[1], at::kCPU), jitquant::Mode::Dynamic, {}, warnings);
    const auto quantized = jitquant::convert(prepared, jitquant::QuantType::Dynamic, {}, warnings);
    quantized.save(argv[2]);
    for (const auto& layer : jitquant::explain(quantized))
      std::cout << layer.name << ": " << layer.kernel << layer.reason << "\n";
    for (const auto& warning : warnings) std::cerr << "warning: " << warning << "\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
