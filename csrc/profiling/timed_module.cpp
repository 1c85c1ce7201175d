#include "profiling/timed_module.h"

#include <torch/csrc/jit/passes/common_subexpression_elimination.h>
#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/peephole.h>
#include <torch/csrc/jit/passes/shape_analysis.h>

#include <chrono>
#include <mutex>

#include "analysis/state.h"
#include "ir/assemble.h"
#include "ir/builder.h"
#include "ir/execution.h"
#include "profiling/inline_calls.h"

namespace jitquant {
namespace {

constexpr const char* kTick = "jitquant_profile::tick";
constexpr int64_t kMaxRank = 8, kNoTensor = -1;

struct TickRow {
  int64_t nanoseconds, calls, dtype, rank, sizes[kMaxRank];
};

// The rows before those of the ops. The first takes the time between calls, and the second holds the clock.
constexpr int64_t kIdleRow = 0, kClockRow = 1, kBetweenRow = 2, kFirstOpRow = 3;

TickRow* rowsOf(const at::Tensor& table) {
  return static_cast<TickRow*>(table.mutable_data_ptr());
}

int64_t clockNow() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void describeResult(const IValue& result, TickRow& row) {
  row.rank = kNoTensor;
  if (!result.isTensor()) return;
  const at::Tensor& tensor = result.toTensor();
  if (!tensor.defined() || tensor.is_nested() || tensor.dim() > kMaxRank) return;
  row.dtype = static_cast<int64_t>(tensor.scalar_type());
  row.rank = tensor.dim();
  std::ranges::copy(tensor.sizes(), row.sizes);
}

// Charges a row with the time since the last tick. The tick's own time is charged to none.
void tick(torch::jit::Stack& stack) {
  const int64_t now = clockNow();
  const auto arguments = torch::jit::last(stack, 3);
  TickRow* rows = rowsOf(arguments[0].toTensor());
  TickRow& row = rows[arguments[1].toInt()];
  row.nanoseconds += now - rows[kClockRow].nanoseconds;
  ++row.calls;
  describeResult(arguments[2], row);
  torch::jit::drop(stack, 3);
  rows[kClockRow].nanoseconds = clockNow();
}

void registerTick() {
  static std::once_flag once;
  std::call_once(once, [] {
    // A conservative op has side effects, so no pass removes or moves it.
    torch::jit::registerOperator({c10::str(kTick, "(Tensor table, int row, Any result) -> ()"),
                                  torch::jit::Operation(tick), c10::AliasAnalysisKind::CONSERVATIVE});
  });
}

// What TorchScript's executor does before a method's first run. The ticks would keep it from that, and an op
// that really runs once, such as the widening of a stored weight, would be timed at each call.
void optimizeAsExecutorDoes(std::shared_ptr<Graph>& graph) {
  torch::jit::EraseShapeInformation(graph);
  torch::jit::ConstantPropagation(graph);
  torch::jit::EliminateDeadCode(graph);
  torch::jit::EliminateCommonSubexpression(graph);
  torch::jit::PeepholeOptimize(graph);
  torch::jit::EliminateDeadCode(graph);
}

// Those passes destroy and make nodes, so each node carries the index of its origin, as its scope.
std::vector<Origin> numberOrigins(const Method& method, const Module& root) {
  const auto found = originsIn(method, root);
  for (Node* node : allNodes(*method.graph)) node->setScope(scopeFor(""));
  std::vector<Origin> origins;
  for (const auto& [node, origin] : found) {
    node->setScope(scopeFor(std::to_string(origins.size())));
    origins.push_back(origin);
  }
  return origins;
}

}  // namespace

TimedModule::TimedModule(const Module& module, const std::vector<std::string>& methods) {
  registerTick();
  std::set<std::string> owners;
  for (const std::string& method : methods) owners.insert(parentPath(method));
  owners.erase("");
  Program program(module, std::vector<std::string>(owners.begin(), owners.end()));
  std::erase_if(program.methods, [&](const Method& method) {
    return method.kind == Method::Kind::Plain && std::ranges::count(methods, method.path()) == 0;
  });

  std::vector<std::vector<Origin>> origins;
  int64_t rows = kFirstOpRow;
  for (Method& method : program.methods) {
    inlineCalls(method);
    origins.push_back(numberOrigins(method, module));
    optimizeAsExecutorDoes(method.graph);
    rows += std::ranges::count_if(allNodes(*method.graph), computesTensor);
  }
  program.state = findState(program);
  table_ = at::zeros({rows, sizeof(TickRow) / sizeof(int64_t)}, at::kLong);
  for (size_t i = 0; i < origins.size(); ++i) insertTicks(*program.methods[i].graph, origins[i]);

  module_ = assemble(program, {.keepTree = true, .shareTensors = true});
  runPlainly(module_);
  for (const std::string& owner : owners) runPlainly(*findSubmodule(module_, owner));
}

void TimedModule::insertTicks(Graph& graph, const std::vector<Origin>& origins) {
  const std::vector<Node*> nodes = allNodes(graph);
  Builder start = Builder::after(graph.param_node());
  Value *table = start.constant(table_), *none = start.constant(IValue());
  start.node(kTick, {table, kIdleRow, none}, {});
  for (Node* node : nodes) {
    if (!computesTensor(node)) continue;
    const std::string index = pathOf(node);
    const Origin unknown{c10::str(":", node->kind().toUnqualString()), {}, ""};
    Builder::before(node).node(kTick, {table, kBetweenRow, none}, {});
    Builder::after(node).node(
        kTick, {table, kFirstOpRow + std::ssize(ops_), node->outputs().empty() ? none : node->output(0)}, {});
    ops_.push_back({node->kind().toQualString(), index.empty() ? unknown : origins.at(std::stoul(index))});
  }
  Builder::atEnd(graph.block()).node(kTick, {table, kBetweenRow, none}, {});
}

Times TimedModule::take() {
  TickRow* rows = rowsOf(table_);
  rows[kIdleRow].nanoseconds = 0;
  Times times{{}, {}, std::exchange(rows[kBetweenRow].nanoseconds, 0)};
  for (int64_t row = kFirstOpRow; row < table_.size(0); ++row) {
    times.nanoseconds.push_back(std::exchange(rows[row].nanoseconds, 0));
    times.calls.push_back(std::exchange(rows[row].calls, 0));
  }
  return times;
}

std::string TimedModule::resultOf(size_t op) const {
  const TickRow& row = rowsOf(table_)[kFirstOpRow + op];
  if (row.rank == kNoTensor) return "";
  return c10::str(c10::getDtypeNames(static_cast<at::ScalarType>(row.dtype)).first,
                  at::IntArrayRef(row.sizes, row.rank));
}

}  // namespace jitquant
