#include <jitquant/jitquant.h>
#include <torch/csrc/jit/serialization/import.h>

#include "observe/histogram.h"
#include "quant/rounding.h"
#include "support.h"

namespace jitquant::testing {
namespace {

Module reloaded(const Module& module) {
  std::stringstream file;
  module.save(file);
  return torch::jit::load(file);
}

Graph& forwardOf(const Module& module) {
  return *module.get_method("forward").graph();
}

Module observer(at::ScalarType dtype, const std::string& qparams) {
  Module module("__torch__.Observer");
  module.register_attribute("dtype", c10::IntType::get(), dtype);
  module.define("def forward(self, x):\n    return x\ndef calculate_qparams(self):\n    return " + qparams +
                "\n");
  return module;
}

// What torch's prepare_jit makes of a linear layer, with the method under the given name.
Module observedLinear(const std::string& method,
                      const std::string& qparams = "torch.tensor([0.05]), torch.tensor([0])") {
  Module module("__torch__.Observed");
  module.register_parameter("weight", at::randn({4, 4}), false);
  module.register_module("_observer_0", observer(at::kQInt8, qparams));
  module.define("def " + method +
                "(self, x):\n    return torch.linear(x, self._observer_0.forward(self.weight))\n");
  return module;
}

TEST(InsertQuantDequant, ObserversBecomeAttributesAndPairs) {
  const Module prepared = observedLinear("forward");
  Warnings warnings;
  const Module result = insertQuantDequant(prepared, "forward", false, false, QuantType::Static, warnings);
  torch::jit::testing::FileCheck()
      .check("_scale_0")
      ->check("aten::quantize_per_tensor")
      ->check_next("aten::dequantize")
      ->check_not("CallMethod")
      ->run(forwardOf(result));
  EXPECT_FALSE(result.hasattr("_observer_0"));
  EXPECT_TRUE(prepared.hasattr("_observer_0"));
}

TEST(InsertQuantDequant, BadQParamsLeaveTheModuleAsItWas) {
  const Module prepared = observedLinear("forward", "torch.tensor([0.05])");
  const std::string before = forwardOf(prepared).toString();
  Warnings warnings;
  EXPECT_THROW(insertQuantDequant(prepared, "forward", true, false, QuantType::Static, warnings), Error);
  EXPECT_EQ(forwardOf(prepared).toString(), before);
}

TEST(InsertQuantDequant, OnTheDeviceQParamsComeFromCalls) {
  Warnings warnings;
  const Module result = insertQuantDequantOnDevice(observedLinear("observe_run"), "observe_run", false, false,
                                                   QuantType::Dynamic, warnings);
  torch::jit::testing::FileCheck()
      .check("calculate_qparams")
      ->check_next("prim::TupleUnpack")
      ->check("aten::quantize_per_tensor")
      ->run(*result.get_method("quantize_run").graph());
  EXPECT_TRUE(result.hasattr("_observer_0"));
}

TEST(Pipeline, QuantizesWithoutPython) {
  at::manual_seed(0);
  Module model("__torch__.Net");
  model.register_parameter("filters", at::randn({8, 3, 3, 3}), false);
  model.register_parameter("head", at::randn({4, 6}), false);
  model.define(
      "def forward(self, x):\n    return torch.linear(torch.conv2d(x, self.filters).relu(), self.head)\n");
  const at::Tensor input = at::randn({4, 3, 8, 8});
  Warnings warnings;
  Module prepared = prepareTuned(model, Mode::Auto, {}, warnings);
  prepared.forward({input});
  Module result = reloaded(convert(prepared, QuantType::Static, {}, warnings));

  EXPECT_GT(sqnr(model.forward({input}).toTensor(), result.forward({input}).toTensor()), 30);
  EXPECT_EQ(nodesOfKind(forwardOf(result), "quantized::conv2d_relu").size(), 1);
  EXPECT_EQ(nodesOfKind(forwardOf(result), "quantized::linear_dynamic").size(), 1);
  EXPECT_EQ(explain(result).at(0).precision, Precision::Static);
}

Histogram histogramOf(const at::Tensor& values) {
  return Histogram::of(values, values.min().item<double>(), values.max().item<double>());
}

TEST(Histogram, MergingEqualsSeeingAllAtOnce) {
  at::manual_seed(0);
  const at::Tensor small = at::randn({500}), large = at::randn({500}) * 40;
  Histogram merged = histogramOf(small);
  merged.merge(histogramOf(large));
  EXPECT_EQ(merged.counts, histogramOf(at::cat({small, large})).counts);
}

TEST(Histogram, ARareOutlierIsClippedIfThatLowersTheError) {
  at::manual_seed(0);
  const at::Tensor values = at::rand({1 << 22});
  values[0] = 4;
  EXPECT_LT(histogramOf(values).bestQParams().scale, 2.0 / 255);
}

TEST(Rounding, NoTwoWeightsOfARowCanSaturateASum) {
  at::manual_seed(0);
  for (const int64_t width : {2, 9, 300}) {
    const at::Tensor weight = at::randn({200, width}).pow(3);
    const at::Tensor levels = (weight / pairSafeRows(weight).scale.unsqueeze(1)).round();
    for (const at::Tensor& side : {levels, -levels}) {
      EXPECT_LE(std::get<0>(side.clamp_min(0).topk(2)).sum(1).max().item<double>(), 128);
      EXPECT_LE(side.max().item<double>(), 127);
    }
  }
}

}  // namespace
}  // namespace jitquant::testing
