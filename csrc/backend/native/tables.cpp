#include "backend/native/passes.h"
#include "ir/marks.h"
#include "ops/table.h"

namespace jitquant {
namespace {

// The factor for each column that turns the head's matrix into the table, if there is one. Smoothing leaves
// such a head.
std::optional<at::Tensor> columnFactors(const at::Tensor& table, const at::Tensor& head) {
  constexpr int64_t kRowsAtOnce = 256;
  const at::NoGradGuard noGrad;
  const int64_t rows = table.size(0);
  const at::Tensor some = table.slice(0, 0, rows, rows / kRowsAtOnce + 1),
                   others = head.slice(0, 0, rows, rows / kRowsAtOnce + 1);
  const at::Tensor factors = (some.abs().sum(0) / others.abs().sum(0)).nan_to_num(1, 1, 1);
  for (int64_t row = 0; row < rows; row += kRowsAtOnce) {
    const at::Tensor own = table.slice(0, row, row + kRowsAtOnce);
    if (!((head.slice(0, row, row + kRowsAtOnce) * factors - own).abs_() <= own.abs().mul_(1e-4))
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

class TableCaller {
 public:
  TableCaller(const std::vector<Head>& heads, StaticValues& statics) : heads_(heads), statics_(statics) {}

  Value* call(const PlacedOp& op) {
    Node* node = op.node;
    Builder builder = Builder::before(node);
    Value *table = node->input(0), *indices = node->input(1);
    const int64_t width = statics_.tensor(table)->size(1),
                  bits = op.format.weights == WeightFormat::Table4 ? 4 : 8;
    const bool isBag = hasFamily(node, Family::Bag);
    if (const auto tie = isBag || bits == 4 ? std::nullopt : tieOf(table)) {
      std::unordered_map<Node*, Node*> copies;
      Value* factors = builder.constant(tie->factors);
      if (Value* scale = tie->head->inputScale)
        factors = builder.call("aten::div", {factors, transplant(scale, builder, copies)});
      return builder.call("jitquant::tied_embedding",
                          {indices, transplant(tie->head->packed, builder, copies),
                           transplant(tie->head->channels, builder, copies), factors});
    }
    Value* packed = markPacking(builder.call("jitquant::pack_table", {table, bits}));
    if (!isBag) return builder.call("jitquant::embedding", {indices, packed, width, bits});
    Value* padding = argument(node, "padding_idx");
    return builder.call("jitquant::embedding_bag",
                        {indices, node->input(2), packed, width, bits, argument(node, "mode"),
                         argument(node, "per_sample_weights"), argument(node, "include_last_offset"),
                         padding ? Operand(padding) : IValue()});
  }

 private:
  struct Tie {
    const Head* head;
    at::Tensor factors;
  };

  std::optional<Tie> tieOf(Value* table) {
    const auto [entry, isNew] = ties_.try_emplace(*statics_.identity(table));
    const at::Tensor values = *statics_.tensor(table);
    for (const Head& head : heads_) {
      if (!isNew || entry->second) break;
      if (head.outputs != values.size(0) || head.inputs != values.size(1)) continue;
      const auto matrix = statics_.tensor(head.matrix);
      // Weights that may still be trained stay equal only if they are one tensor.
      const bool mayPart = statics_.isLate(table) || statics_.isLate(head.matrix);
      if (!matrix || (mayPart && matrix->const_data_ptr() != values.const_data_ptr())) continue;
      if (const auto factors = columnFactors(values, matrix->squeeze(0)))
        entry->second = Tie{&head, *factors};
    }
    return entry->second;
  }

  const std::vector<Head>& heads_;
  StaticValues& statics_;
  std::unordered_map<size_t, std::optional<Tie>> ties_;
};

}  // namespace

void callTables(std::list<NativeGraph>& graphs, const std::vector<Head>& heads, StaticValues& statics) {
  TableCaller caller(heads, statics);
  for (NativeGraph& native : graphs) {
    for (Node* node : allNodes(native.graph)) {
      const auto found = native.records.find(node);
      if (found == native.records.end() || !found->second->format.isTable()) continue;
      Value* result = caller.call(*found->second);
      found->second->layer->report.kernel = result->node()->kind().toQualString();
      native.replace(node->output(0), result);
    }
  }
}

}  // namespace jitquant
