// What each op means for quantization. An op that has no row here runs in float. Which kernel runs it, and
// within which limits, is for a backend to say.
#pragma once

#include "analysis/static_values.h"

namespace jitquant {

// Where the qparams of an op's output come from. An op with one of the first three rules is a layer.
enum class Rule {
  Weighted,  // has a weight
  Observed,  // has a range of its own, from calibration
  Scalar,    // add or mul by a number, so its range follows from the input's
  Exact,     // only moves or picks values, so it works on the quantized tensor
  Inherit,   // stays inside the input's range
  Fixed,     // has a range that is known beforehand
  Metadata,  // reads only the shape, which the quantized tensor has too
  Like,      // makes a new float tensor, from the input's shape and dtype
};

enum class Family {
  None,
  Linear,
  Conv,
  Recurrent,
  Cell,
  Embedding,
  Bag,
  Concat,
  BatchNorm,
  Pool,
  Upsample,
  Pad,
  Clamp,
  Dropout,
};

// Says why a node does not mean what its row describes.
using Guard = Reason (*)(Node*, StaticValues&);

struct Op {
  std::string_view schema = {};  // name and overload; the in-place twin shares the row
  Rule rule;
  Family family = Family::None;
  Guard guard = nullptr;
  std::vector<size_t> inputs = {0};  // the activations
  std::vector<size_t> weights = {};
  bool fusesClamp = false;      // a ReLU or clamp after it can be part of the layer
  bool keepsPrecision = false;  // Inherit: the output fills the range about as well as the input
  int64_t spatialDims = 0;      // Pool, Upsample
  double scale = 0;             // Fixed
  int64_t zeroPoint = 0;        // Fixed
  int generation = 1;           // of layer names; a row that is new since a release takes a higher one

  bool isLayer() const { return rule == Rule::Weighted || rule == Rule::Observed || rule == Rule::Scalar; }
  bool isLookup() const { return family == Family::Embedding || family == Family::Bag; }
  bool isRecurrent() const { return family == Family::Recurrent || family == Family::Cell; }
  bool joinsTensors() const { return inputs.size() > 1 || family == Family::Concat; }
};

const std::vector<Op>& opTable();
std::string_view nameOf(Rule rule);

const Op* opOf(Node* node);
bool hasRule(Node* node, Rule rule);
bool hasFamily(Node* node, Family family);
Reason guardOf(Node* node, StaticValues& statics);

// The uses through which a weighted op reads its weights.
std::vector<Use> weightUses(Node* node);
bool isWeightUse(const Use& use);
bool isActivationUse(const Use& use);

// The values that an op reads as activations: for cat, the elements of its list, if they are known.
std::vector<Use> activationUses(Node* node);

// The one use of `value` that reads more than its shape, if it is in the block of the value's node.
Node* soleDataUser(Value* value);

}  // namespace jitquant
