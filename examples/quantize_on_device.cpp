// Loads a file from jitquant.ondevice.prepare(..., example_inputs=...), quantizes it and runs it.
#include <ATen/core/Tensor.h>
#include <torch/csrc/jit/mobile/import.h>

#include <iostream>

namespace {

void quantizeAndRun(const std::string& path) {
  torch::jit::mobile::Module module = torch::jit::_load_for_mobile(path);
  // An app would observe its own data here.
  const auto examples = module.run_method("get_all_bundled_inputs").toList();
  const auto arguments = [&](size_t i) { return examples.get(i).toTupleRef().elements().vec(); };
  const at::Tensor exact = module.forward(arguments(0)).toTensor();

  module.run_method("reset_observers_forward");
  for (size_t i = 0; i < examples.size(); ++i) module.get_method("observe_forward")(arguments(i));
  module.get_method("quantize_forward")(arguments(0));

  const at::Tensor rounded = module.get_method("quantized_forward")(arguments(0)).toTensor();
  std::cout << "SQNR " << 20 * exact.norm().div(exact.sub(rounded).norm()).log10().item<double>() << " dB\n";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: quantize_on_device PREPARED.ptl\n";
    return 2;
  }
  try {
    const at::NoGradGuard noGrad;
    quantizeAndRun(argv[1]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
