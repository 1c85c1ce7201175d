// The one table of the runtime's ops: their schemas, and the role of each operand. The binding registers the
// ops from it, the native backend emits calls by it, and a test holds docs/native-format.md to it.
//
//   const Schema& conv = schemaOf(OpKind::Conv);
//   conv.signature();                     // "conv(Tensor input, Tensor? grid, ...) -> Tensor"
//   conv.indexOf(Role::OutputQParams);    // the position of `output_grid`
//
// Schemas are a stored format. A row never changes: a new argument takes a new op and a new format version.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace jitquant::runtime {

enum class OpKind {
  Linear,
  Conv,
  Elementwise,
  GroupNorm,
  Pool,
  Resize,
  Cat,
  Norm,
  Attention,
  Rotate,
  Recurrent,
  Cell,
  Embedding,
  TiedEmbedding,
  EmbeddingBag,
  PackWeight,
  PackDepthwise,
  ArrangeConv,
  PackTable,
  LinearV2,
  ConvV2,
  ElementwiseV2,
  GroupNormV2,
  PoolV2,
  ResizeV2,
  CatV2,
  NormV2,
  AttentionV2,
  ConvBlock,
  Shuffle,
  Matmul,
  Pointwise,
  Softmax,
  Reduce,
  Rearrange,
  Gather,
  CachedAttention,
  AppendCache,
  StackCache,
  RotateV2,
  Count,
};

enum class Role {
  Input,           // an activation; it may be uint8 if the op has InputQParams
  InputQParams,    // of the uint8 inputs, or those that a float input is quantized with
  Other,           // the epilogue's second operand
  OtherQParams,    // if that is uint8
  OutputQParams,   // with them, the epilogue requantizes its result to uint8
  ProgramOperand,  // a tensor that the epilogue's program reads
  ProgramQParams,  // if the operand before it is uint8
  Destination,     // a part of the `cat` whose buffer the result is written into
  Weight,          // a tensor that is the same at every call
  Attribute,       // no tensor
};

struct Schema {
  struct Operand {
    std::string_view type, name;
    Role role = Role::Attribute;
  };

  OpKind kind;
  std::string_view name;
  std::vector<Operand> operands;
  int64_t results = 1;             // all are tensors
  int64_t format = 1;              // the first format version that has the op
  std::string_view overload = {};  // "v2" for an op of format 2 that extends one of format 1

  std::optional<size_t> indexOf(Role role) const {
    const auto found = std::ranges::find(operands, role, &Operand::role);
    return found == operands.end() ? std::nullopt : std::optional<size_t>(found - operands.begin());
  }

  bool hasEpilogue() const { return indexOf(Role::OutputQParams).has_value(); }

  std::string qualifiedName() const { return "jitquant::" + std::string(name); }

  std::string overloadedName() const {
    return std::string(name).append(overload.empty() ? "" : ".").append(overload);
  }

  std::string signature() const {
    std::string text = overloadedName();
    for (const Operand& operand : operands) {
      text.append(&operand == operands.data() ? "(" : ", ");
      text.append(operand.type).append(" ").append(operand.name);
    }
    if (results == 1) return text + ") -> Tensor";
    for (int64_t i = 0; i < results; ++i) text.append(i == 0 ? ") -> (Tensor" : ", Tensor");
    return text + ")";
  }
};

// In the order of OpKind.
inline const std::vector<Schema>& schemas() {
  using Operand = Schema::Operand;
  static const std::vector<Schema> table = [] {
    const auto input = [](std::string_view name) { return Operand{"Tensor", name, Role::Input}; };
    const auto optionalInput = [](std::string_view name) { return Operand{"Tensor?", name, Role::Input}; };
    const auto weight = [](std::string_view name) { return Operand{"Tensor", name, Role::Weight}; };
    const auto optionalWeight = [](std::string_view name) { return Operand{"Tensor?", name, Role::Weight}; };
    const auto withEpilogue = [](std::vector<Operand> operands) {
      for (const Operand& operand : {Operand{"int", "activation"},
                                     {"float", "alpha"},
                                     {"float", "beta"},
                                     {"int", "combine"},
                                     {"Tensor?", "other", Role::Other},
                                     {"Tensor?", "other_grid", Role::OtherQParams},
                                     {"Tensor?", "output_grid", Role::OutputQParams},
                                     {"bool", "planar"}})
        operands.push_back(operand);
      return operands;
    };
    const Operand qparams{"Tensor?", "grid", Role::InputQParams};
    // clang-format off
    std::vector<Schema> all{
        {OpKind::Linear, "linear",
         withEpilogue({input("input"), qparams, {"bool", "is_rounded"}, weight("weight"), weight("channels"),
                       {"int", "width"}, {"int", "norm"}, optionalWeight("affine"), {"float", "eps"}})},
        {OpKind::Conv, "conv",
         withEpilogue({input("input"), qparams, {"bool", "is_rounded"}, weight("weight"), weight("channels"),
                       {"int[]", "geometry"}, optionalWeight("gains")})},
        {OpKind::Elementwise, "elementwise", withEpilogue({input("input"), qparams, {"int", "dims"}})},
        {OpKind::GroupNorm, "group_norm",
         withEpilogue({input("input"), qparams, {"int", "dims"}, {"int", "groups"}, weight("affine"),
                       {"float", "eps"}})},
        {OpKind::Pool, "pool",
         withEpilogue({input("input"), qparams, {"int", "kind"}, {"int[]", "windows"}, {"bool", "ceil_mode"}})},
        {OpKind::Resize, "resize",
         withEpilogue({input("input"), qparams, {"int", "dims"}, {"int", "kind"}, {"int[]", "sizes"},
                       {"bool", "are_factors"}, {"bool", "like_interpolate"}})},
        // The parts are no list, as the stable ABI moves the tensors out of a list that the graph may still need.
        {OpKind::Cat, "cat",
         withEpilogue({input("part0"), optionalInput("part1"), optionalInput("part2"), optionalInput("part3"),
                       optionalInput("part4"), optionalInput("part5"), optionalInput("part6"),
                       optionalInput("part7"), qparams, {"int", "dims"}, {"int", "dim"}})},
        {OpKind::Norm, "norm", {input("input"), {"int", "norm"}, optionalWeight("affine"), {"float", "eps"}}},
        {OpKind::Attention, "attention",
         {input("query"), input("key"), input("value"), optionalInput("mask"), {"int", "masking"},
          {"float", "fill"}, {"float?", "scale"}, {"bool", "is_causal"}, {"int", "repeats"},
          {"bool", "may_round"}}},
        {OpKind::Rotate, "rotate", {input("input"), input("cos"), input("sin")}},
        {OpKind::Recurrent, "recurrent",
         {input("input"), optionalInput("batch_sizes"), input("hidden"), optionalInput("memory"),
          weight("weights"), weight("channels"), {"int", "width"}, {"int", "cell"}, {"bool", "bidirectional"},
          {"bool", "batch_first"}}, 3},
        {OpKind::Cell, "cell",
         {input("input"), input("hidden"), optionalInput("memory"), weight("weights"), weight("channels"),
          {"int", "width"}, {"int", "cell"}}, 2},
        {OpKind::Embedding, "embedding", {input("indices"), weight("table"), {"int", "width"}, {"int", "bits"}}},
        {OpKind::TiedEmbedding, "tied_embedding",
         {input("indices"), weight("weight"), weight("channels"), weight("factors")}},
        {OpKind::EmbeddingBag, "embedding_bag",
         {input("indices"), input("offsets"), weight("table"), {"int", "width"}, {"int", "bits"}, {"int", "mode"},
          optionalInput("per_sample_weights"), {"bool", "include_last_offset"}, {"int?", "padding_idx"}}},
        {OpKind::PackWeight, "pack_weight", {weight("matrices"), {"int", "bits"}, {"int", "taps"}}, 2},
        {OpKind::PackDepthwise, "pack_depthwise", {weight("weight")}, 2},
        {OpKind::ArrangeConv, "arrange_conv", {weight("weight"), {"int[]", "geometry"}}},
        {OpKind::PackTable, "pack_table", {weight("table"), {"int", "bits"}}},
    };

    const auto withProgram = [&](std::vector<Operand> operands, std::initializer_list<Operand> last = {}) {
      for (const Operand& operand : {Operand{"int[]", "program"}, optionalWeight("constants"),
                                     {"Tensor?", "operand1", Role::ProgramOperand},
                                     {"Tensor?", "operand1_grid", Role::ProgramQParams},
                                     {"Tensor?", "operand2", Role::ProgramOperand},
                                     {"Tensor?", "operand2_grid", Role::ProgramQParams},
                                     {"Tensor?", "into", Role::Destination}, {"int", "offset"}, {"int", "total"}})
        operands.push_back(operand);
      for (const Operand& operand : last) operands.push_back(operand);
      return operands;
    };
    const auto extend = [&](OpKind kind, OpKind older, std::initializer_list<Operand> last = {}) {
      const Schema& base = all[static_cast<size_t>(older)];
      all.push_back({kind, base.name, withProgram(base.operands, last), 1, 2, "v2"});
    };
    extend(OpKind::LinearV2, OpKind::Linear, {{"bool", "weight_only"}});
    extend(OpKind::ConvV2, OpKind::Conv, {{"bool", "weight_only"}, {"int", "padding_mode"}});
    extend(OpKind::ElementwiseV2, OpKind::Elementwise);
    extend(OpKind::GroupNormV2, OpKind::GroupNorm);
    extend(OpKind::PoolV2, OpKind::Pool);
    extend(OpKind::ResizeV2, OpKind::Resize, {{"float[]", "factors"}, {"bool", "keeps_factors"}});
    extend(OpKind::CatV2, OpKind::Cat);
    for (Schema schema : std::vector<Schema>{
        {OpKind::NormV2, "norm",
         withProgram(withEpilogue({input("input"), qparams, {"int", "dims"}, {"int", "norm"},
                                   optionalWeight("affine"), {"float", "eps"}})), 1, 2, "v2"},
        {OpKind::AttentionV2, "attention",
         {input("query"), input("key"), input("value"), optionalInput("mask"), {"int", "masking"},
          {"float", "fill"}, {"float?", "scale"}, {"bool", "is_causal"}, {"int", "repeats"},
          {"bool", "may_round"}, optionalInput("bias"), optionalInput("second_bias"), {"bool", "contiguous"}},
         1, 2, "v2"},
        {OpKind::ConvBlock, "conv_block",
         withProgram(withEpilogue({input("input"), {"Tensor", "grid", Role::InputQParams}, {"bool", "is_rounded"},
                                   weight("weight1"), weight("channels1"), {"int[]", "geometry1"},
                                   {"int", "activation1"}, {"float", "alpha1"}, {"float", "beta1"}, weight("grid1"),
                                   optionalWeight("weight2"), optionalWeight("channels2"), {"int[]", "geometry2"},
                                   {"int", "activation2"}, {"float", "alpha2"}, {"float", "beta2"},
                                   optionalWeight("grid2"), weight("weight"), weight("channels"),
                                   {"int[]", "geometry"}})), 1, 2},
        {OpKind::Shuffle, "shuffle",
         withProgram(withEpilogue({input("input"), qparams, {"int", "dims"}, {"int", "kind"}, {"int", "factor"}})),
         1, 2},
        {OpKind::Matmul, "matmul", withProgram(withEpilogue({input("input"), input("matrix")})), 1, 2},
        {OpKind::Pointwise, "pointwise",
         {input("operand0"), optionalInput("operand1"), optionalInput("operand2"), optionalInput("operand3"),
          optionalInput("operand4"), optionalInput("operand5"), {"int[]", "program"}, {"bool", "contiguous"}},
         1, 2},
        {OpKind::Softmax, "softmax", {input("input"), {"int", "dim"}, {"bool", "log"}}, 1, 2},
        {OpKind::Reduce, "reduce", {input("input"), {"int", "kind"}, {"int[]", "dims"}, {"bool", "keepdim"}}, 1, 2},
        {OpKind::Rearrange, "rearrange", {input("input"), {"int[]", "steps"}}, 1, 2},
        {OpKind::Gather, "gather", {input("input"), input("index"), {"int", "first"}}, 1, 2}})
      all.push_back(std::move(schema));

    std::vector<Operand> cached{optionalInput("past_key"), optionalInput("past_value"), {"int", "dim"},
                                {"int", "head_width"}, {"int[]", "order"}, {"bool", "merges_heads"}};
    for (const Operand& operand : all[static_cast<size_t>(OpKind::AttentionV2)].operands) cached.push_back(operand);
    all.push_back({OpKind::CachedAttention, "cached_attention", cached, 3, 2});
    all.push_back({OpKind::AppendCache, "append_cache", {optionalInput("past"), input("input"), {"int", "dim"}}, 1, 2});
    all.push_back({OpKind::StackCache, "stack_cache",
                   {optionalInput("earlier"), input("input"), {"int", "axis"}, {"int", "count"}, {"int", "dim"}}, 1, 2});
    all.push_back({OpKind::RotateV2, "rotate",
                   {input("input"), input("cos"), input("sin"), {"bool", "interleaved"}, {"bool", "per_pair"}}, 1, 2, "v2"});
    // clang-format on
    return all;
  }();
  return table;
}

inline const Schema& schemaOf(OpKind kind) {
  return schemas()[static_cast<size_t>(kind)];
}

}  // namespace jitquant::runtime
