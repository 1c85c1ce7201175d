#include "observe/resettable.h"

#include "analysis/state.h"
#include "ir/assemble.h"
#include "ir/builder.h"

namespace jitquant {
namespace {

// The executor would fold a plain clone of a constant, and all observers would then share one tensor.
constexpr const char* kFreshCopy = R"(
def f(old: Optional[Tensor], initial: Tensor) -> Tensor:
    assert old is not None
    return old.new_empty(initial.size(), dtype=initial.dtype).copy_(initial)
)";

}  // namespace

void addReset(Module module) {
  if (module.find_method("reset")) return;
  const auto graph = std::make_shared<Graph>();
  graph->addInput("self")->setType(module.type());
  Builder builder = Builder::atEnd(graph->block());
  const std::set<Slot> assigned = assignableSlots(module);
  forEachSlot(module, [&](const std::string& path, const Module&, const Slot& slot, const IValue& value) {
    if (!value.isTensor() && !(assigned.contains(slot) && !value.isPtrType())) return;
    Value* owner = builder.readPath(parentPath(path));
    builder.setAttr(owner, slot.second,
                    value.isTensor() ? builder.script(kFreshCopy, {builder.getAttr(owner, slot.second),
                                                                   value.toTensor().clone()})
                                     : builder.constant(value));
  });
  graph->registerOutput(builder.constant(IValue()));
  addMethod(module, {"reset", graph, schemaOf(*graph)});
}

Module weightMeasurer(const Module& owner, const Module& observer) {
  Module measurer = newModule(owner, "WeightMeasurer");
  measurer.register_module("observer", observer.deepcopy());
  addReset(measurer);
  measurer.define(R"(
def measure(self, weight: Tensor) -> Tuple[Tensor, Tensor]:
    self.reset()
    self.observer.forward(weight.detach())
    scale, zero_point = self.observer.calculate_qparams()
    return scale.flatten().float(), zero_point.flatten()
)");
  return measurer;
}

}  // namespace jitquant
