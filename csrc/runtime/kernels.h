// The interface between the operators and the kernels, which are compiled once for each ISA.
//
//   const Schedule schedule = kernels.linear.schedule(params, maxThreads);
//   kernels.linear.run(params, schedule, workspace, {0, schedule.tasks});    // or a range for each thread
//
// The operator has checked the parameters, so a kernel trusts their pointers and sizes. They are plain data:
// a member function would be compiled for several ISAs under one name.
#pragma once

#include "runtime/format.h"

namespace jitquant::runtime {

struct Range {
  int64_t begin, end;
};

struct Schedule {
  int64_t tasks;           // they write disjoint parts of the result, and can run in any order
  int64_t threads;         // how many are worth waking
  int64_t workspaceBytes;  // for each call of `run`; aligned to a cache line, and with any contents
  int64_t maxThreads;      // as given
};

// The result depends neither on `maxThreads` nor on how the tasks are split into ranges.
template <typename Params>
struct Kernel {
  Schedule (*schedule)(const Params&, int64_t maxThreads);
  void (*run)(const Params&, const Schedule&, void* workspace, Range tasks);
};

constexpr int64_t kCacheLine = 64;

// Of one core, in bytes.
struct CacheSizes {
  int64_t l1, l2;
};
const CacheSizes& cacheSizes();

// A value q of channel c stands for scales[c] * (q - zeroPoints[c]). Without scales, a tensor holds floats.
struct QParams {
  const float* scales = nullptr;
  const float* zeroPoints = nullptr;
};

struct Dim {
  int64_t size, stride;
};

// A tensor as rows of channels. Strides count elements.
struct InputRows {
  const void* data = nullptr;
  int64_t stride = 0;
  QParams qparams = {};
  int64_t channelStride = 1;
  // If the rows are not all one stride apart: the dimensions that they span, the innermost first.
  const Dim* dims = nullptr;
  int64_t rank = 0;
};

struct OutputRows {
  void* data = nullptr;
  int64_t stride = 0;
  QParams qparams = {};
  int64_t plane = 0;  // if above 1, floats are NCHW with this many pixels, and `stride` is the channel count
};

// An instruction whose arguments name slots, unless it is a leaf. A slot holds one value of a tile.
struct Step {
  Instruction instruction;
  int64_t slot;
};

struct ProgramParams {
  const Step* steps = nullptr;
  int64_t count = 0, slots = 0;
  const float* constants = nullptr;
  int64_t constantStride = 0;
  InputRows operands[kMaxPointwiseOperands] = {};  // in an epilogue, the first is not used
};

// What follows a kernel's arithmetic, in this order.
struct Epilogue {
  Activation activation = Activation::None;
  float alpha = 0, beta = 0;  // the bounds of a clamp, or a slope
  Combine combine = Combine::None;
  InputRows other = {};
  OutputRows output = {};
  const ProgramParams* program = nullptr;
  int64_t firstChannel = 0, firstRow = 0;  // of the output, at which the kernel's own start
  const float* slopes = nullptr;           // of a LeakyReLU, for each channel, in place of `alpha`
};

struct Weights {
  const uint8_t* packed = nullptr;
  WeightType type = WeightType::Int8;
  int64_t n = 0, k = 0;             // the outputs and inputs of one matrix, without padding
  const float* channels = nullptr;  // see ChannelRow; without it, there is no scale and no bias
  int64_t channelStride = 0;        // between the rows of `channels`
  bool takesFloats = false;         // inputs are not quantized; always so with Float32
};

struct Normalization {
  Norm kind = Norm::None;
  float epsilon = 0;
  const float* gains = nullptr;  // if there are any, there are offsets too
  const float* offsets = nullptr;
};

struct LinearParams {
  InputRows input;  // its channels adjoin
  int64_t rows = 0;
  Normalization norm = {};  // of a float input
  QParams qparams = {};     // to quantize a float input with; without them, it is quantized per row
  Weights weights;
  Epilogue epilogue;
  bool backwards = false;  // reads the weights from their end, which an earlier call has left in the cache
  int64_t batches = 1;     // each has `rows` rows, and a matrix of its own
};

// From `matrices` of `k` rows and `n` channels to their Float32 panels.
struct PackFloatsParams {
  InputRows input;
  int64_t matrices = 0, n = 0, k = 0;
  uint8_t* packed = nullptr;  // aligned to a cache line
};

// Output i of an axis reads the inputs origin + i * stride + tap * dilation. It is stored at
// resultOrigin + i * resultStep of `resultSize`, which differs from i in a transposed convolution.
struct Axis {
  int64_t inputs = 1, outputs = 1, taps = 1;
  int64_t stride = 1, dilation = 1, origin = 0;
  int64_t resultSize = 1, resultStep = 1, resultOrigin = 0;
};

// A kernel may read this far past the end of `ConvParams::zeros`.
constexpr int64_t kSlackBytes = 64;

struct ConvParams {
  InputRows input;  // NHWC, with one stride between pixels. Floats are quantized per window.
  int64_t images = 0, channels = 0, groups = 1;
  Axis axes[kAxes];
  PaddingMode paddingMode = PaddingMode::Zeros;
  const uint8_t* zeros = nullptr;  // one pixel of the input's type that stands for zeros
  Weights weights;                 // a matrix for each group; if depthwise, [taps][channels]
  Epilogue epilogue;
  const float* gains = nullptr;  // of each channel of a float input, before it is quantized
};

// Output i of an axis reads the inputs positions[starts[i]] to positions[starts[i + 1] - 1].
struct Taps {
  int64_t inputs = 1, outputs = 1;
  const int64_t* starts = nullptr;
  const int64_t* positions = nullptr;
  const float* weights = nullptr;
};

struct ResampleParams {
  InputRows input;  // NHWC, with one stride between pixels
  int64_t images = 0, channels = 0;
  Taps axes[kAxes];
  bool takesMaximum = false;  // else the weighted sum
  Epilogue epilogue;
};

struct ElementwiseParams {
  InputRows input;
  int64_t images = 0, pixels = 0, channels = 0;
  bool otherIsGate = false;  // the other operand has one row for each image, and multiplies the input
  Epilogue epilogue;
  // A scale for each channel and then a bias, which come before the epilogue.
  const float* affine = nullptr;
  int64_t affineStride = 0;  // from one image's to the next
};

// For each chunk of an image's pixels, the mean of each channel and then its sum of squares about that mean.
struct MomentsParams {
  InputRows input;  // NHWC, with one stride between pixels
  int64_t images = 0, pixels = 0, channels = 0, chunkPixels = 0;
  float* moments = nullptr;
};

struct NormParams {
  InputRows input;  // its channels adjoin
  int64_t rows = 0, width = 0;
  Normalization norm;
  Epilogue epilogue;
};

struct PointwiseParams {
  ProgramParams program;
  int64_t rows = 0, channels = 0;
  float* output = nullptr;  // contiguous
};

// The input is contiguous, as [outer][length][inner], and the op works along `length`.
struct AxisParams {
  const float* input = nullptr;
  float* output = nullptr;
  int64_t outer = 0, length = 0, inner = 0;
};

struct SoftmaxParams {
  AxisParams axis;
  bool isLog = false;
};

struct ReduceParams {
  AxisParams axis;
  Reduction kind = Reduction::Sum;
};

constexpr int64_t kMaxScoreTerms = 3;

// A bias or a mask of the scores.
struct ScoreTerm {
  Masking masking = Masking::Add;
  bool isBool = false;
  int64_t queryStride = 0, keyStride = 0;
};

struct AttentionHead {
  const float *queries, *keys, *values;
  float* output;
  const void* terms[kMaxScoreTerms];
};

struct AttentionParams {
  const AttentionHead* heads = nullptr;
  int64_t headCount = 0, queries = 0, keys = 0, keyWidth = 0, valueWidth = 0;  // there is at least one key
  int64_t queryStride = 0, keyStride = 0, valueStride = 0, outputStride = 0;
  int64_t termCount = 0;
  ScoreTerm terms[kMaxScoreTerms] = {};  // applied in this order
  bool maskedRowsGiveZeros = false;      // else NaN
  bool isCausal = false;
  bool usesInt8 = false;
  float scale = 1, fill = 0;
};

// The keys that one task of the decode kernel reads. With fewer, its streams are too short for the CPU's
// prefetcher.
constexpr int64_t kDecodeChunk = 512;

struct PastHead {
  const float *keys, *values;
};

struct DecodeParams {
  AttentionParams attention;
  int64_t groupSize = 1;      // of neighbouring heads with the same keys and values
  float* partials = nullptr;  // [heads][queries][chunks][2 + valueWidth], if there is more than one chunk
  // For each head, where its first `pastLength` keys and values lie. They are copied to their place in the
  // head.
  const PastHead* past = nullptr;
  int64_t pastLength = 0, pastKeyStride = 0, pastValueStride = 0;
  bool bypassesCaches = false;  // with non-temporal stores; each row of a head must be whole cache lines
};

// One row of RoPE: x * cos + cat(-x[half:], x[:half]) * sin.
struct RopeRow {
  const float *input, *cosines, *sines;
  float* output;
};

struct RopeParams {
  const RopeRow* rows = nullptr;
  int64_t count = 0, width = 0;
  bool isInterleaved = false;     // it pairs neighbours in place of the halves
  bool hasFactorPerPair = false;  // the cosines and sines have half the width
};

// One time step of a recurrent cell, after its two GEMMs. The gates of a row adjoin, in torch's order.
struct GatesParams {
  Cell cell = Cell::Lstm;
  int64_t rows = 0, width = 0;
  const float *fromInput = nullptr, *fromHidden = nullptr;
  float *hidden = nullptr, *memory = nullptr;  // changed in place
};

// Bag i holds indices[starts[i]] to indices[starts[i + 1] - 1]. Without `starts`, each index is a bag.
struct EmbeddingParams {
  const uint8_t* table = nullptr;
  WeightType type = WeightType::Int8;
  int64_t width = 0, rowBytes = 0;
  const int64_t *indices = nullptr, *starts = nullptr;
  int64_t bags = 0, skippedIndex = -1;
  const float* factors = nullptr;
  BagMode mode = BagMode::Sum;
  float* output = nullptr;
};

// The kernels of one ISA.
struct Kernels {
  Kernel<LinearParams> linear;
  Kernel<PackFloatsParams> packFloats;
  Kernel<ConvParams> conv, depthwise;
  Kernel<ResampleParams> resample;
  Kernel<ElementwiseParams> elementwise;
  Kernel<MomentsParams> moments;
  Kernel<NormParams> norm;
  Kernel<PointwiseParams> pointwise;
  Kernel<SoftmaxParams> softmax;
  Kernel<ReduceParams> reduce;
  Kernel<AttentionParams> attention;
  Kernel<DecodeParams> decode, mergeChunks;
  Kernel<RopeParams> rope;
  Kernel<GatesParams> gates;
  Kernel<EmbeddingParams> embedding;
};

}  // namespace jitquant::runtime
