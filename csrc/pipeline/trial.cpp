#include "pipeline/trial.h"

#include "quant/equalize.h"
#include "transforms/branches.h"

namespace jitquant {
namespace {

// Moves the nodes after `last`, to the end of its block, into a branch.
void runRestOnlyIf(Node* last, const std::function<Value*(Builder&)>& condition) {
  std::vector<Node*> rest;
  for (Node* node = last->next(); node != last->owningBlock()->return_node(); node = node->next())
    rest.push_back(node);
  Builder builder = Builder::atEnd(last->owningBlock());
  Node* branch = builder.node("prim::If", {condition(builder)}, {});
  Block* taken = branch->addBlock();
  branch->addBlock();
  for (Node* node : rest) node->moveBefore(taken->return_node());
}

}  // namespace

Trial::Trial(std::vector<Ladder> given) : ladders(std::move(given)), firstRows_{0} {
  for (const Ladder& ladder : ladders) firstRows_.push_back(firstRows_.back() + std::ssize(ladder.rungs) - 1);
  table_ = at::zeros({rowOfRecording() + 1, kTrialColumns}, at::kDouble);
}

void Trial::insertSwitches(Layers& layers, StaticValues& statics) const {
  std::unordered_map<Graph*, Value*> tables;
  // Before any branch hides a layer's readers from it.
  std::vector<std::function<Value*(Builder&, Value*)>> asRead;
  for (const Ladder& ladder : ladders) asRead.push_back(asReadersSeeIt(layers[ladder.index], statics));

  for (size_t i = 0; i < ladders.size(); ++i) {
    Graph* graph = layers[ladders[i].index].node->owningGraph();
    Value*& table = tables[graph];
    if (!table) table = Builder::before(graph->nodes().front()).constant(table_);
    Node* floatCopy = nullptr;
    for (int64_t row = firstRows_[i]; row < firstRows_[i + 1]; ++row) {
      Layer arm = layers[ladders[i].index];
      if (floatCopy) {
        arm.node = floatCopy;
        arm.report.precision = ladders[i].rungs[row - firstRows_[i]].precision;
      }
      Layer& layer = floatCopy ? layers.emplace_back(arm) : layers[ladders[i].index];
      Builder builder = Builder::before(layer.node);
      floatCopy = branchOn(
          insertSwitch(builder, table, row), layer, statics, [&](Builder& end, Value* exact, Value* rounded) {
            insertErrorRecord(end, asRead[i](end, exact), asRead[i](end, rounded), table, row);
            runRestOnlyIf(rounded->node(),
                          [&](Builder& here) { return insertSwitch(here, table, rowOfRecording()); });
          });
    }
  }
}

void Trial::select(const std::vector<size_t>& rungs, bool recordsErrors) {
  auto rows = table_.zero_().accessor<double, 2>();
  for (size_t i = 0; i < ladders.size(); ++i) {
    if (rungs.at(i) < ladders[i].rungs.size() - 1)
      rows[firstRows_[i] + static_cast<int64_t>(rungs[i])][2] = 1;
  }
  rows[rowOfRecording()][2] = recordsErrors ? 1 : 0;
}

std::vector<std::pair<double, double>> Trial::energies() const {
  std::vector<std::pair<double, double>> result(ladders.size());
  const auto rows = table_.accessor<double, 2>();
  for (size_t i = 0; i < ladders.size(); ++i) {
    for (int64_t row = firstRows_[i]; row < firstRows_[i + 1]; ++row) {
      result[i].first += rows[row][0];
      result[i].second += rows[row][1];
    }
  }
  return result;
}

}  // namespace jitquant
