#include "backend/native/passes.h"
#include "ir/marks.h"
#include "ops/table.h"

namespace jitquant {
namespace {

// A call that reads a value as a tensor with channels.
struct Reader {
  enum class Role { Input, Other, Part };

  Node* call;
  Role role;
  size_t part = 0;
};

std::optional<Reader> readerAt(const Use& use) {
  if (is(use.user, "jitquant::cat") && use.offset < runtime::kMaxCatParts)
    return Reader{use.user, Reader::Role::Part, use.offset};
  if (!hasEpilogue(use.user)) return std::nullopt;
  return Reader{use.user, use.offset == 0 ? Reader::Role::Input : Reader::Role::Other};
}

std::vector<Value*> partsOfCat(Node* cat) {
  std::vector<Value*> parts;
  std::ranges::copy_if(cat->inputs().slice(0, runtime::kMaxCatParts), std::back_inserter(parts), isTensor);
  return parts;
}

bool movesChannelsLast(Node* node, int64_t dims, StaticValues& statics) {
  if (is(node, "aten::permute")) {
    const auto order = statics.ints(node->input(1));
    return order && std::ssize(*order) == dims + 2 && order->back() == 1;
  }
  if (is(node, "aten::flatten")) {
    Node* next = soleDataUser(node->output());
    return statics.number(node->input(1)) == 2 && statics.number(node->input(2)) == -1 && next &&
           movesChannelsLast(next, 1, statics);
  }
  const auto first = is(node, "aten::transpose") && dims == 1 ? statics.number(node->input(1)) : std::nullopt;
  const auto second = first ? statics.number(node->input(2)) : std::nullopt;
  return second && *first != 0 && *second != 0 && *first != -3 && *second != -3;
}

// The range that a call's activation leaves of `range`, which holds zero.
at::Tensor activated(const at::Tensor& range, Node* call) {
  using enum runtime::Activation;
  const auto number = [&](const char* name) {
    return *torch::jit::constant_as<double>(argument(call, name));
  };
  const auto dipping = [&](double lowest) { return range.clamp_min(lowest); };
  switch (enumArgument<runtime::Activation>(call, "activation")) {
    case None:
      return range;
    case Clamp:
      return range.clamp(number("alpha"), number("beta"));
    case Silu:
      return dipping(-0.279);
    case Gelu:
    case GeluTanh:
      return dipping(-0.171);
    case Hardswish:
      return dipping(-0.375);
    case Tanh:
      return range.tanh();
    default:
      return {};
  }
}

class HandOver {
 public:
  explicit HandOver(NativeGraph& native) : native_(native) {}

  // Against program order, since a grid passes from a reader to what it reads.
  void visit(Node* call) {
    Value* value = call->output();
    const int64_t dims = dimsOf(call);
    std::vector<Reader> readers;
    bool allAreCalls = true, prefersChannelsLast = !native_.seesLayout;
    for (const Use& use : value->uses()) {
      if (hasRule(use.user, Rule::Metadata)) continue;
      const auto reader = readerAt(use);
      const bool fits = reader && dimsOf(reader->call) == dims;
      if (fits) readers.push_back(*reader);
      allAreCalls &= fits;
      prefersChannelsLast &= fits || movesChannelsLast(use.user, dims, native_.statics);
    }
    if (native_.aliasing.isPinned(value)) return;
    if (dims > 0 && (allAreCalls || prefersChannelsLast)) setArgument(call, "planar", false);
    Value* grid = allAreCalls ? gridFor(call, readers) : nullptr;
    if (!grid) return;
    setArgument(call, "output_grid", grid);
    for (const Reader& reader : readers) giveGrid(reader, grid);
  }

 private:
  static Value* outputGridOf(Node* call) {
    Value* grid = argument(call, "output_grid");
    return grid->mustBeNone() ? nullptr : grid;
  }

  static bool hasPlainEnding(Node* call) {
    return enumArgument<runtime::Activation>(call, "activation") == runtime::Activation::None &&
           enumArgument<runtime::Combine>(call, "combine") == runtime::Combine::None;
  }

  Value* gridFor(Node* call, const std::vector<Reader>& readers) {
    Builder builder = Builder::before(call);
    Value* wanted = nullptr;
    bool isCalibratedHere = false;
    for (const Reader& reader : readers) {
      if (!isLayerCall(reader.call) || reader.role != Reader::Role::Input) continue;
      Value* grid = argument(reader.call, "grid");
      const bool isScaled = is(reader.call, "jitquant::linear") &&
                            !(argument(reader.call, "affine")->mustBeNone() &&
                              enumArgument<runtime::Norm>(reader.call, "norm") == runtime::Norm::None);
      if (grid->mustBeNone() || isScaled ||
          (wanted && native_.statics.identity(wanted) != native_.statics.identity(grid)))
        return nullptr;
      wanted = grid;
      if (is(reader.call, "jitquant::conv")) gridChannels_[call] = geometryOf(reader.call).inputChannels;
      // A reader in a branch has seen only some of the values, or none.
      isCalibratedHere |= reader.call->owningBlock() == call->owningBlock();
    }
    if (wanted) return isCalibratedHere ? builder.reuse(wanted) : nullptr;
    if (readers.size() == 1 && readers[0].call->owningBlock() == call->owningBlock())
      return gridThrough(readers[0], builder);
    return readers.size() > 1 ? ownGrid(call, builder) : nullptr;
  }

  // A reader that only picks values loses nothing if they are on its result's grid already.
  Value* gridThrough(const Reader& reader, Builder& builder) {
    Node* call = reader.call;
    Value* grid = hasPlainEnding(call) ? outputGridOf(call) : nullptr;
    if (!grid) return nullptr;
    if (reader.role == Reader::Role::Part) {
      const auto parts = partsOfCat(call);
      std::vector<int64_t> starts{0};
      for (Value* part : parts) starts.push_back(starts.back() + channelsOf(part));
      if (std::ranges::any_of(parts, [&](Value* part) { return channelsOf(part) == 0; }) ||
          starts.back() != gridChannels_[call])
        return nullptr;
      gridChannels_[parts[reader.part]->node()] = channelsOf(parts[reader.part]);
      return markPacking(builder.contiguous(builder.call(
          "aten::slice", {builder.reuse(grid), 1, starts[reader.part], starts[reader.part + 1], 1})));
    }
    const auto kind = argument(call, "kind") ? std::optional(enumArgument<runtime::Resampling>(call, "kind"))
                                             : std::nullopt;
    gridChannels_[call->input(0)->node()] = gridChannels_[call];
    return kind == runtime::Resampling::Max || kind == runtime::Resampling::Nearest ? builder.reuse(grid)
                                                                                    : nullptr;
  }

  // For a tensor that is read several times, and by no layer.
  Value* ownGrid(Node* call, Builder& builder) {
    const auto found = native_.outputRanges.find(call);
    if (found == native_.outputRanges.end() ||
        enumArgument<runtime::Combine>(call, "combine") != runtime::Combine::None)
      return nullptr;
    const at::Tensor range = activated(found->second, call);
    if (!range.defined()) return nullptr;
    const at::Tensor low = range[0].clamp_max(0),
                     scales = ((range[1].clamp_min(0) - low) / Grid::kLevels).clamp_min(1e-12);
    return builder.constant(at::stack({scales, (-low / scales).round()}));
  }

  // 0 if that is not known.
  int64_t channelsOf(Value* value) {
    Node* call = value->node();
    if (!imageDimsOf(value)) return 0;
    int64_t channels = 0;
    if (is(call, "jitquant::cat")) {
      for (Value* part : partsOfCat(call)) {
        if (channelsOf(part) == 0) return 0;
        channels += channelsOf(part);
      }
    } else {
      channels = is(call, "jitquant::conv") ? geometryOf(call).outputChannels : channelsOf(call->input(0));
    }
    const bool mayWiden =
        channels == 1 && enumArgument<runtime::Combine>(call, "combine") != runtime::Combine::None;
    return mayWiden ? 0 : channels;
  }

  void giveGrid(const Reader& reader, Value* grid) {
    Node* call = reader.call;
    if (reader.role == Reader::Role::Other) return setArgument(call, "other_grid", grid);
    if (reader.role == Reader::Role::Input)
      return setArgument(call, isLayerCall(call) ? "is_rounded" : "grid",
                         isLayerCall(call) ? Operand(true) : grid);
    std::map<size_t, Value*>& parts = partGrids_[call];
    parts[reader.part] = grid;
    const auto grids = std::views::values(parts);
    Builder builder = Builder::before(call);
    setArgument(call, "grid",
                markPacking(builder.call(
                    "aten::cat", {builder.list(c10::TensorType::get(), {grids.begin(), grids.end()}), 1})));
  }

  NativeGraph& native_;
  std::unordered_map<Node*, std::map<size_t, Value*>> partGrids_;
  std::unordered_map<Node*, int64_t> gridChannels_;  // by the call that has the grid for its result
};

bool touchesInt8(Node* call, StaticValues& statics) {
  const auto isGiven = [&](const char* name) {
    return argument(call, name) && !argument(call, name)->mustBeNone();
  };
  const bool hasInt8Weights =
      is(call, "jitquant::linear") ||
      (isLayerCall(call) && !statics.tensor(argument(call, "weight"))->is_floating_point());
  return hasInt8Weights || isGiven("grid") || isGiven("other_grid") || isGiven("output_grid");
}

}  // namespace

void handOverInt8(NativeGraph& native) {
  HandOver handOver(native);
  const std::vector<Node*> nodes = allNodes(native.graph);
  for (Node* node : nodes | std::views::reverse) {
    if (hasEpilogue(node)) handOver.visit(node);
  }
  for (const auto& [call, layer] : native.takenIn) {
    if (!touchesInt8(call, native.statics)) {
      layer->report.reason = c10::str("it runs on floats, in ", call->kind().toQualString());
      continue;
    }
    layer->report.precision =
        isLayerCall(call) && argument(call, "grid")->mustBeNone() ? Precision::PerRow : Precision::Static;
    layer->report.kernel = call->kind().toQualString();
    layer->report.reason.clear();
  }
}

}  // namespace jitquant
