#include "observe/probe.h"

#include <torch/csrc/jit/runtime/operator.h>

#include "ir/assemble.h"
#include "ir/execution.h"
#include "observe/observer.h"

namespace jitquant {
namespace {

// What a histogram probe keeps in its byte tensor.
struct Record {
  Histogram histogram;
  SeenValues seenValues;
  int64_t rank;  // of the tensors that were summed by channel; negative if they differed
  double countPerChannel;
  std::array<double, 3> extentSums;  // weighted by that count
};

void addChannelSums(const at::Tensor& values, Record& into, const at::Tensor& sums) {
  if (values.dim() < 3 || values.dim() > 5 ||
      (into.rank != 0 && (into.rank != values.dim() || sums.numel() != values.size(1)))) {
    into.rank = -1;
    return;
  }
  if (into.rank == 0) sums.resize_({values.size(1)}).zero_();
  into.rank = values.dim();
  std::vector<int64_t> others(values.dim() - 1);
  std::iota(others.begin() + 1, others.end(), 2);
  sums.add_(values.sum(others));
  const auto count = static_cast<double>(values.numel() / values.size(1));
  into.countPerChannel += count;
  for (int64_t d = 2; d < values.dim(); ++d)
    into.extentSums[d - 2] += count * static_cast<double>(values.size(d));
}

void record(const at::Tensor& values, Record& into, const at::Tensor& sums) {
  const at::NoGradGuard noGrad;
  into.seenValues.otherDtype |= values.scalar_type() != at::kFloat;
  if (values.scalar_type() != at::kFloat || values.numel() == 0) return;
  const bool dense = values.is_non_overlapping_and_dense();
  const auto [low, high] = at::aminmax(dense ? values.as_strided({values.numel()}, {1}) : values);
  if (!std::isfinite(low.item<double>()) || !std::isfinite(high.item<double>())) {
    into.seenValues.nonFinite = true;
    return record(values.masked_select(values.isfinite()), into, sums);
  }
  into.seenValues.floats = true;
  addChannelSums(values, into, sums);
  into.histogram.merge(Histogram::of(values, low.item<double>(), high.item<double>()));
}

void recordError(const at::Tensor& exact, const at::Tensor& rounded, double* sums) {
  const at::NoGradGuard noGrad;
  const double signal = exact.norm().item<double>(), noise = (exact - rounded).norm().item<double>();
  if (!std::isfinite(signal) || !std::isfinite(noise)) return;
  sums[0] += signal * signal;
  sums[1] += noise * noise;
}

// On first use, since a static library's initializers run only if the linker keeps them.
void registerRecordingOps() {
  static const bool registered = [] {
    using torch::jit::Operator, torch::jit::Stack, torch::jit::pop;
    constexpr auto kFromSchema = c10::AliasAnalysisKind::FROM_SCHEMA;
    torch::jit::registerOperator(Operator(
        "jitquant::record(Tensor values, Tensor(a!) record, Tensor(b!) sums) -> ()",
        [](Stack& stack) {
          const at::Tensor sums = pop(stack).toTensor(), bytes = pop(stack).toTensor();
          record(pop(stack).toTensor(), *static_cast<Record*>(bytes.data_ptr()), sums);
        },
        kFromSchema));
    torch::jit::registerOperator(Operator(
        "jitquant::record_error(Tensor exact, Tensor rounded, Tensor(a!) table, int row) -> ()",
        [](Stack& stack) {
          const int64_t row = pop(stack).toInt();
          const at::Tensor table = pop(stack).toTensor(), rounded = pop(stack).toTensor();
          recordError(pop(stack).toTensor(), rounded, table.data_ptr<double>() + kTrialColumns * row);
        },
        kFromSchema));
    // It claims to write, so that no pass takes its answer for a constant.
    torch::jit::registerOperator(Operator(
        "jitquant::is_on(Tensor(a!) table, int row) -> bool",
        [](Stack& stack) {
          const int64_t row = pop(stack).toInt();
          stack.emplace_back(pop(stack).toTensor().data_ptr<double>()[kTrialColumns * row + 2] != 0);
        },
        kFromSchema));
    return true;
  }();
  static_cast<void>(registered);
}

constexpr const char* kObserverProbe = R"(
def forward(self, x: Tensor) -> None:
    if x.dtype != 6:
        self.saw_other_dtype = True
    else:
        values = x.detach()
        if not bool(torch.isfinite(values.sum())):
            self.saw_non_finite = True
            values = values.masked_select(torch.isfinite(values))
        if values.numel() > 0:
            self.observer.forward(values)
            self.saw_floats = True
)";

const Record& recordOf(const Module& probe) {
  return *static_cast<const Record*>(probe.attr("record").toTensor().const_data_ptr());
}

}  // namespace

Module ProbeFactory::around(const Module& observer) {
  auto found = prototypes_.find(observer._ivalue().get());
  if (found == prototypes_.end()) {
    Module probe = newModule(owner_, "Probe");
    probe.register_module("observer", observer);
    for (const char* flag : {"saw_floats", "saw_other_dtype", "saw_non_finite"}) {
      probe.register_attribute(flag, c10::BoolType::get(), false);
    }
    probe.define(kObserverProbe);
    keepInlined(probe.get_method("forward").function());
    found = prototypes_.emplace(observer._ivalue().get(), probe).first;
  }
  return found->second.deepcopy();
}

Module ProbeFactory::withHistogram() {
  auto found = prototypes_.find(nullptr);
  if (found == prototypes_.end()) {
    registerRecordingOps();
    Module probe = newModule(owner_, "HistogramProbe");
    probe.register_buffer("record", at::zeros({sizeof(Record)}, at::kByte));
    probe.register_buffer("channel_sums", at::zeros({0}, at::kDouble));
    const auto graph = std::make_shared<Graph>();
    graph->addInput("self")->setType(probe.type());
    Builder builder = Builder::atEnd(graph->block());
    builder.node("jitquant::record",
                 {graph->addInput("x"), builder.readPath("record"), builder.readPath("channel_sums")}, {});
    graph->registerOutput(builder.constant(IValue()));
    addMethod(probe, {"forward", graph, schemaOf(*graph)});
    found = prototypes_.emplace(nullptr, probe).first;
  }
  return found->second.deepcopy();
}

SeenValues seenValuesOf(const Module& probe) {
  if (probe.hasattr("record")) return recordOf(probe).seenValues;
  return {probe.attr("saw_floats").toBool(), probe.attr("saw_other_dtype").toBool(),
          probe.attr("saw_non_finite").toBool()};
}

std::optional<ChannelMeans> channelMeansOf(const Module& probe, int64_t rank) {
  if (!probe.hasattr("record") || recordOf(probe).rank != rank) return std::nullopt;
  const Record& record = recordOf(probe);
  ChannelMeans means{(probe.attr("channel_sums").toTensor() / record.countPerChannel).to(at::kFloat), {}};
  for (int64_t d = 2; d < rank; ++d)
    means.extent.push_back(std::llround(record.extentSums[d - 2] / record.countPerChannel));
  return means;
}

double shareLostOf(const Module& probe, double scale) {
  return recordOf(probe).histogram.shareLost(scale);
}

Grid gridOf(const Module& probe, const std::string& path) {
  if (probe.hasattr("record")) return recordOf(probe).histogram.bestGrid();
  const QParams qparams = calculateQParams(probe.attr("observer").toModule(), path);
  return {qparams.scale.item<double>(), qparams.zeroPoint.item<int64_t>()};
}

Value* insertSwitch(Builder& builder, Value* table, int64_t row) {
  registerRecordingOps();
  return builder.call("jitquant::is_on", {table, row}, c10::BoolType::get());
}

void insertErrorRecord(Builder& builder, Value* exact, Value* rounded, Value* table, int64_t row) {
  builder.node("jitquant::record_error", {exact, rounded, table, row}, {});
}

}  // namespace jitquant
