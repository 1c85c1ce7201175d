// A binding registers the ops of schemas.h with torch, unpacks their arguments and allocates their results.
// The library has one of two: stable_abi.cpp for torch 2.10 and later, or torch_library.cpp for older ones.
#pragma once

#include <string>

#include "runtime/isa.h"
#include "runtime/operators/calls.h"
#include "runtime/operators/result_pool.h"

namespace jitquant::runtime {

// Empty if the torch in this process is one that the binding was built for. If not, any symbol of torch's can
// be null, so nothing else of the binding may run.
std::string whyTorchDoesNotFit();

// A process may load two copies of this library, as from a package and beside a model. The first one serves,
// and for the others this does nothing.
void registerOps();

constexpr size_t kMaxOperands = 40;

constexpr const char* kIsaSignature = "isa() -> str";

// A file calls the one for its format, so that an older runtime refuses it with this name.
inline std::string formatOp(int64_t format) {
  return "needs_runtime_format_" + std::to_string(format);
}

inline std::string formatOpSignature(int64_t format) {
  return formatOp(format) + "(int token) -> int";
}

inline int64_t formatVersion(int64_t /*token*/) {
  return kFormatVersion;
}

inline std::string isaName() {
  return std::string(activeIsa().name);
}

inline int64_t storageBytes(SizesView sizes, SizesView strides, DType dtype) {
  if (productOf(sizes) == 0) return 0;
  int64_t elements = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) elements += (sizes[dim] - 1) * strides[dim];
  return productOf(std::array{elements, bytesOf(dtype)});
}

}  // namespace jitquant::runtime
