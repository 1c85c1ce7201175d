#include "transforms/speed/fold_affine.h"

#include "ir/builder.h"
#include "ops/activation.h"
#include "ops/conv.h"
#include "ops/guards.h"
#include "ops/table.h"
#include "transforms/speed/affine_steps.h"

namespace jitquant {
namespace {

// Within these, a row of weights is rounded to the same integers whatever its size.
constexpr double kMinWeight = 1e-9, kLargestWeight = 1e9;
// A larger shift is a mask or a unit's offset, and would decide a result's per-tensor qparams.
constexpr double kMaxShift = 32;
// A map of a model's result may cost its smallest channel 4 bits, and one of a layer's input 3 bits.
constexpr double kMaxResultSpread = 16, kMaxInputSpread = 8;
// A normalized channel stays within about this many deviations of its mean.
constexpr double kDeviations = 4;
// A smaller scale cannot be undone to the precision of float32 that 8 bits need.
constexpr double kMinScaleToUndo = 1e-3;

struct Fold {
  Node* layer;
  AffineMap map = {};
  std::vector<AffineStep> steps = {};
  std::unordered_set<Node*> copies = {};  // batch norms that also made a transposed tensor contiguous
  bool isModelResult = false;
  bool addsBatch = false;    // a constant has a batch dimension, which the convolution's result may lack
  bool assumesRank = false;  // the last step is a batch norm that reads the layer's channels only at rank 2
};

double largest(const at::Tensor& values) {
  return values.abs().max().item<double>();
}
double smallest(const at::Tensor& values) {
  return values.abs().min().item<double>();
}

// The one use of the value that reads more than its sizes, if it is in the same block.
Node* soleReader(Value* value) {
  Node* found = nullptr;
  for (const Use& use : value->uses()) {
    if (hasRule(use.user, Rule::Metadata)) continue;
    if (found || use.user->owningBlock() != value->node()->owningBlock()) return nullptr;
    found = use.user;
  }
  return found;
}

// A convolution's or linear layer's weight, as [groups, outputs, inputs, taps].
class LayerWeight {
 public:
  LayerWeight(Node* layer, StaticValues& statics)
      : conv(convOf(layer, statics)), stored_(statics.tensor(layer->input(1))->detach()) {
    const int64_t groups = conv ? conv->groups : 1;
    grouped = stored_.reshape({groups, stored_.size(0) / groups, stored_.size(1), -1});
    if (isTransposed()) grouped = grouped.transpose(1, 2);
    if (const auto given = statics.tensor(layer->input(2))) bias = given->detach();
  }

  bool isTransposed() const { return conv && conv->transposed; }
  int64_t outputs() const { return grouped.size(0) * grouped.size(1); }
  int64_t inputs() const { return grouped.size(0) * grouped.size(2); }
  int64_t channelDim() const { return conv ? -conv->dims - 1 : -1; }

  void mapOutputs(const AffineMap& map) {
    grouped = grouped * map.scale.to(at::kFloat).expand(outputs()).reshape({grouped.size(0), -1, 1, 1});
    if (bias.defined() || map.shifts())
      bias = (bias.defined() ? bias * map.scale + map.shift : map.shift.expand(outputs())).to(at::kFloat);
  }

  void mapInputs(const AffineMap& map) {
    const auto columns = [&](const at::Tensor& values) {
      return values.expand(inputs()).reshape({grouped.size(0), 1, -1, 1});
    };
    if (map.shifts()) {
      const at::Tensor offset = (grouped * columns(map.shift)).sum({2, 3}).flatten();
      bias = (bias.defined() ? bias + offset : offset).to(at::kFloat);
    }
    grouped = grouped * columns(map.scale).to(at::kFloat);
  }

  // Trained norms switch channels off by a tiny gain, which matters only if the caller reads that channel.
  bool isInRange(bool isModelResult) const {
    const at::Tensor sizes = at::maximum(grouped.amax({2, 3}), -grouped.amin({2, 3}));
    const at::Tensor fits = (sizes == 0) | (sizes >= kMinWeight);
    return (isModelResult ? fits.all() : fits.to(at::kFloat).mean() >= 0.25).item<bool>() &&
           largest(sizes) <= kLargestWeight && (!bias.defined() || bias.isfinite().all().item<bool>());
  }

  at::Tensor stored() const {
    return (isTransposed() ? grouped.transpose(1, 2) : grouped).reshape(stored_.sizes()).contiguous();
  }

  std::optional<Conv> conv;
  at::Tensor grouped, bias;

 private:
  at::Tensor stored_;
};

bool fitsChannels(const AffineMap& map, int64_t channels) {
  return map.isUniform() || std::max(map.scale.numel(), map.shift.numel()) == channels;
}

class FoldFinder {
 public:
  FoldFinder(Graph& graph, StaticValues& statics, const AffineFolding& options)
      : statics_(statics), options_(options), aliasing_(graph), shapes_(graph, statics, aliasing_) {}

  Fold after(Node* layer) {
    const LayerWeight weight(layer, statics_);
    Fold fold{layer};
    std::optional<int64_t> dim = weight.channelDim();
    bool isMoved = false, isTransposed = false, isMeasured = false;
    for (Value* value = layer->output(); !aliasing_.isPinned(value) && !fold.assumesRank;) {
      Node* node = soleReader(value);
      if (!node || node->outputs().size() != 1 || aliasing_.isPinned(node->output())) break;
      isMeasured |= !soleUser(value);
      if (onlyMovesElements(node, statics_)) {
        if (dim) dim = dimAfterMove(node, *dim, shapes_);
        isMoved |= !hasFamily(node, Family::Dropout);
        isTransposed |= isAnyOf(node, {"aten::transpose", "aten::permute"});
        value = node->output();
        continue;
      }
      const auto step = affineStepAt(node, statics_);
      const auto rank = shapes_.rankOf(value);
      if (!step || step->input != value || !fitsChannels(step->map, weight.outputs()) || rank == 0) break;
      if (!step->isBatchNorm()) {
        if (step->dim && step->dim != dim) break;
        const bool isSure = step->minRank <= rank.value_or(dim ? -*dim : 0);
        const bool addsBatch = weight.conv && !isMoved && step->minRank == weight.conv->dims + 2;
        if (!isSure && (!addsBatch || isMeasured || rank)) break;
        fold.addsBatch |= !isSure;
      } else if (step->map.scale.numel() != weight.outputs()) {
        break;
      } else if (rank) {
        // With more dimensions, the layout of a batch norm's result depends on that of its input.
        if (dim != 1 - *rank || (isTransposed && *rank > 3)) break;
        if (isTransposed) fold.copies.insert(node);
      } else {
        const at::Tensor& scale = step->map.scale;
        if (weight.conv || isMoved ||
            smallest(scale) < kMinScaleToUndo * std::max({1.0, largest(scale), largest(step->map.shift)}))
          break;
        fold.assumesRank = true;
      }
      fold.map = fold.map.then(step->map);
      fold.steps.push_back(*step);
      value = node->output();
      fold.isModelResult = aliasing_.isReturned(value);
    }
    return fold.steps.empty() || keepsResultPrecise(fold, weight) ? fold : Fold{layer};
  }

  Fold before(Node* layer) {
    const LayerWeight weight(layer, statics_);
    const auto isZero = [](int64_t amount) { return amount == 0; };
    // Padding is zero after the shift. A transposed convolution pads between its inputs too.
    const bool takesShift = !weight.conv || (!weight.isTransposed() && weight.conv->paddingMode.empty() &&
                                             std::ranges::all_of(weight.conv->padding, isZero));
    Fold fold{layer}, found{layer};
    Node* reader = layer;
    for (Value* value = layer->input(0); soleReader(value) == reader && !aliasing_.isPinned(value);) {
      const auto step = isInPlace(value->node()) ? std::nullopt : affineStepAt(value->node(), statics_);
      if (!step || !fitsChannels(step->map, weight.inputs()) || !readsChannels(*step, weight)) break;
      fold.map = step->map.then(fold.map);
      fold.steps.push_back(*step);
      // The layer will read the step's input later than the step did.
      const bool isStable =
          !aliasing_.isPinned(step->input) &&
          (!aliasing_.isWritten(step->input) || (isInPlace(step->input->node()) && soleReader(step->input)));
      // A number alone is the end of an activation such as hardswish, and is better left with that.
      if (isStable && !fold.map.isUniform() && (takesShift || !fold.map.shifts()) &&
          largest(fold.map.scale) <= kMaxInputSpread * smallest(fold.map.scale) &&
          largest(fold.map.shift) <= kDeviations)
        found = fold;
      reader = step->node;
      value = step->input;
    }
    return found;
  }

 private:
  // Whether the step leaves its input's sizes and dtype alone, and acts on the channels that the layer reads.
  bool readsChannels(const AffineStep& step, const LayerWeight& weight) {
    const int64_t dim = weight.channelDim();
    const auto rank = shapes_.rankOf(step.input);
    if (step.isBatchNorm())
      return step.map.scale.numel() == weight.inputs() &&
             (rank ? dim == 1 - *rank : weight.conv && weight.conv->batched);
    // Before a linear layer it is a norm's gain, which SmoothQuant has a better use for.
    return weight.conv && shapes_.isFloat32(step.input) && step.dim.value_or(dim) == dim &&
           shapes_.sizeOf(step.input, dim) == Extent{weight.inputs()} && step.minRank <= rank.value_or(-dim);
  }

  bool keepsResultPrecise(const Fold& fold, const LayerWeight& weight) {
    if (!options_.hasPerTensorOutputs) return true;
    // The range of the layer's result, for inputs of unit deviation.
    const double range = kDeviations * weight.grouped.square().sum({2, 3}).sqrt().mean().item<double>();
    const double shift = largest(fold.map.shift), widest = range * largest(fold.map.scale);
    if (shift > kMaxShift * std::max(1.0, widest)) return false;
    // Elsewhere the next layer quantizes the mapped tensor anyway.
    Value* result = fold.steps.back().node->output();
    const bool staysFloat = fold.isModelResult || feedsSensitiveOp(result);
    return !staysFloat || widest + shift <= kMaxResultSpread * range * smallest(fold.map.scale);
  }

  StaticValues& statics_;
  const AffineFolding& options_;
  Aliasing aliasing_;
  Shapes shapes_;
};

// With another rank than 2, the norm's channels are not the layer's. Then the folded map is undone, and the
// norm runs as it did.
Value* keepNormForOtherRanks(const AffineStep& step) {
  Node* norm = step.node;
  Value* folded = norm->input(0);
  Builder builder = Builder::before(norm);
  Value* rank = builder.call("aten::dim", {folded}, c10::IntType::get());
  return builder.select(
      builder.call("aten::eq", {rank, 2}, c10::BoolType::get()), [&](Builder&) { return folded; },
      [&](Builder& arm) {
        std::vector<Value*> inputs = norm->inputs().vec();
        inputs[0] = arm.call("aten::div", {arm.call("aten::sub", {folded, step.map.shift.to(at::kFloat), 1}),
                                           step.map.scale.to(at::kFloat)});
        return arm.repeat(norm, inputs)->output();
      });
}

// Adds a batch dimension to an input that lacks one. The check after that proves the rank to later passes.
Value* withBatch(Builder& builder, Value* input, int64_t rank) {
  const auto comparesRank = [&](const char* op, Value* tensor, int64_t other) {
    return builder.call(op, {builder.call("aten::dim", {tensor}, c10::IntType::get()), other},
                        c10::BoolType::get());
  };
  Value* batch = builder.select(
      comparesRank("aten::eq", input, rank - 1),
      [&](Builder& arm) { return arm.call("aten::unsqueeze", {input, 0}); }, [&](Builder&) { return input; });
  builder.when(comparesRank("aten::ne", batch, rank), [&](Builder& arm) {
    arm.raise(c10::str("a convolution expected an input with ", rank - 1, " or ", rank, " dimensions"));
  });
  return batch;
}

class AffineFolder {
 public:
  enum class Side { Outputs, Inputs };

  AffineFolder(Program& program, Layers& layers, const AffineFolding& options)
      : layers_(layers), options_(options), statics_(program) {}

  void run(Side side, std::vector<LayerReport>& removed) {
    std::unordered_set<Node*> steps;
    // All are found before any is changed, as the analyses would be stale.
    for (const std::vector<Fold>& folds : findFoldsByWeight(side)) {
      const auto isAlike = [&](const Fold& fold) { return !fold.steps.empty() && fold.map == folds[0].map; };
      if (std::ranges::all_of(folds, isAlike)) apply(folds, side, steps);
    }
    std::erase_if(layers_, [&](const Layer& layer) {
      if (steps.contains(layer.node)) removed.push_back(layer.report);
      return steps.contains(layer.node);
    });
    for (Node* step : steps) step->destroy();
  }

 private:
  std::vector<std::vector<Fold>> findFoldsByWeight(Side side) {
    std::set<const void*> tables;  // a head that is tied to one is stored once for both
    for (const Layer& layer : layers_) {
      if (opOf(layer.node)->isLookup() && !guardOf(layer.node, statics_))
        tables.insert(statics_.tensor(layer.node->input(0))->const_data_ptr());
    }
    std::unordered_map<Graph*, FoldFinder> finders;
    std::unordered_map<size_t, size_t> positions;
    std::vector<std::vector<Fold>> groups;
    for (const Layer& layer : layers_) {
      Node* node = layer.node;
      if ((!hasFamily(node, Family::Conv) && !hasFamily(node, Family::Linear)) || guardOf(node, statics_))
        continue;
      const at::Tensor weight = *statics_.tensor(node->input(1));
      const auto conv = convOf(node, statics_);
      if (tables.contains(weight.const_data_ptr()) || (conv && weight.size(0) % conv->groups != 0)) continue;
      FoldFinder& finder =
          finders.try_emplace(node->owningGraph(), *node->owningGraph(), statics_, options_).first->second;
      const auto [position, isNew] = positions.try_emplace(*statics_.identity(node->input(1)), groups.size());
      (isNew ? groups.emplace_back() : groups[position->second])
          .push_back(side == Side::Outputs ? finder.after(node) : finder.before(node));
    }
    return groups;
  }

  // The folds have one weight and one map. Layers that differ in their geometry may read that weight
  // otherwise.
  void apply(const std::vector<Fold>& folds, Side side, std::unordered_set<Node*>& steps) {
    std::vector<std::pair<at::Tensor, at::Tensor>> operands;
    for (const Fold& fold : folds) {
      LayerWeight weight(fold.layer, statics_);
      side == Side::Outputs ? weight.mapOutputs(fold.map) : weight.mapInputs(fold.map);
      if (!weight.isInRange(fold.isModelResult)) return;
      const at::Tensor stored = weight.stored();
      if (!operands.empty() && !stored.equal(operands[0].first)) return;
      const bool sharesBias = !operands.empty() && operands[0].second.defined() && weight.bias.defined() &&
                              weight.bias.equal(operands[0].second);
      operands.emplace_back(operands.empty() ? stored : operands[0].first, sharesBias ? operands[0].second
                                                                           : weight.bias.defined()
                                                                               ? weight.bias.contiguous()
                                                                               : weight.bias);
    }
    for (size_t i = 0; i < folds.size(); ++i) {
      const Fold& fold = folds[i];
      Builder builder = Builder::before(fold.layer);
      if (fold.addsBatch)
        fold.layer->replaceInput(0, withBatch(builder, fold.layer->input(0), operands[i].first.dim()));
      fold.layer->replaceInput(1, builder.constant(operands[i].first));
      if (operands[i].second.defined()) fold.layer->replaceInput(2, builder.constant(operands[i].second));
      bypassSteps(fold);
      for (const AffineStep& step : fold.steps) steps.insert(step.node);
    }
  }

  void bypassSteps(const Fold& fold) {
    for (const AffineStep& step : fold.steps) {
      // Its input may have been replaced since it was found.
      const c10::ArrayRef<Value*> inputs = step.node->inputs();
      Value* result = *std::ranges::find_if(inputs, [&](Value* input) { return !statics_.isStatic(input); });
      if (fold.assumesRank && &step == &fold.steps.back()) result = keepNormForOtherRanks(step);
      if (fold.copies.contains(step.node)) result = Builder::before(step.node).contiguous(result);
      step.node->output()->replaceAllUsesWith(result);
    }
  }

  Layers& layers_;
  const AffineFolding& options_;
  StaticValues statics_;
};

}  // namespace

std::vector<LayerReport> foldAffineMaps(Program& program, Layers& layers, const AffineFolding& options) {
  const at::NoGradGuard noGrad;
  std::vector<LayerReport> removed;
  AffineFolder folder(program, layers, options);
  folder.run(AffineFolder::Side::Outputs, removed);
  if (options.foldsInputs) folder.run(AffineFolder::Side::Inputs, removed);
  for (Method& method : program.methods) removeDeadCode(*method.graph);
  return removed;
}

}  // namespace jitquant
