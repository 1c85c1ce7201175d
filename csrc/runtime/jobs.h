// What the kernels are asked to do. A job has been checked: its pointers and sizes can be trusted.
// These are plain data, as a function here would be compiled for several instruction sets under one name.
#pragma once

#include "runtime/format.h"

namespace jitquant::runtime {

// `run` calls `body` on ranges that together make [0, tasks), and returns when all are done.
struct Threads {
  using Body = void (*)(int64_t begin, int64_t end, void* context);

  int64_t count = 1;
  void (*run)(int64_t tasks, Body body, void* context) = nullptr;
};

// A level q of channel c stands for scales[c] * (q - zeroPoints[c]). Without scales, the tensor holds floats.
struct ChannelGrid {
  const float* scales = nullptr;
  const float* zeroPoints = nullptr;
};

// Rows of channels. Strides count elements.
struct Source {
  const void* data = nullptr;
  int64_t stride = 0;
  ChannelGrid grid = {};
};

struct Target {
  void* data = nullptr;
  int64_t stride = 0;
  ChannelGrid grid = {};
  int64_t plane = 0;  // if not 0, floats lie as [image][channel][plane], and `stride` is the channel count
};

struct Epilogue {
  Activation activation = Activation::None;
  float alpha = 0, beta = 0;  // the bounds of a clamp, or a slope
  Combine combine = Combine::None;
  Source other = {};
  Target target = {};
};

struct Weights {
  const uint8_t* packed = nullptr;
  int64_t bits = 8;                // or 4 in a linear layer, or 32 for the floats of a convolution
  int64_t outputs = 0, depth = 0;  // of one matrix, without padding
  const float* channels = nullptr;
  int64_t channelStride = 0;  // between the rows of `channels`
};

struct Normalization {
  Norm kind = Norm::None;
  float epsilon = 0;
  const float* gains = nullptr;  // if there are any, there are offsets too
  const float* offsets = nullptr;
};

struct LinearJob {
  Source input;
  int64_t rows = 0;
  Normalization norm = {};  // of a float input
  ChannelGrid grid = {};    // for a float input; without one, each row gets a range of its own
  Weights weights;
  Epilogue epilogue;
  bool backwards = false;  // reads the weights from their end, which an earlier call has left in the cache
};

// Output i of an axis reads the inputs origin + i * stride + tap * dilation, and is stored at
// placeOrigin + i * placeStep of `places`.
struct Axis {
  int64_t inputs = 1, outputs = 1, taps = 1;
  int64_t stride = 1, dilation = 1, origin = 0;
  int64_t places = 1, placeStep = 1, placeOrigin = 0;
};

constexpr int64_t kSlackBytes = 64;

struct ConvJob {
  Source input;  // channels last, and dense. With 8-bit weights, floats get a range for each window.
  int64_t images = 0, groups = 1;
  Axis axes[kAxes];
  const uint8_t* padding = nullptr;  // one pixel of the input that stands for zeros, then kSlackBytes
  Weights weights;                   // a matrix for each group; if depthwise, int8 [taps][channels]
  Epilogue epilogue;
  const float* gains = nullptr;  // of each channel of a float input, before its windows are rounded
};

// Output i of an axis reads the inputs positions[starts[i]] to positions[starts[i + 1] - 1].
struct Taps {
  int64_t inputs = 1, outputs = 1;
  const int64_t* starts = nullptr;
  const int64_t* positions = nullptr;
  const float* weights = nullptr;
};

struct ResampleJob {
  Source input;
  int64_t images = 0, channels = 0;
  Taps axes[kAxes];
  bool takesMaximum = false;  // else the weighted sum
  Epilogue epilogue;
};

struct ElementwiseJob {
  Source input;
  int64_t images = 0, pixels = 0, channels = 0;
  bool isPlanar = false;     // the input is floats, as [image][channel][pixel]
  bool otherIsGate = false;  // the other operand has one row for each image
  Epilogue epilogue;
};

struct GroupNormJob {
  Source input;  // channels last, and dense
  int64_t images = 0, pixels = 0, channels = 0;
  int64_t groups = 1;  // with none, nothing is standardized
  Normalization norm;  // with a gain and an offset for each channel
  Epilogue epilogue;
};

struct NormJob {
  const float* input = nullptr;
  float* output = nullptr;
  int64_t rows = 0, width = 0;
  Normalization norm;
};

struct Head {
  const float *queries, *keys, *values;
  const void* mask;
  float* output;
};

struct AttentionJob {
  const Head* heads = nullptr;
  int64_t headCount = 0, queries = 0, keys = 0, keyWidth = 0, valueWidth = 0;
  int64_t queryStride = 0, keyStride = 0, valueStride = 0, outputStride = 0;
  int64_t maskQueryStride = 0, maskKeyStride = 0;
  Masking masking = Masking::Fused;
  bool maskIsBool = false, isCausal = false, roundsProducts = false;
  float scale = 1, fill = 0;
};

// One row of x * cos + cat(-x[half:], x[:half]) * sin.
struct RotationRow {
  const float *input, *cosines, *sines;
  float* output;
};

// One time step. The gates of a row lie side by side, in torch's order.
struct GatesJob {
  Cell cell = Cell::Lstm;
  int64_t rows = 0, width = 0;
  const float *fromInput = nullptr, *fromHidden = nullptr;
  float *hidden = nullptr, *memory = nullptr;  // changed in place
};

// Bag i holds indices[starts[i]] to indices[starts[i + 1] - 1]. Without `starts`, each index is a bag.
struct BagJob {
  const uint8_t* table = nullptr;
  int64_t bits = 8, width = 0, rowBytes = 0;
  const int64_t *indices = nullptr, *starts = nullptr;
  int64_t bags = 0, skippedIndex = -1;
  const float* factors = nullptr;
  BagMode mode = BagMode::Sum;
  float* output = nullptr;
};

// The kernels of one instruction set.
struct Kernels {
  void (*linear)(const LinearJob&, const Threads&);
  void (*conv)(const ConvJob&, const Threads&);
  void (*depthwise)(const ConvJob&, const Threads&);
  void (*resample)(const ResampleJob&, const Threads&);
  void (*elementwise)(const ElementwiseJob&, const Threads&);
  void (*norm)(const NormJob&, const Threads&);
  void (*groupNorm)(const GroupNormJob&, const Threads&);
  void (*attention)(const AttentionJob&, const Threads&);
  void (*rotate)(const RotationRow* rows, int64_t count, int64_t width);
  void (*gates)(const GatesJob&);
  void (*bags)(const BagJob&, const Threads&);
};

}  // namespace jitquant::runtime
