// The vocabulary that the public API and the passes share.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace jitquant {

// Bad input. The message names the cause, and the input is as it was.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Things the user should know about a call that succeeded.
using Warnings = std::vector<std::string>;

// The values are those of torch's QuantType.
enum class QuantType { Dynamic = 0, Static = 1 };

// What became of one op that has an int8 kernel.
struct LayerReport {
  std::string name;       // unique in the module: the path, with a suffix if that is not enough
  std::string path;       // the submodule that the op belongs to; empty for the root
  std::string method;     // the root's method that holds the op
  std::string op;         // such as aten::linear
  std::string precision;  // static, dynamic, float16, table8, table4 or float
  std::string kernel;     // empty if the op stays in float
  std::string reason;     // why it stays in float
  int64_t weightBytes = 0;  // in float
};

}  // namespace jitquant
