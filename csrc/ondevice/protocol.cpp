#include "ondevice/protocol.h"

#include "ir/execution.h"
#include "observe/resettable.h"
#include "quant/calibration.h"

namespace jitquant {
namespace {

Builder atStart(Graph& graph) {
  return Builder::after(graph.param_node());
}

void require(Builder& builder, Value* condition, const std::string& message) {
  builder.when(builder.call("aten::__not__", {condition}, c10::BoolType::get()),
               [&](Builder& arm) { arm.raise(message); });
}

std::set<int64_t> probesOf(const Layers& layers) {
  std::set<int64_t> probes;
  for (const Layer& layer : layers) probes.insert(layer.probes.begin(), layer.probes.end());
  return probes;
}

}  // namespace

Protocol::Protocol(Module root, Module bookkeeping, std::string name, const Method& original)
    : root_(std::move(root)),
      bookkeeping_(std::move(bookkeeping)),
      name_(std::move(name)),
      original_(original) {
  for (const char* prefix : {"reset_observers_", "observe_", "quantize_", "quantized_"}) {
    if (root_.find_method(prefix + original.name)) {
      fail("method '", original.name, "' is already prepared for the device: the module has a method '",
           prefix, original.name, "'");
    }
  }
  for (const char* state : {"observed", "quantized"})
    bookkeeping_.register_attribute(flag(state), c10::BoolType::get(), false);
}

Value* Protocol::isQuantized(Builder& builder) const {
  return read(builder, "quantized");
}

std::shared_ptr<Graph> Protocol::emptyGraph(size_t arguments) const {
  auto graph = std::make_shared<Graph>();
  for (size_t i = 0; i < arguments; ++i) {
    const c10::Argument& argument = original_.schema.arguments()[i];
    graph->addInput(argument.name())->setType(argument.type());
  }
  return graph;
}

void Protocol::add(const char* prefix, const std::shared_ptr<Graph>& graph,
                   const c10::FunctionSchema& schema) {
  inlineAll(*graph);
  addMethod(root_, {prefix + original_.name, graph, schema});
}

void Protocol::addObserve(const std::shared_ptr<Graph>& graph) {
  Builder start = atStart(*graph);
  start.when(isQuantized(start), [&](Builder& arm) {
    arm.raise(c10::str(original_.name,
                       " is already quantized, so there is nothing to observe: call quantized_",
                       original_.name));
  });
  Builder end = Builder::atEnd(graph->block());
  set(end, "observed", true);
  add("observe_", graph, original_.schema);
}

void Protocol::addQuantized(const std::shared_ptr<Graph>& graph) {
  Builder start = atStart(*graph);
  require(start, isQuantized(start),
          c10::str(original_.name, " is not quantized yet: call observe_", original_.name,
                   " and then quantize_", original_.name, " first"));
  add("quantized_", graph, original_.schema);
}

void Protocol::addReset(const Layers& layers) {
  const auto graph = emptyGraph(1);
  Builder builder = Builder::atEnd(graph->block());
  for (int64_t probe : probesOf(layers)) {
    jitquant::addReset(bookkeeping_.attr(probeName(probe)).toModule());
    builder.callMethod(builder.readPath(joinPath(name_, probeName(probe))), "reset", {});
  }
  set(builder, "observed", false);
  graph->registerOutput(builder.constant(IValue()));
  add("reset_observers_", graph, schemaOf(*graph));
}

std::shared_ptr<Graph> Protocol::buildQuantize(const Layers& layers,
                                               const std::function<void(Builder&)>& pack) {
  const auto graph = emptyGraph(original_.schema.arguments().size());
  Builder builder = Builder::atEnd(graph->block());
  builder.when(
      builder.call("aten::__not__", {isQuantized(builder)}, c10::BoolType::get()), [&](Builder& once) {
        const std::string advice =
            c10::str("call observe_", original_.name, " on typical inputs before quantize_", original_.name);
        require(once, read(once, "observed"), "nothing has been observed: " + advice);
        for (int64_t probe : probesOf(layers)) {
          require(once, once.readPath(c10::str(name_, ".", probeName(probe), ".saw_floats")),
                  "no finite values have been observed: " + advice);
        }
        pack(once);
        set(once, "quantized", true);
      });
  return graph;
}

void Protocol::addQuantize(const std::shared_ptr<Graph>& graph, const std::function<void(Builder&)>& free) {
  Builder builder = Builder::atEnd(graph->block());
  free(builder);
  graph->registerOutput(builder.constant(IValue()));
  add("quantize_", graph, original_.schema.cloneWithReturns({c10::Argument("", c10::NoneType::get())}));
}

void Protocol::redirectOriginal() {
  // Methods that call it stay as they are, and keep the weights that they need.
  for (const Method& caller : methodsOf(*root_.type())) {
    for (Node* call : allNodes(*caller.graph)) {
      if (call->kind() != prim::CallMethod || call->input(0) != caller.graph->inputs()[0] ||
          call->s(attr::name) != original_.name)
        continue;
      call->output()->replaceAllUsesWith(
          Builder::before(call).inlined(*original_.graph, call->inputs().vec()));
      call->destroy();
    }
  }
  const auto graph = emptyGraph(original_.schema.arguments().size());
  const auto arguments = graph->inputs().slice(1);
  Builder builder = Builder::atEnd(graph->block());
  Value* result = builder.select(
      isQuantized(builder),
      [&](Builder& arm) {
        return arm.callMethod(graph->inputs()[0], "quantized_" + original_.name,
                              {arguments.begin(), arguments.end()});
      },
      [&](Builder& arm) { return arm.inlined(*original_.graph, graph->inputs().vec()); });
  graph->registerOutput(result);
  overwriteMethod(*root_.type(), original_.name, *graph);
}

}  // namespace jitquant
