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
  LearnedQParams learned;  // none if it has no levels
  ChannelAxis axis;
  bool channelsDiffer;
  int64_t calls, spatialDims;
  std::array<double, 3> extentSums;  // weighted by the number of values in a channel
};

void addChannels(const at::Tensor& values, const ChannelStats& stats, Record& into, const at::Tensor& table) {
  const int64_t spatialDims = into.axis == ChannelAxis::Last ? 0 : values.dim() - 2;
  into.channelsDiffer |=
      into.calls > 0 && (into.spatialDims != spatialDims || table.size(1) != stats.channels());
  if (into.channelsDiffer) return;
  table.set_(into.calls++ == 0 ? stats.table() : stats.merged(ChannelStats(table)).table());
  into.spatialDims = spatialDims;
  for (int64_t d = 0; d < spatialDims; ++d)
    into.extentSums[d] += stats.count() * static_cast<double>(values.size(d + 2));
}

bool isPlainFloat(const at::Tensor& values) {
  return values.scalar_type() == at::kFloat && values.layout() == at::kStrided && !values.is_nested();
}

void record(const at::Tensor& values, Record& into, const at::Tensor& table) {
  const at::NoGradGuard noGrad;
  into.seenValues.otherDtype |= !isPlainFloat(values);
  if (!isPlainFloat(values) || values.numel() == 0) return;

  const bool hasChannels =
      into.axis == ChannelAxis::Last ? values.dim() > 0 : values.dim() >= 3 && values.dim() <= 5;
  into.channelsDiffer |= !hasChannels;
  at::Tensor finite = values;
  auto stats = ChannelStats::of(hasChannels ? values : values.reshape({1, 1, -1}),
                                hasChannels ? into.axis : ChannelAxis::Second);
  if (std::isfinite(stats.table().sum().item<double>())) {
    addChannels(values, stats, into, table);
  } else {
    into.seenValues.nonFinite = true;
    finite = values.masked_select(values.isfinite());
    if (finite.numel() == 0) return;
    stats = ChannelStats::of(finite.view({1, 1, -1}), ChannelAxis::Second);
  }
  into.seenValues.floats = true;
  into.histogram.merge(
      Histogram::of(finite, stats.low().min().item<double>(), stats.high().max().item<double>()));
}

void recordCovariance(const at::Tensor& values, const at::Tensor& table) {
  const at::NoGradGuard noGrad;
  if (!isPlainFloat(values) || values.numel() == 0 || values.dim() < 4 || values.dim() > 5) return;
  const Covariance own = Covariance::of(values), earlier(table);
  if (!std::isfinite(own.table().sum().item<double>())) return;
  table.set_((own.channels() == earlier.channels() ? own.merged(earlier) : own).table());
}

void recordError(const at::Tensor& exact, const at::Tensor& rounded, double* sums) {
  const at::NoGradGuard noGrad;
  if (!exact.is_floating_point()) return;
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
        "jitquant::record_covariance(Tensor values, Tensor(a!) sums) -> ()",
        [](Stack& stack) {
          const at::Tensor sums = pop(stack).toTensor();
          recordCovariance(pop(stack).toTensor(), sums);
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

// A method that passes its argument and these buffers of the probe to `op`.
void addRecordingMethod(Module& probe, const std::string& name, const std::string& op,
                        const std::vector<std::string>& buffers) {
  const auto graph = std::make_shared<Graph>();
  graph->addInput("self")->setType(probe.type());
  Builder builder = Builder::atEnd(graph->block());
  std::vector<Operand> operands{graph->addInput("x")};
  for (const std::string& buffer : buffers) operands.emplace_back(builder.readPath(buffer));
  builder.node(op, operands, {});
  graph->registerOutput(builder.constant(IValue()));
  addMethod(probe, {name, graph, schemaOf(*graph)});
}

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

Module ProbeFactory::withHistogram(ChannelAxis axis, const std::optional<LearnedQParams>& learned) {
  auto found = prototypes_.find(nullptr);
  if (found == prototypes_.end()) {
    registerRecordingOps();
    Module probe = newModule(owner_, "HistogramProbe");
    probe.register_buffer("record", at::zeros({sizeof(Record)}, at::kByte));
    probe.register_buffer("channels", at::zeros({0}, at::kDouble));
    probe.register_buffer("covariance", at::zeros({0}, at::kDouble));
    addRecordingMethod(probe, "forward", "jitquant::record", {"record", "channels"});
    addRecordingMethod(probe, "add_covariance", "jitquant::record_covariance", {"covariance"});
    found = prototypes_.emplace(nullptr, probe).first;
  }
  const Module probe = found->second.deepcopy();
  Record& record = *static_cast<Record*>(probe.attr("record").toTensor().data_ptr());
  record.axis = axis;
  if (learned) {
    record.learned = *learned;
    record.seenValues.floats = true;
  }
  return probe;
}

std::optional<LearnedQParams> learnedQParamsOf(const Module& probe) {
  const bool has = probe.hasattr("record") && recordOf(probe).learned.qmax > 0;
  return has ? std::optional(recordOf(probe).learned) : std::nullopt;
}

SeenValues seenValuesOf(const Module& probe) {
  if (probe.hasattr("record")) return recordOf(probe).seenValues;
  return {probe.attr("saw_floats").toBool(), probe.attr("saw_other_dtype").toBool(),
          probe.attr("saw_non_finite").toBool()};
}

std::optional<SeenChannels> seenChannelsOf(const Module& probe) {
  if (!probe.hasattr("record") || recordOf(probe).channelsDiffer || recordOf(probe).calls == 0)
    return std::nullopt;
  const Record& record = recordOf(probe);
  SeenChannels seen{ChannelStats(probe.attr("channels").toTensor()), record.calls, {}};
  for (int64_t d = 0; d < record.spatialDims; ++d)
    seen.extent.push_back(std::llround(record.extentSums[d] / seen.stats.count()));
  return seen;
}

std::optional<Covariance> seenCovarianceOf(const Module& probe) {
  if (!probe.hasattr("covariance")) return std::nullopt;
  const Covariance seen(probe.attr("covariance").toTensor());
  return seen.channels() > 0 ? std::optional(seen) : std::nullopt;
}

double shareLostOf(const Module& probe, double scale) {
  return recordOf(probe).histogram.shareLost(scale);
}

UInt8QParams chosenQParamsOf(const Module& probe, const std::string& path) {
  if (const auto learned = learnedQParamsOf(probe)) return learned->grid;
  if (probe.hasattr("record")) return recordOf(probe).histogram.bestQParams();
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
