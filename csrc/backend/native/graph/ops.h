// The ops of the native graph. Each is a struct of typed parameters, and stands at one node of the method's
// TorchScript graph, which gives it its place in the control flow and its readers.
//
//   PoolOp& pool = graph.insert<PoolOp>(/*before=*/node);
//   pool.input = node->input(0);
//   pool.mode = runtime::Resampling::Max;
//   graph.replace(node->output(), pool.output());
#pragma once

#include <deque>

#include "layers/layer.h"
#include "observe/covariance.h"
#include "runtime/geometry.h"
#include "runtime/program.h"
#include "runtime/schemas.h"

namespace jitquant::native {

using runtime::OpKind;
using runtime::Role;
using runtime::WeightType;

struct NativeOp;

// An op's reference to a value, or to none. It is a use of that value in the TorchScript graph, so it follows
// a replacement, and keeps the value's computation alive.
class Port {
 public:
  explicit Port(NativeOp* owner, Role role = Role::Weight) : owner_(owner), role_(role) {}
  Port(const Port&) = delete;

  Port& operator=(Value* value);
  Port& operator=(const Port& other) { return *this = other.get(); }

  Value* get() const;
  operator Value*() const { return get(); }
  Value* operator->() const { return get(); }
  Role role() const { return role_; }

 private:
  NativeOp* owner_;
  Role role_;
  std::optional<size_t> index_;  // among the inputs of the owner's node
};

// With any number of spatial dimensions; with none, both are just contiguous.
enum class Layout { NCHW, NHWC };

struct NativeOp {
  explicit NativeOp(OpKind kind) : kind(kind) {}
  virtual ~NativeOp() = default;

  const runtime::Schema& schema() const { return runtime::schemaOf(kind); }
  Value* output() const { return node->output(0); }

  // If not, torch may have laid the same result out otherwise.
  virtual bool givesContiguous() const { return true; }

  OpKind kind;  // of its first format; emitCalls picks a later one if it needs to
  Node* node = nullptr;
  std::vector<Port*> ports;  // those that are set, in the order of the node's inputs

  Port input{this, Role::Input};

  Layer* layer = nullptr;           // the weighted layer that it runs
  std::vector<Layer*> fusedLayers;  // the layers without a weight whose work it does
  double typicalInputSize = 0;      // in elements, if it runs a layer that calibration has seen
};

struct Activation {
  runtime::Activation kind = runtime::Activation::None;
  double alpha = 0, beta = 0;

  bool isNone() const { return kind == runtime::Activation::None; }
};

// A pointwise program with what it reads.
struct Formula {
  Formula(NativeOp* owner, Role role) : owner(owner), role(role) {}

  bool empty() const { return code.instructions.empty(); }
  void addOperand(Value* value) { operands.emplace_back(owner, role) = value; }
  void addConstant(Value* value) { constants.emplace_back(owner) = value; }
  void clear();

  NativeOp* owner;
  Role role;
  runtime::Program code;
  std::deque<Port> operands;   // in an epilogue they count from 1, as 0 is the op's own result
  std::deque<Port> constants;  // each has one value for each channel; only in an epilogue
};

// A place in the buffer of a cat, if `total` is not 0.
struct Destination {
  explicit Destination(NativeOp* owner) : earlierPart(owner, Role::Destination) {}

  Port earlierPart;               // without one, the op allocates the buffer
  int64_t offset = 0, total = 0;  // in channels
};

// An op on [..., channels, spatial dimensions] whose kernel ends in an epilogue: it combines each result with
// another tensor, applies an activation, runs a program, and stores floats or requantizes.
struct EpilogueOp : NativeOp {
  using NativeOp::NativeOp;

  bool hasEmptyEpilogue() const {
    return activation.isNone() && combine == runtime::Combine::None && program.empty();
  }
  bool givesContiguous() const override { return spatialDims == 0 || outputLayout == Layout::NCHW; }

  int64_t spatialDims = 0;
  int64_t knownChannels = 0;  // of its result, as channelsOf has found them
  mutable std::optional<at::Tensor>
      calibratedRange;  // of its result, once calibratedOutputQParams has looked

  Activation activation;
  runtime::Combine combine = runtime::Combine::None;
  Port other{this, Role::Other};
  Formula program{this, Role::ProgramOperand};

  Layout outputLayout = Layout::NCHW;
  Port outputQParams{this, Role::OutputQParams};  // [2, channels], if the result is uint8
  int64_t outputQParamChannels = 0;               // their number, or 0 if it is not known
  Destination destination{this};
};

// A float weight with its bias, and what packWeights makes of them.
struct Weights {
  explicit Weights(NativeOp* owner) : weight(owner), bias(owner), packed(owner), channels(owner) {}

  Port weight, bias;
  Port packed, channels;
};

// A linear layer or a convolution.
struct GemmOp : EpilogueOp {
  using EpilogueOp::EpilogueOp;

  bool isStatic() const { return inputQParams; }
  bool multipliesFloats() const { return isWeightOnly || weightType == WeightType::Float32; }

  runtime::Geometry geometry;
  WeightType weightType = WeightType::Int8;
  bool isWeightOnly = false;  // int8 weights meet a float input
  Weights weights{this};

  // A static input has qparams for each channel, [2, channels]. Their scales are `inputScale * inputFactors`.
  // Any other input is quantized per token or per window, after a division by `inputFactors`. Factors that
  // are not set are 1.
  Port inputQParams{this, Role::InputQParams};
  Port inputScale{this}, inputFactors{this}, inputZeroPoints{this};
  Port inputMeans{this};                      // of each channel in calibration, for bias correction
  std::optional<Covariance> inputCovariance;  // from calibration, for rounding with error feedback

  at::Tensor outputRange;  // [2, channels] from calibration, before the epilogue; may be undefined
};

// A norm over the last dimension, then a gain and an offset for each channel. Either part may be missing.
struct NormParams {
  explicit NormParams(NativeOp* owner) : affine(owner) {}

  bool isIdentity() const { return kind == runtime::Norm::None && !affine; }

  runtime::Norm kind = runtime::Norm::None;
  double eps = 0;
  Port affine;  // [2, width]
};

struct LinearOp : GemmOp {
  LinearOp() : GemmOp(OpKind::Linear) {}

  NormParams prologue{this};
};

struct ConvOp : GemmOp {
  ConvOp() : GemmOp(OpKind::Conv) {}

  runtime::PaddingMode paddingMode = runtime::PaddingMode::Zeros;

  bool isInBlock = false;
  std::vector<const ConvOp*> earlierInBlock;  // if it is the last: those that its call runs too
};

// Only an epilogue.
struct ElementwiseOp : EpilogueOp {
  ElementwiseOp() : EpilogueOp(OpKind::Elementwise) {}
};

struct GroupNormOp : EpilogueOp {
  GroupNormOp() : EpilogueOp(OpKind::GroupNorm) {}

  int64_t groups = 0;  // with 0 it applies only `affine`, as a batch norm does
  Port affine{this}, eps{this, Role::Attribute};
};

struct ResamplingOp : EpilogueOp {
  using EpilogueOp::EpilogueOp;

  // Each result is one of the inputs, so that it can keep its quantized value.
  bool onlySelects() const {
    return mode == runtime::Resampling::Max || mode == runtime::Resampling::Nearest ||
           mode == runtime::Resampling::NearestExact;
  }

  runtime::Resampling mode = runtime::Resampling::Max;
};

struct PoolOp : ResamplingOp {
  PoolOp() : ResamplingOp(OpKind::Pool) {}

  std::vector<runtime::Window> windows;
  Port ceilMode{this, Role::Attribute};
};

struct ResizeOp : ResamplingOp {
  ResizeOp() : ResamplingOp(OpKind::Resize) {}

  Port sizes{this, Role::Attribute};
  bool sizesAreFactors = false;
  std::vector<double> fractionalFactors;  // in place of `sizes`
  bool likeInterpolate = false;           // it takes an image without a batch as F.interpolate does
};

// Along the channels. It has no `input`.
struct CatOp : EpilogueOp {
  CatOp() : EpilogueOp(OpKind::Cat) {}

  std::deque<Port> parts;
  int64_t dim = 1;
  // If not, `dim` is the channels only if the parts have a batch dimension, which is not proved.
  bool joinsChannels = true;
};

struct ShuffleOp : EpilogueOp {
  ShuffleOp() : EpilogueOp(OpKind::Shuffle) {}

  runtime::Shuffling mode = runtime::Shuffling::Pixels;
  int64_t factor = 1;
};

// In float.
struct MatmulOp : EpilogueOp {
  MatmulOp() : EpilogueOp(OpKind::Matmul) {}

  Port matrix{this, Role::Input};
};

// An op whose result follows the memory order of an input.
struct AnyLayoutOp : NativeOp {
  using NativeOp::NativeOp;

  bool givesContiguous() const override { return false; }
};

// It has no `input`, and needs no known rank.
struct PointwiseOp : AnyLayoutOp {
  PointwiseOp() : AnyLayoutOp(OpKind::Pointwise) {}

  Formula program{this, Role::Input};
};

struct SoftmaxOp : AnyLayoutOp {
  SoftmaxOp() : AnyLayoutOp(OpKind::Softmax) {}

  int64_t dim = -1;
  bool takesLog = false;
};

struct ReduceOp : AnyLayoutOp {
  ReduceOp() : AnyLayoutOp(OpKind::Reduce) {}

  runtime::Reduction mode = runtime::Reduction::Sum;
  std::vector<int64_t> dims;
  bool keepsDims = false;
};

struct RearrangeOp : NativeOp {
  RearrangeOp() : NativeOp(OpKind::Rearrange) {}

  Port steps{this, Role::Attribute};  // see runtime/rearrangement.h
};

// Along the last dimension, by `index - first`.
struct GatherOp : NativeOp {
  GatherOp() : NativeOp(OpKind::Gather) {}

  Port index{this, Role::Input}, first{this, Role::Attribute};
};

struct NormOp : EpilogueOp {
  NormOp() : EpilogueOp(OpKind::Norm) {}

  NormParams norm{this};
};

// `input` is the query.
struct AttentionOp : NativeOp {
  explicit AttentionOp(OpKind kind = OpKind::Attention) : NativeOp(kind) {}

  bool givesContiguous() const override { return false; }  // the heads of a position lie side by side

  Port key{this, Role::Input}, value{this, Role::Input}, mask{this, Role::Input};
  Port bias{this, Role::Input}, secondBias{this, Role::Input};  // added to the scaled scores, before the mask
  runtime::Masking masking = runtime::Masking::Fused;
  double fill = 0;
  Port scale{this, Role::Attribute}, isCausal{this, Role::Attribute};
  int64_t queryHeadsPerKey = 1;  // 0 leaves it to the sizes; if negative, the heads repeat in turn
  bool mayQuantize = false;      // its two GEMMs may run in int8
};

// Attention to cat([pastKey, key], dim) and cat([pastValue, value], dim), which are its second and third
// results.
struct CachedAttentionOp : AttentionOp {
  CachedAttentionOp() : AttentionOp(OpKind::CachedAttention) {}

  // Takes the operands, the parameters and the layers of an op without a cache.
  void takeOver(AttentionOp& plain);

  Port pastKey{this, Role::Input}, pastValue{this, Role::Input};
  int64_t dim = 0;
  // How attention sees a cache, as in KeyView.
  int64_t headWidth = 0;
  std::vector<int64_t> order;
  bool mergesHeads = false;
};

// cat([past, input], dim) in a buffer with room. Its result is not contiguous, and reaches the caller so.
struct AppendCacheOp : NativeOp {
  AppendCacheOp() : NativeOp(OpKind::AppendCache) {}

  Port past{this, Role::Input};
  int64_t dim = 0;
};

// One step of a `stack` of such results.
struct StackCacheOp : NativeOp {
  StackCacheOp() : NativeOp(OpKind::StackCache) {}

  Port earlier{this, Role::Input};
  int64_t axis = 0, count = 0, dim = 0;
};

struct RopeOp : NativeOp {
  RopeOp() : NativeOp(OpKind::Rotate) {}

  Port cos{this, Role::Input}, sin{this, Role::Input};
  bool isInterleaved = false;     // it pairs neighbours, and not the halves of a row
  bool hasFactorPerPair = false;  // `cos` and `sin` have half the width
};

// A whole recurrent layer, or one cell.
struct RecurrentOp : NativeOp {
  using NativeOp::NativeOp;

  runtime::Cell cell = runtime::Cell::Lstm;
  Port hidden{this, Role::Input}, memory{this, Role::Input}, batchSizes{this, Role::Input};
  Port bidirectional{this, Role::Attribute}, batchFirst{this, Role::Attribute};
  int64_t inputWidth = 0;
  std::deque<Weights> weights;  // the input matrix and the hidden matrix of each layer and direction
};

// `input` is the indices.
struct LookupOp : NativeOp {
  using NativeOp::NativeOp;

  Port table{this}, packedTable{this};
  WeightType weightType = WeightType::Int8;
  int64_t width = 0;
};

struct EmbeddingOp : LookupOp {
  EmbeddingOp() : LookupOp(OpKind::Embedding) {}
};

struct EmbeddingBagOp : LookupOp {
  EmbeddingBagOp() : LookupOp(OpKind::EmbeddingBag) {}

  Port offsets{this, Role::Input}, perSampleWeights{this, Role::Input};
  Port mode{this, Role::Attribute}, includesLastOffset{this, Role::Attribute},
      paddingIndex{this, Role::Attribute};
};

// Reads rows of a linear layer's packed weight, times `factors`.
struct TiedEmbeddingOp : NativeOp {
  TiedEmbeddingOp() : NativeOp(OpKind::TiedEmbedding) {}

  Port packed{this}, channels{this}, factors{this};
};

}  // namespace jitquant::native
