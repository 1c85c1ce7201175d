// The binding through torch::Library, as TORCH_LIBRARY uses it, for torch 2.1 to 2.9. libtorch's C++ ABI
// changes with each release, so a build serves only the one that it was made for.
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>
#include <torch/version.h>

#include <map>

#include "runtime/binding/binding.h"

// libtorch exports it, but not every package has its header. Its symbol is tagged with the ABI of the
// standard library, so it is null in a torch that has the other one.
namespace caffe2 {
[[gnu::weak, gnu::visibility("default")]] const std::map<std::string, std::string>& GetBuildOptions();
}

namespace jitquant::runtime {
namespace {

// In the order of DType.
constexpr std::array kScalarTypes{at::kFloat, at::kByte, at::kChar,   at::kShort, at::kInt,
                                  at::kLong,  at::kBool, at::kDouble, at::kHalf,  at::kBFloat16};

at::IntArrayRef refOf(SizesView sizes) {
  return {sizes.data(), sizes.size()};
}

// at::parallel_for is inline: it is serial unless we link OpenMP, and that may then be another copy than
// torch's. A TensorIterator's loop is compiled into libtorch, so it runs on torch's pool, of whichever kind
// that is. Here it runs over one byte for each task.
void runOnTorchThreads(int64_t tasks, ThreadPool::Body body, void* context) {
  const at::Tensor bytes = at::empty_strided({tasks}, {1}, at::kByte);
  const char* first = static_cast<const char*>(bytes.const_data_ptr());
  const auto runRange = [&](char** data, const int64_t* /*strides*/, int64_t count, int64_t /*rows*/) {
    body(data[0] - first, data[0] - first + count, context);
  };
  at::TensorIteratorConfig().add_input(bytes).build().for_each(runRange, /*grain_size=*/1);
}

// Owns the arguments, and the tensors that the op makes.
class TorchContext final : public Context {
 public:
  TorchContext() : Context({*activeIsa().kernels, {at::get_num_threads(), runOnTorchThreads}}) {}

  Tensor adopt(at::Tensor given) {
    at::Tensor& tensor = tensors_.emplace_front(std::move(given));
    check(tensor.defined() && tensor.has_storage(), "expected a strided tensor");
    const auto index = std::ranges::find(kScalarTypes, tensor.scalar_type()) - kScalarTypes.begin();
    const auto rank = static_cast<size_t>(tensor.dim());
    return {const_cast<void*>(tensor.const_data_ptr()),
            static_cast<DType>(index),
            {tensor.sizes().data(), rank},
            {tensor.strides().data(), rank},
            &tensor};
  }

  static const at::Tensor& ownerOf(const Tensor& tensor) { return *static_cast<at::Tensor*>(tensor.handle); }

  Tensor allocate(SizesView sizes, SizesView strides, DType dtype) override {
    const at::TensorOptions options(kScalarTypes[static_cast<size_t>(dtype)]);
    const int64_t bytes = storageBytes(sizes, strides, dtype);
    if (bytes < kMinPooledBytes) return adopt(at::empty_strided(refOf(sizes), refOf(strides), options));
    const PooledBlock block = takeFromPool(bytes);
    check(block.data, "not enough memory for a tensor with sizes ", Shown{sizes});
    const auto giveBack = [block](void* /*data*/) { giveToPool(block); };
    return adopt(at::from_blob(block.data, refOf(sizes), refOf(strides), giveBack, options));
  }

  Tensor view(const Tensor& base, void* data, SizesView sizes, SizesView strides) override {
    const int64_t offset = (static_cast<uint8_t*>(data) - base.as<uint8_t>()) / bytesOf(base.dtype);
    const at::Tensor& owner = ownerOf(base);
    return adopt(owner.as_strided(refOf(sizes), refOf(strides), owner.storage_offset() + offset));
  }

  std::span<uint8_t> storageOf(const Tensor& tensor) override {
    if (tensor.numel() == 0) return {};
    const at::Tensor& owner = ownerOf(tensor);
    return {tensor.as<uint8_t>() - owner.storage_offset() * bytesOf(tensor.dtype), owner.storage().nbytes()};
  }

 private:
  std::forward_list<at::Tensor> tensors_;
};

using Unpack = Argument (*)(TorchContext&, c10::IValue&);

template <typename T>
Argument unpack(TorchContext& context, c10::IValue& value) {
  if (value.isNone()) return {};
  if constexpr (std::is_same_v<T, at::Tensor>) {
    return context.adopt(std::move(value).toTensor());
  } else {
    return value.to<T>();
  }
}

// The lite interpreter does not always keep the type of a list, so each element is asked.
template <typename T>
Argument unpackList(TorchContext& /*context*/, c10::IValue& value) {
  std::vector<T> elements;
  elements.reserve(value.toListRef().size());
  for (const c10::IValue& element : value.toListRef()) elements.push_back(element.to<T>());
  return elements;
}

Unpack unpackerOf(std::string_view type) {
  constexpr std::array<std::pair<std::string_view, Unpack>, 6> kUnpackers{{{"Tensor", unpack<at::Tensor>},
                                                                           {"int", unpack<int64_t>},
                                                                           {"int[]", unpackList<int64_t>},
                                                                           {"float", unpack<double>},
                                                                           {"float[]", unpackList<double>},
                                                                           {"bool", unpack<bool>}}};
  if (type.ends_with('?')) type.remove_suffix(1);
  return std::ranges::find(kUnpackers, type, &std::pair<std::string_view, Unpack>::first)->second;
}

class BoundOp final : public c10::OperatorKernel {
 public:
  explicit BoundOp(const Schema& schema) : call_(callOf(schema.kind)), results_(schema.results) {
    for (const Schema::Operand& operand : schema.operands) unpackers_.push_back(unpackerOf(operand.type));
  }

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/, torch::jit::Stack* stack) {
    // To autograd, a result is a new tensor even if it shows an argument's buffer.
    const at::AutoDispatchBelowADInplaceOrView untracked;
    TorchContext context;
    std::array<Argument, kMaxOperands> values;
    const size_t count = unpackers_.size();
    for (size_t i = 0; i < count; ++i)
      values.at(i) = unpackers_[i](context, torch::jit::peek(*stack, i, count));
    torch::jit::drop(*stack, count);
    Arguments arguments({values.data(), count});
    const Results tensors = call_(context, arguments);
    for (int64_t i = 0; i < results_; ++i) stack->emplace_back(TorchContext::ownerOf(tensors[i]));
  }

 private:
  Call* call_;
  int64_t results_;
  std::vector<Unpack> unpackers_;
};

// Empty if the torch in this process is the one of these headers.
std::string otherTorch() {
  if (!caffe2::GetBuildOptions) return "a torch with another _GLIBCXX_USE_CXX11_ABI";
  const auto found = caffe2::GetBuildOptions().find("TORCH_VERSION");
  if (found == caffe2::GetBuildOptions().end()) return "another release";
  return found->second == TORCH_VERSION ? "" : "torch " + found->second;
}

}  // namespace

std::string whyTorchDoesNotFit() {
  const std::string other = otherTorch();
  if (other.empty()) return {};
  return "This jitquant runtime was built for torch " TORCH_VERSION ", and the process has " + other +
         ". For torch 2.10 or later, install the jitquant_runtime wheel. For an older one, build the runtime "
         "again: cmake -S csrc/runtime -DJITQUANT_TORCH_DIR=...";
}

void registerOps() {
  if (c10::Dispatcher::singleton().findSchema({"jitquant::isa", ""})) return;
  static torch::Library library(torch::Library::FRAGMENT, "jitquant", {}, __FILE__, __LINE__);
  library.def(kIsaSignature, isaName);
  for (int64_t format = 1; format <= kFormatVersion; ++format)
    library.def(formatOpSignature(format).c_str(), formatVersion);
  for (const Schema& schema : schemas()) {
    auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoundOp>(schema));
    library.def(schema.signature().c_str(), torch::dispatch(c10::DispatchKey::CPU, std::move(kernel)));
  }
}

}  // namespace jitquant::runtime
