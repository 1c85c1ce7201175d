#pragma once

#include <gtest/gtest.h>
#include <torch/csrc/jit/ir/irparser.h>
#include <torch/csrc/jit/testing/file_check.h>

#include "analysis/static_values.h"

namespace jitquant::testing {

inline const bool kVerifiesStages = setenv("JITQUANT_VERIFY", "1", 1) == 0;

// A graph with the arguments below and this body, as the one method of a module without attributes.
class Parsed {
 public:
  explicit Parsed(const std::string& body) : program_(Module("Test"), std::vector<Method>()), source_(body) {
    const auto graph = std::make_shared<Graph>();
    std::unordered_map<std::string, Value*> names;
    torch::jit::parseIR(R"(
graph(%x : Tensor, %y : Tensor, %w : Tensor, %flag : bool):
  %scale : float = prim::Constant[value=0.1]()
  %other_scale : float = prim::Constant[value=0.7]()
  %zero : int = prim::Constant[value=0]()
  %one : int = prim::Constant[value=1]()
  %uint8 : int = prim::Constant[value=13]()
  %true : bool = prim::Constant[value=1]()
  %none : NoneType = prim::Constant()
  %q : Tensor = aten::quantize_per_tensor(%x, %scale, %zero, %uint8))" +
                            body,
                        graph.get(), names);
    for (const auto& [name, value] : names) value->setDebugName(name);
    program_.methods.push_back({"forward", graph, schemaOf(*graph)});
    statics_.emplace(program_, StaticValues::Trust::ImmutableOnly);
  }

  Graph& graph() { return *program_.methods[0].graph; }
  Program& program() { return program_; }
  StaticValues& statics() { return *statics_; }

  // Runs the CHECK lines of the body on what has become of the graph.
  void check() {
    removeDeadCode(graph());
    graph().lint();
    EXPECT_NO_THROW(torch::jit::testing::FileCheck().run(source_, graph())) << graph();
  }

 private:
  Program program_;
  std::string source_;
  std::optional<StaticValues> statics_;
};

inline std::vector<Node*> nodesOfKind(Graph& graph, std::string_view kind) {
  std::vector<Node*> nodes = allNodes(graph);
  std::erase_if(nodes, [&](Node* node) { return !is(node, kind); });
  return nodes;
}

inline double sqnr(const at::Tensor& want, const at::Tensor& got) {
  return 20 * (want.norm() / (want - got).norm()).log10().item<double>();
}

}  // namespace jitquant::testing
