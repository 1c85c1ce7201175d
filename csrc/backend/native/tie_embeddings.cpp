#include "backend/native/pack_weights.h"

namespace jitquant::native {
namespace {

// The factor for each column that turns a linear layer's matrix into the table, if there is one. SmoothQuant
// leaves such a layer.
std::optional<at::Tensor> columnFactors(const at::Tensor& table, const at::Tensor& matrix) {
  constexpr int64_t kRowsAtOnce = 256;
  const at::NoGradGuard noGrad;
  const int64_t rows = table.size(0);
  const at::Tensor some = table.slice(0, 0, rows, rows / kRowsAtOnce + 1),
                   others = matrix.slice(0, 0, rows, rows / kRowsAtOnce + 1);
  const at::Tensor factors = (some.abs().sum(0) / others.abs().sum(0)).nan_to_num(1, 1, 1);
  for (int64_t row = 0; row < rows; row += kRowsAtOnce) {
    const at::Tensor own = table.slice(0, row, row + kRowsAtOnce);
    if (!((matrix.slice(0, row, row + kRowsAtOnce) * factors - own).abs_() <= own.abs().mul_(1e-4))
             .all()
             .item<bool>())
      return std::nullopt;
  }
  return factors;
}

// Repeats a static computation, which may be another method's.
Value* transplant(Value* value, Builder& builder, std::unordered_map<Node*, Node*>& copies) {
  if (value->node()->kind() == prim::Param) return builder.readPath("");
  if (!copies.contains(value->node())) {
    std::unordered_map<Value*, Value*> inputs;
    for (Value* input : value->node()->inputs()) inputs[input] = transplant(input, builder, copies);
    copies[value->node()] = builder.insert(builder.readPath("")->owningGraph()->createClone(
        value->node(), [&](Value* input) { return inputs.at(input); }));
  }
  return copies[value->node()]->output(value->offset());
}

struct Tie {
  const LinearOp* linear;
  at::Tensor factors;
};

std::optional<Tie> findTie(Value* table, const std::vector<const LinearOp*>& linears, StaticValues& statics) {
  const at::NoGradGuard noGrad;
  const at::Tensor values = *statics.tensor(table);
  for (const LinearOp* linear : linears) {
    if (linear->geometry.outputChannels != values.size(0) || linear->geometry.inputChannels != values.size(1))
      continue;
    at::Tensor matrix = *statics.tensor(linear->weights.weight);
    if (linear->inputFactors) matrix = matrix * *statics.tensor(linear->inputFactors);
    // Weights that may still be trained stay equal only if they are one tensor.
    const bool mayPart = statics.isLate(table) || statics.isLate(linear->weights.weight);
    if (mayPart && matrix.const_data_ptr() != values.const_data_ptr()) continue;
    if (const auto factors = columnFactors(values, matrix)) return Tie{linear, *factors};
  }
  return std::nullopt;
}

void applyTie(EmbeddingOp& embedding, const Tie& tie, NativeGraph& graph) {
  TiedEmbeddingOp& op = graph.insert<TiedEmbeddingOp>(embedding.node);
  Builder builder = Builder::before(op.node);
  std::unordered_map<Node*, Node*> copies;
  op.layer = embedding.layer;
  op.input = embedding.input;
  op.packed = transplant(tie.linear->weights.packed, builder, copies);
  op.channels = transplant(tie.linear->weights.channels, builder, copies);
  op.factors = builder.constant(tie.factors);
  // The scale of a static input is part of the scales in `channels`.
  if (Value* scale = tie.linear->inputScale)
    op.factors = builder.call("aten::div", {op.factors.get(), transplant(scale, builder, copies)});
  graph.replace(embedding.output(), op.output());
}

}  // namespace

void tieEmbeddings(std::list<NativeGraph>& graphs, StaticValues& statics) {
  std::vector<const LinearOp*> linears;
  for (NativeGraph& graph : graphs) {
    std::ranges::copy_if(graph.ops<LinearOp>(), std::back_inserter(linears),
                         [](const LinearOp* op) { return op->weightType == WeightType::Int8; });
  }
  std::unordered_map<size_t, std::optional<Tie>> ties;  // by the identity of the table
  for (NativeGraph& graph : graphs) {
    for (EmbeddingOp* op : graph.ops<EmbeddingOp>()) {
      if (op->weightType != WeightType::Int8) continue;
      const auto [entry, isNew] = ties.try_emplace(*statics.identity(op->table));
      if (isNew) entry->second = findTie(op->table, linears, statics);
      if (entry->second) applyTie(*op, *entry->second, graph);
    }
  }
}

}  // namespace jitquant::native
