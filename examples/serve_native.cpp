// Serves a native file from several threads. It links libtorch and the runtime, and nothing else of jitquant.
// Each line of the standard input is one request: the numbers of a float tensor with the given sizes.
#include <jitquant/runtime.h>
#include <torch/script.h>

#include <iostream>
#include <iterator>
#include <mutex>
#include <sstream>
#include <thread>

namespace {

constexpr int kWorkers = 4;

std::string answer(torch::jit::Module& model, const std::string& request, const std::vector<int64_t>& sizes) {
  std::istringstream text(request);
  const std::vector<float> numbers(std::istream_iterator<float>{text}, {});
  std::ostringstream reply;
  try {
    const c10::InferenceMode inference;
    const at::Tensor result = model.forward({torch::tensor(numbers).view(sizes)}).toTensor().contiguous();
    std::copy_n(result.const_data_ptr<float>(), result.numel(), std::ostream_iterator<float>(reply, " "));
  } catch (const c10::Error& error) {
    reply << "error: " << error.what_without_backtrace();
  } catch (const std::exception& error) {
    reply << "error: " << error.what();
  }
  return reply.str();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: serve_native MODEL.pt SIZE...\n";
    return 2;
  }
  if (jitquant_runtime_init()) return 1;  // it has said why on stderr
  torch::jit::Module model;
  std::vector<int64_t> sizes;
  try {
    model = torch::jit::load(argv[1]);
    for (int i = 2; i < argc; ++i) sizes.push_back(std::stoll(argv[i]));
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
  std::cin.tie(nullptr);
  std::mutex reading, writing;
  int64_t count = 0;
  std::vector<std::jthread> workers;
  for (int i = 0; i < kWorkers; ++i) {
    workers.emplace_back([&] {
      while (true) {
        std::unique_lock turn(reading);
        std::string request;
        if (!std::getline(std::cin, request)) return;
        const int64_t number = ++count;
        turn.unlock();
        const std::string reply = answer(model, request, sizes);
        const std::lock_guard lock(writing);
        std::cout << number << ": " << reply << std::endl;
      }
    });
  }
}
