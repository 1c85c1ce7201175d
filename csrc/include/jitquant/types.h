// The vocabulary that the public API and the passes share.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <map>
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

// Auto picks static or dynamic quantization for each layer.
enum class Mode { Dynamic = 0, Static = 1, Auto = 2 };

enum class Precision { Float, Static, Dynamic, Float16, Table8, Table4, PerRow, WeightOnly, Int4 };

// Scripted observers, as jitquant.script_qconfig makes them.
struct QConfig {
  torch::jit::Module activation, weight;
};

// By module path; "" is the root. An empty value leaves that submodule in float.
using QConfigs = std::map<std::string, std::optional<QConfig>>;

// A precision to use in place of the default one. Guards can still leave the layer in float.
struct Choice {
  Precision precision = Precision::Float;
  std::string reason = "it was asked to";  // reported if the precision is Float
};

// By layer name.
using Choices = std::map<std::string, Choice>;

struct ConvertOptions {
  bool debug = false;                       // stop at quantize and dequantize nodes around float ops
  std::vector<std::string> preserved = {};  // attributes and methods to keep
  Choices choices = {};
};

// What became of one op that has an int8 kernel.
struct LayerReport {
  std::string name;    // unique in the module: the path, with more if that is not enough
  std::string path;    // the submodule that the op belongs to; empty for the root
  std::string method;  // the root's method that holds the op
  std::string op;      // such as aten::linear
  Precision precision = Precision::Float;
  std::string kernel;       // empty if the op stays in float
  std::string reason;       // why it stays in float
  int64_t weightBytes = 0;  // in float
};

}  // namespace jitquant
