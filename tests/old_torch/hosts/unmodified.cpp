// A host that knows nothing of jitquant. It reads a tuple of arguments and writes the result, as torch.save
// does.
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: unmodified MODEL.pt ARGUMENTS RESULT\n";
    return 2;
  }
  try {
    const at::NoGradGuard noGrad;
    torch::jit::Module model = torch::jit::load(argv[1]);
    std::ifstream file(argv[2], std::ios::binary);
    const c10::IValue arguments = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
    const auto result = torch::jit::pickle_save(model.forward(arguments.toTupleRef().elements().vec()));
    std::ofstream(argv[3], std::ios::binary).write(result.data(), std::ssize(result));
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
