// All that jitquant knows about ops. An op that has no row here runs in float.
#pragma once

#include "ir/static_values.h"

namespace jitquant {

// Where the qparams of an op's output come from.
enum class Rule {
  Weighted,  // has a weight, and a kernel that packs it; see Family
  Observed,  // has a kernel that takes the output's own range
  Scalar,    // add or mul by a number; the kernel derives the range
  Exact,     // only moves or picks values, so it works on the quantized tensor
  Inherit,   // stays inside the input's range
  Fixed,     // has a range that is known beforehand
  Metadata,  // reads only the shape, which the quantized tensor has too
  Like,      // makes a new float tensor, from the input's shape and dtype
};

enum class Family { None, Linear, Conv, Recurrent, Cell, Embedding, Bag };

// In `kernelArguments`, beside positions of the float op's inputs.
constexpr int kOutputScale = -1, kOutputZeroPoint = -2;

// Says why an op cannot run in int8 here, under the quantized engine in force.
using Guard = Reason (*)(Node*, StaticValues&);

struct Op {
  std::string_view schema = {};  // name and overload; the in-place twin shares the row
  Rule rule;
  Family family = Family::None;
  Guard guard = nullptr;
  std::string_view kernel = {};
  std::vector<int> kernelArguments = {};
  std::vector<size_t> inputs = {0};  // the activations
  std::vector<size_t> weights = {};
  bool fusesRelu = false;       // the kernel has a twin that ends in _relu
  bool denseInput = false;      // the kernel is right on contiguous memory only
  bool int8InPlace = true;      // the in-place twin takes a quantized tensor
  bool torchPropagates = true;  // torch's prepare_jit puts no observer after it
  bool keepsPrecision = false;  // Inherit: the output fills the range about as well as the input
  int64_t batchRank = 0;        // the kernel wants this many dimensions, where float takes fewer
  double scale = 0;             // Fixed
  int64_t zeroPoint = 0;        // Fixed
};

const std::vector<Op>& opTable();
std::string_view nameOf(Rule rule);
const Op* opOf(Node* node);
bool hasRule(Node* node, Rule rule);
Reason guardOf(Node* node, StaticValues& statics);

// The uses through which a weighted op reads its weights.
std::vector<Use> weightUses(Node* node);
bool isWeightUse(const Use& use);
bool isActivationUse(const Use& use);

// The values that an op reads as activations: for cat, the elements of its list, if they are known.
std::vector<Use> activationUses(Node* node);

inline Value* valueOf(const Use& use) {
  return use.user->input(use.offset);
}

// Replaces an in-place op by its twin that makes a new tensor, and returns the node that stands there.
Node* makeFunctional(Node* node);

// The qualified name of the op, without the underscore of an in-place twin.
std::string functionalName(Node* node);

}  // namespace jitquant
