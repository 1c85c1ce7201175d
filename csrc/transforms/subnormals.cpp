#include "transforms/subnormals.h"

#include <iomanip>
#include <span>

#include "ir/marks.h"
#include "ops/table.h"
#include "transforms/fold.h"

namespace jitquant {
namespace {

constexpr float kLargestSubnormal = 0x1.fffffcp-127F;
// Up to this, a weight times an ordinary activation can be subnormal.
constexpr float kTinyWeight = 0x1p-100F;
// Up to this, the product of two weights can be. In a tensor that has tiny weights, these go too if they are
// a negligible share of its largest.
constexpr float kSmallWeight = 0x1p-63F, kNegligibleShare = 0x1p-40F;

// What an op does with a static operand.
enum class OperandRole {
  Other,
  Weight,       // it is one of many terms or gains, so a tiny one has no say in the result
  Elementwise,  // a tiny one may be there on purpose, as an epsilon is; only subnormal ones go
};

OperandRole roleOfOperands(Node* node) {
  if (hasRule(node, Rule::Weighted) ||
      isAnyOf(node, {"aten::matmul", "aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm", "aten::einsum",
                     "aten::bilinear", "aten::rnn_tanh", "aten::rnn_relu", "aten::prelu", "aten::batch_norm",
                     "aten::layer_norm", "aten::group_norm", "aten::instance_norm", "aten::rms_norm",
                     "aten::_native_multi_head_attention", "aten::_transformer_encoder_layer_fwd"}))
    return OperandRole::Weight;
  return isAnyOf(node, {"aten::mul", "aten::mul_", "aten::add", "aten::add_", "aten::sub", "aten::sub_",
                        "aten::addcmul"})
             ? OperandRole::Elementwise
             : OperandRole::Other;
}

// Other static values, such as masks, can be costly to compute, and were not trained.
bool isViewOfStoredTensor(Value* value) {
  Node* node = value->node();
  while (hasRule(node, Rule::Exact) && !node->inputs().empty()) node = node->input(0)->node();
  return node->kind() == prim::GetAttr || node->kind() == prim::Constant;
}

bool canBeFlushed(const at::Tensor& tensor) {
  return (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16) && tensor.is_cpu() &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.dim() > 0 && tensor.numel() > 0 &&
         tensor.nbytes() <= tensor.storage().nbytes();
}

// The elements other than zero whose magnitude is at most `limit`. It compares bits, which is quick on
// subnormal values and right in any floating-point mode.
int64_t countUpTo(const at::Tensor& tensor, float limit) {
  const at::Tensor floats = tensor.detach().to(at::kFloat);
  const at::Tensor dense = floats.is_non_overlapping_and_dense() ? floats : floats.contiguous();
  return std::ranges::count_if(std::span(dense.const_data_ptr<float>(), dense.numel()), [&](float value) {
    return (std::bit_cast<uint32_t>(value) & 0x7fffffffU) - 1 < std::bit_cast<uint32_t>(limit);
  });
}

// The magnitude up to which the tensor's elements become zero, if any do.
std::optional<float> flushLimitOf(const at::Tensor& tensor, OperandRole role) {
  const float least = role == OperandRole::Weight ? kTinyWeight : kLargestSubnormal;
  if (!canBeFlushed(tensor) || countUpTo(tensor, least) == 0) return std::nullopt;
  if (role != OperandRole::Weight) return tensor.numel() > 1 ? std::optional(least) : std::nullopt;
  const auto largest = tensor.detach().abs().nan_to_num().max().item<float>();
  return std::clamp(largest * kNegligibleShare, kTinyWeight, kSmallWeight);
}

// Marked so that a device does it once.
Value* insertFlushUpTo(Builder& builder, Value* tensor, float limit) {
  return markPacking(builder.call("aten::hardshrink", {builder.unwrap(tensor), static_cast<double>(limit)}));
}

class WeightFlusher {
 public:
  explicit WeightFlusher(StaticValues& statics) : statics_(statics), folder_(statics) {}

  void visit(Node* node) {
    const OperandRole role = roleOfOperands(node);
    if (role == OperandRole::Other || statics_.isStatic(node->output(0))) return;
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      const bool isVariance = node->input(i) == argument(node, "running_var");
      visit(Use(node, i), isVariance ? OperandRole::Elementwise : role);
    }
  }

  FlushedWeights counts;

 private:
  void visit(const Use& use, OperandRole role) {
    Value* value = valueOf(use);
    if (value->type()->isSubtypeOf(*c10::ListType::ofTensors())) return visitList(use, role);
    if (!value->type()->isSubtypeOf(*c10::OptionalType::ofTensor()) || !statics_.isStatic(value) ||
        (role == OperandRole::Elementwise && !isViewOfStoredTensor(value)))
      return;
    const auto [entry, isNew] = limits_.try_emplace({*statics_.identity(value), role});
    if (const auto tensor = isNew ? statics_.tensor(value) : std::nullopt; tensor && canBeFlushed(*tensor)) {
      entry->second = flushLimitOf(*tensor, role);
      counts.total += tensor->numel();
      if (entry->second) counts.flushed += countUpTo(*tensor, *entry->second);
    }
    if (!entry->second) return;
    Builder builder = Builder::before(use.user);
    use.user->replaceInput(use.offset, insertFlushUpTo(builder, value, *entry->second));
    folder_.fold(valueOf(use));
  }

  // A scripted recurrent layer reads its weights as one attribute.
  void visitList(const Use& use, OperandRole role) {
    if (valueOf(use)->node()->kind() != prim::ListConstruct) {
      const auto list = statics_.isLate(valueOf(use)) ? std::nullopt : statics_.get(valueOf(use));
      const std::vector<at::Tensor> tensors = list ? list->toTensorVector() : std::vector<at::Tensor>();
      if (std::ranges::none_of(tensors,
                               [&](const at::Tensor& t) { return flushLimitOf(t, role).has_value(); }))
        return;
      Builder builder = Builder::before(use.user);
      std::vector<Value*> elements;
      for (const at::Tensor& tensor : tensors) elements.push_back(builder.constant(tensor));
      use.user->replaceInput(use.offset, builder.list(c10::TensorType::get(), elements));
    }
    Node* list = valueOf(use)->node();
    for (size_t i = 0; soleUser(list->output()) && i < list->inputs().size(); ++i) visit(Use(list, i), role);
  }

  StaticValues& statics_;
  Folder folder_;
  std::map<std::pair<size_t, OperandRole>, std::optional<float>> limits_;
};

}  // namespace

std::string FlushedWeights::describe() const {
  const double percent = 100.0 * static_cast<double>(flushed) / static_cast<double>(total);
  std::ostringstream text;
  text << "the model has subnormal or nearly subnormal weights (" << flushed << " of " << total << ", "
       << std::fixed << std::setprecision(percent < 0.1 ? 3 : 1) << percent
       << "%), on which a CPU can be many times slower; they are taken as zeros";
  return text.str();
}

FlushedWeights flushTinyWeights(Program& program, StaticValues& statics) {
  WeightFlusher flusher(statics);
  for (Method& method : program.methods) {
    for (Node* node : allNodes(*method.graph)) flusher.visit(node);
    if (flusher.counts.flushed > 0) removeDeadCode(*method.graph);
  }
  return flusher.counts;
}

Value* flushIfTiny(Builder& builder, Value* weight, StaticValues& statics) {
  const auto tensor = statics.tensor(weight);
  const auto limit = tensor ? flushLimitOf(*tensor, OperandRole::Weight) : std::nullopt;
  return limit ? insertFlushUpTo(builder, weight, *limit) : weight;
}

Value* insertFlush(Builder& builder, Value* tensor) {
  return insertFlushUpTo(builder, tensor, kTinyWeight);
}

}  // namespace jitquant
