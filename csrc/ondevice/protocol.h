// The methods that a device calls, and the order that they enforce.
//
//   reset_observers_m()  ->  observe_m(x)...  ->  quantize_m(x)  ->  quantized_m(x)...
#pragma once

#include "ir/builder.h"
#include "layers/layer.h"

namespace jitquant {

class Protocol {
 public:
  // `bookkeeping` is the attribute `name` of `root`, and gets the flags.
  Protocol(Module root, Module bookkeeping, std::string name, const Method& original);

  // Each takes over a flat graph of the method.
  void addObserve(const std::shared_ptr<Graph>& graph);
  void addQuantized(const std::shared_ptr<Graph>& graph);

  void addReset(const Layers& layers);

  // `pack` builds what runs once, after the checks. `free` builds what runs after the flag is set.
  std::shared_ptr<Graph> buildQuantize(const Layers& layers, const std::function<void(Builder&)>& pack);
  void addQuantize(const std::shared_ptr<Graph>& graph, const std::function<void(Builder&)>& free);

  // The float method may lose its weights, so from then on it calls the quantized one.
  void redirectOriginal();

  Value* isQuantized(Builder& builder) const;

 private:
  std::string flag(const char* state) const { return c10::str(state, "_", original_.name); }
  Value* read(Builder& builder, const char* state) const {
    return builder.readPath(joinPath(name_, flag(state)));
  }
  void set(Builder& builder, const char* state, bool value) const {
    builder.setAttr(builder.readPath(name_), flag(state), value);
  }
  std::shared_ptr<Graph> emptyGraph(size_t arguments) const;
  void add(const char* prefix, const std::shared_ptr<Graph>& graph, const c10::FunctionSchema& schema);

  Module root_, bookkeeping_;
  std::string name_;
  Method original_;
};

}  // namespace jitquant
