// A program that was written against the released headers still compiles, and means the same.
#include <gtest/gtest.h>
#include <jitquant/jitquant.h>

namespace jitquant::released {
namespace {

using torch::jit::Graph;
using torch::jit::Module;

// Any new parameter has a default, and no overload makes one of these calls ambiguous.
static_assert(requires(Module m, QConfigs qconfigs, QuantType type, Warnings warnings, Graph& graph) {
  { prepare(m, qconfigs, type, warnings) } -> std::same_as<Module>;
  { prepare(m, {}, type, warnings, true) } -> std::same_as<Module>;
  { prepareTuned(m, Mode::Auto, {}, warnings) } -> std::same_as<Module>;
  { convert(m, type, {}, warnings) } -> std::same_as<Module>;
  { prepareOnDevice(m, qconfigs, {"forward"}, type, warnings) } -> std::same_as<Module>;
  { fuseConvBatchNorm(m, warnings) } -> std::same_as<Module>;
  { explain(m) } -> std::same_as<std::vector<LayerReport>>;
  { insertQuantDequant(m, "forward", false, false, type, warnings) } -> std::same_as<Module>;
  { insertQuantDequantOnDevice(m, "forward", false, false, type, warnings) } -> std::same_as<Module>;
  replicateChooseQParams(graph);
  replicateQuantize(graph);
  replicateDequantize(graph);
  qconfigs[""] = QConfig{.activation = m, .weight = m};
});
static_assert(std::derived_from<Error, std::runtime_error>);
static_assert(std::same_as<Warnings, std::vector<std::string>>);

TEST(ReleasedApi, EnumeratorsKeepTheirValues) {
  const auto values = [](auto... all) { return std::vector{static_cast<int>(all)...}; };
  using enum Precision;
  EXPECT_EQ(values(QuantType::Dynamic, QuantType::Static), values(0, 1));
  EXPECT_EQ(values(Mode::Dynamic, Mode::Static, Mode::Auto), values(0, 1, 2));
  EXPECT_EQ(values(Float, Static, Dynamic, Float16, Table8, Table4), values(0, 1, 2, 3, 4, 5));
}

TEST(ReleasedApi, MembersKeepTheirOrder) {
  const ConvertOptions options{true, {"rate"}, {{"head", {Precision::Table8, "why"}}}};
  EXPECT_TRUE(options.debug);
  EXPECT_EQ(options.preserved.at(0), "rate");
  EXPECT_EQ(options.choices.at("head").precision, Precision::Table8);
  EXPECT_EQ(options.choices.at("head").reason, "why");

  const LayerReport layer{"n", "p", "m", "o", Precision::Static, "k", "r", 4};
  const auto& [name, path, method, op, precision, kernel, reason, bytes] = layer;
  EXPECT_EQ(std::tie(name, path, method, op, precision, kernel, reason, bytes),
            std::tie(layer.name, layer.path, layer.method, layer.op, layer.precision, layer.kernel,
                     layer.reason, layer.weightBytes));
}

}  // namespace
}  // namespace jitquant::released
