// Group, instance and batch norms become group norm ops. A batch norm is one with only an affine.
#include "backend/native/graph/channel_views.h"
#include "backend/native/passes/common.h"
#include "ops/guards.h"
#include "ops/table.h"

namespace jitquant::native {
namespace {

struct FoundGroupNorm {
  int64_t channels, groups;
};

Match<FoundGroupNorm> matchGroupNorm(Node* node, int64_t dims, NativeGraph& graph) {
  const bool isBatchNorm = hasFamily(node, Family::BatchNorm);
  auto channels = graph.vectorWidth(argument(node, isBatchNorm ? "running_mean" : "weight"));
  // The runtime needs a batch dimension. Without one, the op's own weights would not fit either.
  const auto extents = graph.shapes.extentsOf(node->input(0));
  if (!channels && !isBatchNorm && extents && std::ssize(*extents) == dims + 2)
    channels = (*extents)[1].number();
  if (const int64_t known = channelsOf(node->input(0), dims, graph); !channels && known > 0) channels = known;
  if (!channels) return Declined{"its number of channels is not known"};
  for (Value* vector : {argument(node, "weight"), argument(node, "bias")}) {
    if (!isNone(vector, graph.statics) && graph.vectorWidth(vector) != channels) return kArgumentsVary;
  }
  if (isBatchNorm) {
    if (graph.vectorWidth(argument(node, "running_var")) != channels || !graph.number(argument(node, "eps")))
      return kArgumentsVary;
    return FoundGroupNorm{*channels, 0};
  }
  Value* groups = argument(node, "num_groups");
  if (!groups) return FoundGroupNorm{*channels, *channels};
  const auto count = graph.number(groups) >= 1 ? graph.statics.ints(groups) : std::nullopt;
  if (!count) return kArgumentsVary;
  return FoundGroupNorm{*channels, count->front()};
}

Value* insertAffineOf(Builder& builder, Node* node, const FoundGroupNorm& found, StaticValues& statics) {
  const auto perChannel = [&](const char* name, double usual) {
    Value* value = argument(node, name);
    return isNone(value, statics) ? builder.constant(at::full({found.channels}, usual, at::kFloat))
                                  : builder.unwrap(value);
  };
  Value *gains = perChannel("weight", 1), *offsets = perChannel("bias", 0);
  if (found.groups == 0) {
    gains = builder.script(
        "def f(gains: Tensor, variances: Tensor, eps: float):\n    return gains * (variances + eps).rsqrt()",
        {gains, perChannel("running_var", 1), argument(node, "eps")});
    offsets = builder.call("aten::addcmul", {offsets, perChannel("running_mean", 0), gains, -1});
  }
  return insertAffine(builder, gains, offsets);
}

}  // namespace

EpilogueOp* raiseGroupNorm(Node* node, NativeGraph& graph) {
  const Op* row = opOf(node);
  if (!row || (row->family != Family::BatchNorm && row->schema != "aten::group_norm" &&
               row->schema != "aten::instance_norm"))
    return nullptr;
  const auto dims = spatialDimsOf(node->input(0), graph);
  if (!dims || !graph.accept(matchImageOp(node, node->input(0), graph), node, "norm")) return nullptr;
  const auto found = graph.accept(matchGroupNorm(node, *dims, graph), node, "norm");
  if (!found) return nullptr;
  GroupNormOp& op = graph.insert<GroupNormOp>(node);
  Builder builder = Builder::before(op.node);
  op.input = node->input(0);
  op.spatialDims = *dims;
  op.groups = found->groups;
  op.affine = insertAffineOf(builder, node, *found, graph.statics);
  op.eps = argument(node, "eps");
  graph.fuse(node, op);
  return &op;
}

}  // namespace jitquant::native
