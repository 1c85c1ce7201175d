#include "backend/torch/kernel_table.h"

#include "backend/torch/torch_backend.h"

namespace jitquant {

const Kernel& kernelOf(const Op& op) {
  constexpr int S = kOutputScale, Z = kOutputZeroPoint;
  static const std::map<Family, Kernel> byFamily{
      {Family::Linear, {"quantized::linear"}},
      {Family::Conv, {"quantized::conv"}},
      {Family::Embedding, {"quantized::embedding"}},
      {Family::Bag, {"quantized::embedding_bag"}},
      {Family::Concat, {"quantized::cat", {0, 1, S, Z}}},
  };
  static const std::map<std::string_view, Kernel> bySchema{
      {"aten::lstm.input", {"aten::quantized_lstm"}},
      {"aten::lstm.data", {"aten::quantized_lstm"}},
      {"aten::gru.input", {"aten::quantized_gru"}},
      {"aten::gru.data", {"aten::quantized_gru"}},
      {"aten::lstm_cell", {"quantized::quantized_lstm_cell_dynamic"}},
      {"aten::gru_cell", {"quantized::quantized_gru_cell_dynamic"}},
      {"aten::rnn_tanh_cell", {"quantized::quantized_rnn_tanh_cell_dynamic"}},
      {"aten::rnn_relu_cell", {"quantized::quantized_rnn_relu_cell_dynamic"}},
      {"aten::add.Tensor", {"quantized::add", {0, 1, S, Z}}},
      {"aten::mul.Tensor", {"quantized::mul", {0, 1, S, Z}}},
      {"aten::batch_norm", {"quantized::batch_norm", {0, 1, 2, 3, 4, 7, S, Z}}},
      {"aten::layer_norm", {"quantized::layer_norm", {0, 1, 2, 3, 4, S, Z}}},
      {"aten::group_norm", {"quantized::group_norm", {0, 1, 2, 3, 4, S, Z}, true}},
      {"aten::instance_norm", {"quantized::instance_norm", {0, 1, 2, 7, S, Z}, true}},
      {"aten::hardswish", {"quantized::hardswish", {0, S, Z}}},
      {"aten::elu", {"quantized::elu", {0, S, Z, 1, 2, 3}}},
      {"aten::add.Scalar", {"quantized::add_scalar"}},
      {"aten::mul.Scalar", {"quantized::mul_scalar"}},
  };
  return byFamily.contains(op.family) ? byFamily.at(op.family) : bySchema.at(op.schema);
}

std::string_view kernelNameOf(const Op& op) {
  return op.isLayer() ? kernelOf(op).name : "";
}

}  // namespace jitquant
