#pragma once

#include "backend/native/graph/verify.h"
#include "backend/native/import.h"
#include "ops/table.h"
#include "support.h"

namespace jitquant::testing {

// Gives every static layer the same qparams, for four channels.
class FixedQParams : public QParamSource {
 public:
  QParamValues activation(Builder& builder, int64_t) override { return uint8QParams(builder, {0.1, 128}); }
  QParamValues weight(Builder&, Value*, const Layer&) override {
    throw std::logic_error("no layer is weight_only");
  }
  std::optional<ChannelQParams> channelQParams(const Layer&) override { return qparams_; }
  at::Tensor outputRange(const Layer&) override { return at::stack({-at::ones({4}), at::ones({4})}); }

 private:
  ChannelQParams qparams_{0.1, at::full({4}, 128.0), at::ones({4}), at::zeros({4})};
};

// A few lines of IR, imported with static convolutions and per-token linear layers. In the lines,
// `conv(%a)` and `linear(%a)` stand for such a layer with four channels, and `%n1` for the int -1.
class Imported {
 public:
  explicit Imported(const std::string& body)
      : parsed_(prelude() + expand(body)), statics_(parsed_.program()) {
    layers_ = findLayers(parsed_.program(), statics_);
    for (Layer& layer : layers_) {
      layer.mayBeQuantized = true;
      layer.probes = {0, 1};
      if (hasRule(layer.node, Rule::Weighted))
        layer.report.precision = hasFamily(layer.node, Family::Conv) ? Precision::Static : Precision::PerRow;
    }
    const native::ActivationPlacement placement = native::placeActivations(layers_, source_);
    graph_.emplace(parsed_.graph(), layers_, statics_);
    native::importLayers(*graph_, placement, /*takesFloatLayers=*/true);
  }

  Imported& run(void (*pass)(native::NativeGraph&)) {
    pass(*graph_);
    graph_->removeDeadCode();
    native::verifyGraph(*graph_, "a test's pass");
    return *this;
  }

  native::NativeGraph& graph() { return *graph_; }
  const Layers& layers() const { return layers_; }

  template <typename Op>
  Op& op(size_t index = 0) {
    return *graph_->ops<Op>().at(index);
  }

  // The native ops, and torch's ops on activations, in program order.
  std::string kinds() {
    std::string text;
    for (Node* node : allNodes(graph_->script)) {
      const native::NativeOp* op = graph_->opAt(node);
      if (op || (node->kind().is_aten() && !statics_.isStatic(node->output(0))))
        text += c10::str(text.empty() ? "" : " ",
                         op ? std::string(op->schema().name) : node->kind().toQualString());
    }
    return text;
  }

  // What the report says was not fused.
  std::string declined() {
    graph_->reportDeclines();
    std::string text;
    for (const Layer& layer : layers_) {
      if (text.find(layer.notFused) == std::string::npos) text += layer.notFused;
    }
    return text;
  }

 private:
  static std::string prelude() {
    return R"(
  %two : int = prim::Constant[value=2]()
  %n1 : int = prim::Constant[value=-1]()
  %n2 : int = prim::Constant[value=-2]()
  %false : bool = prim::Constant[value=0]()
  %ones : int[] = prim::Constant[value=[1, 1]]()
  %twos : int[] = prim::Constant[value=[2, 2]]()
  %four : int[] = prim::Constant[value=[4]]()
  %matrix_sizes : int[] = prim::Constant[value=[4, 4]]()
  %filter_sizes : int[] = prim::Constant[value=[4, 4, 3, 3]]()
  %gains : Tensor = aten::ones(%four, %none, %none, %none, %none)
  %matrix : Tensor = aten::ones(%matrix_sizes, %none, %none, %none, %none)
  %filter : Tensor = aten::ones(%filter_sizes, %none, %none, %none, %none))";
  }

  static std::string expand(std::string body) {
    for (const auto& [name, call, rest] :
         {std::tuple{"= conv(", "= aten::conv2d(", ", %filter, %none, %ones, %ones, %ones, %one"},
          std::tuple{"= linear(", "= aten::linear(", ", %matrix, %none"}}) {
      for (size_t at; (at = body.find(name)) != std::string::npos;) {
        body.insert(body.find(')', at), rest);
        body.replace(at, std::strlen(name), call);
      }
    }
    return body;
  }

  Parsed parsed_;
  StaticValues statics_;
  Layers layers_;
  FixedQParams source_;
  std::optional<native::NativeGraph> graph_;
};

}  // namespace jitquant::testing
