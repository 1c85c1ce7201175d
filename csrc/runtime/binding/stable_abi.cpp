// The binding through torch's stable ABI: one build serves every release from 2.10 on.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <utility>

#include "runtime/binding/binding.h"

// Null in a torch that has no stable ABI.
extern "C" [[gnu::weak]] uint64_t aoti_torch_abi_version();

// It is in the stable ABI from torch 2.11 on. With 2.10 it is null, and torch allocates all results.
extern "C" [[gnu::weak, gnu::visibility("default")]] AOTITorchError torch_from_blob(
    void* data, int64_t rank, const int64_t* sizes, const int64_t* strides, int64_t offset, int32_t dtype,
    int32_t deviceType, int32_t deviceIndex, AtenTensorHandle* result, int32_t layout,
    const uint8_t* metadata, int64_t metadataBytes, void (*deleter)(void* data, void* context),
    void* context);

namespace jitquant::runtime {
namespace {

// torch's codes, in the order of DType.
const std::array<int32_t, 10>& dtypeCodes() {
  static const std::array codes{aoti_torch_dtype_float32(), aoti_torch_dtype_uint8(),
                                aoti_torch_dtype_int8(),    aoti_torch_dtype_int16(),
                                aoti_torch_dtype_int32(),   aoti_torch_dtype_int64(),
                                aoti_torch_dtype_bool(),    aoti_torch_dtype_float64(),
                                aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16()};
  return codes;
}

ThreadPool torchThreads() {
  return {torch::stable::get_num_threads(), [](int64_t tasks, ThreadPool::Body body, void* context) {
            torch::stable::parallel_for(0, tasks, 1,
                                        [=](int64_t begin, int64_t end) { body(begin, end, context); });
          }};
}

AtenTensorHandle pooledTensor(SizesView sizes, SizesView strides, int32_t dtype, int64_t bytes) {
  const PooledBlock block = takeFromPool(bytes);
  if (!block.data) return nullptr;
  const auto giveBack = [](void* data, void* size) { giveToPool({data, reinterpret_cast<intptr_t>(size)}); };
  AtenTensorHandle handle = nullptr;
  STABLE_TORCH_ERROR_CODE_CHECK(torch_from_blob(block.data, std::ssize(sizes), sizes.data(), strides.data(),
                                                0, dtype, aoti_torch_device_type_cpu(), -1, &handle,
                                                aoti_torch_layout_strided(), nullptr, 0, giveBack,
                                                reinterpret_cast<void*>(static_cast<intptr_t>(block.bytes))));
  return handle;
}

// Owns the handles of the arguments, and of the tensors that the op makes.
class TorchContext final : public Context {
 public:
  TorchContext() : Context({*activeIsa().kernels, torchThreads()}) { handles_.reserve(kMaxOperands); }
  TorchContext(const TorchContext&) = delete;
  ~TorchContext() override {
    for (AtenTensorHandle handle : handles_) aoti_torch_delete_tensor_object(handle);
  }

  Tensor adopt(AtenTensorHandle handle) {
    handles_.push_back(handle);
    int64_t rank = 0, *sizes = nullptr, *strides = nullptr;
    int32_t code = 0;
    const void* data = nullptr;
    check((aoti_torch_get_dim(handle, &rank) | aoti_torch_get_sizes(handle, &sizes) |
           aoti_torch_get_strides(handle, &strides) | aoti_torch_get_dtype(handle, &code) |
           torch_get_const_data_ptr(handle, &data)) == AOTI_TORCH_SUCCESS,
          "expected a strided tensor");
    const auto dtype = static_cast<DType>(std::ranges::find(dtypeCodes(), code) - dtypeCodes().begin());
    return {const_cast<void*>(data),
            dtype,
            {sizes, static_cast<size_t>(rank)},
            {strides, static_cast<size_t>(rank)},
            handle};
  }

  // Hands a result to the caller.
  StableIValue release(const Tensor& tensor) {
    std::erase(handles_, handleOf(tensor));
    return torch::stable::detail::from(handleOf(tensor));
  }

  Tensor allocate(SizesView sizes, SizesView strides, DType dtype) override {
    const int32_t code = dtypeCodes()[static_cast<size_t>(dtype)];
    const int64_t bytes = storageBytes(sizes, strides, dtype);
    AtenTensorHandle handle = nullptr;
    if (bytes >= kMinPooledBytes && torch_from_blob) {
      handle = pooledTensor(sizes, strides, code, bytes);
    } else {
      aoti_torch_empty_strided(std::ssize(sizes), sizes.data(), strides.data(), code,
                               aoti_torch_device_type_cpu(), -1, &handle);
    }
    check(handle, "not enough memory for a tensor with sizes ", Shown{sizes});
    return adopt(handle);
  }

  Tensor view(const Tensor& base, void* data, SizesView sizes, SizesView strides) override {
    AtenTensorHandle handle = nullptr;
    const int64_t offset = (static_cast<uint8_t*>(data) - base.as<uint8_t>()) / bytesOf(base.dtype);
    STABLE_TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(
        handleOf(base), std::ssize(sizes), sizes.data(), strides.data(), offset, &handle));
    return adopt(handle);
  }

  std::span<uint8_t> storageOf(const Tensor& tensor) override {
    if (tensor.numel() == 0) return {};
    int64_t offset = 0, bytes = 0;
    STABLE_TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_offset(handleOf(tensor), &offset));
    STABLE_TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(handleOf(tensor), &bytes));
    return {tensor.as<uint8_t>() - offset * bytesOf(tensor.dtype), static_cast<size_t>(bytes)};
  }

 private:
  static AtenTensorHandle handleOf(const Tensor& tensor) {
    return static_cast<AtenTensorHandle>(tensor.handle);
  }

  std::vector<AtenTensorHandle> handles_;
};

using Unpack = Argument (*)(TorchContext&, StableIValue);

template <typename T>
Argument unpack(TorchContext& context, StableIValue value) {
  if constexpr (std::is_same_v<T, AtenTensorHandle>) {
    return context.adopt(torch::stable::detail::to<T>(value));
  } else {
    return torch::stable::detail::to<T>(value);
  }
}

template <typename T>
Argument unpackOptional(TorchContext& context, StableIValue value) {
  const auto inner = torch::stable::detail::to<std::optional<StableIValue>>(value);
  return inner ? unpack<T>(context, *inner) : Argument();
}

Unpack unpackerOf(std::string_view type) {
  constexpr std::array<std::pair<std::string_view, Unpack>, 9> kUnpackers{
      {{"Tensor", unpack<AtenTensorHandle>},
       {"Tensor?", unpackOptional<AtenTensorHandle>},
       {"int", unpack<int64_t>},
       {"int?", unpackOptional<int64_t>},
       {"int[]", unpack<Sizes>},
       {"float", unpack<double>},
       {"float?", unpackOptional<double>},
       {"float[]", unpack<std::vector<double>>},
       {"bool", unpack<bool>}}};
  return std::ranges::find(kUnpackers, type, &std::pair<std::string_view, Unpack>::first)->second;
}

struct BoundOp {
  explicit BoundOp(const Schema& schema) : call(callOf(schema.kind)), results(schema.results) {
    for (const Schema::Operand& operand : schema.operands) unpackers.push_back(unpackerOf(operand.type));
  }

  void run(StableIValue* stack) const {
    TorchContext context;
    std::array<Argument, kMaxOperands> values;
    for (size_t i = 0; i < unpackers.size(); ++i) values.at(i) = unpackers[i](context, stack[i]);
    Arguments arguments({values.data(), unpackers.size()});
    const Results tensors = call(context, arguments);
    for (int64_t i = 0; i < results; ++i) stack[i] = context.release(tensors[i]);
  }

  Call* call;
  int64_t results;
  std::vector<Unpack> unpackers;
};

// torch takes a plain function for each op.
template <size_t Index>
void runOp(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  static const BoundOp op(schemas()[Index]);
  op.run(stack);
}

}  // namespace

std::string whyTorchDoesNotFit() {
  if (aoti_torch_abi_version && aoti_torch_abi_version() >= TORCH_TARGET_VERSION) return {};
  return "This jitquant runtime needs torch 2.10 or later, and the process has an older one. Install a newer "
         "torch, or build the runtime for this one: cmake -S csrc/runtime -DJITQUANT_TORCH_DIR=...";
}

void registerOps() {
  using Library = torch::stable::detail::StableLibrary;
  static Library definitions(Library::Kind::FRAGMENT, "jitquant", nullptr, __FILE__, __LINE__);
  try {
    definitions.def(kIsaSignature);
  } catch (const std::runtime_error&) {
    return;  // another copy has defined it
  }

  static Library anyDevice(Library::Kind::IMPL, "jitquant", "CompositeExplicitAutograd", __FILE__, __LINE__);
  anyDevice.impl("isa", TORCH_BOX(&isaName));
  for (int64_t format = 1; format <= kFormatVersion; ++format) {
    definitions.def(formatOpSignature(format).c_str());
    anyDevice.impl(formatOp(format).c_str(), TORCH_BOX(&formatVersion));
  }

  static Library cpu(Library::Kind::IMPL, "jitquant", "CPU", __FILE__, __LINE__);
  for (const Schema& schema : schemas()) definitions.def(schema.signature().c_str());
  []<size_t... Indices>(std::index_sequence<Indices...>) {
    (cpu.impl(schemas()[Indices].overloadedName().c_str(), runOp<Indices>), ...);
  }(std::make_index_sequence<static_cast<size_t>(OpKind::Count)>());
}

}  // namespace jitquant::runtime
