// The methods of a module, as graphs that passes may change while the module stays as it was.
#pragma once

#include <set>

#include "ir/graph.h"

namespace jitquant {

struct Method {
  enum class Kind { Plain, PreHook, Hook };

  std::string name;
  std::shared_ptr<Graph> graph;
  c10::FunctionSchema schema;
  Kind kind = Kind::Plain;
  // The path of the submodule that it belongs to. In a program, its graph takes the root all the same.
  std::string owner = {};

  std::string path() const { return joinPath(owner, name); }
};

// One attribute of one module instance.
using Slot = std::pair<const c10::ivalue::Object*, std::string>;

struct Program {
  // Copies the graphs of the root's methods and hooks, then the public ones of the submodules at these paths.
  explicit Program(const Module& module, const std::vector<std::string>& callable = {});
  Program(Module module, std::vector<Method> graphs)
      : source(std::move(module)), methods(std::move(graphs)) {}

  Method& method(const std::string& name);

  Module source;
  std::vector<Method> methods;

  std::set<Slot> state;    // attributes that the methods change
  std::set<Slot> kept;     // attributes that the user may change, so they are read at each call
  std::set<Slot> late;     // attributes that passes may look at, but not replace by their value
  bool wasPorted = false;  // from a GPU or from MKL-DNN, so that the source may not run or save as it is
  std::map<std::string, std::set<std::string>> callers;  // of each method that other methods call
};

// The methods, then the hooks, of a class. Their graphs are the class's own.
std::vector<Method> methodsOf(const c10::ClassType& type);

// Adds a method or hook that runs `method.graph`, whose first input must have the module's type.
void addMethod(Module& module, const Method& method);

// Makes a method of the class run a copy of `graph`, and returns that copy. A function cannot be swapped
// for another, since its name is taken and Python may hold it.
std::shared_ptr<Graph> overwriteMethod(const c10::ClassType& type, const std::string& name, Graph& graph);

// A method that has run keeps its compiled code, whatever becomes of its graph.
void recompileMethod(const c10::ClassType& type, const std::string& name);

// The arguments and results that a graph has.
c10::FunctionSchema schemaOf(const Graph& graph);

// Whether a method's name says that it is not for callers outside its class.
bool isPrivateName(const std::string& name);

void requireMethod(const Module& module, const std::string& name);

// Calls `visit(path, submodule)` for the root and all below it. Slots that hold no module are passed over.
void forEachModule(const Module& root, const std::function<void(const std::string&, const Module&)>& visit);

// Calls `visit(path, owner, slot, value)` for each attribute of the root and all below it.
void forEachSlot(
    const Module& root,
    const std::function<void(const std::string&, const Module&, const Slot&, const IValue&)>& visit);

// The attribute's value, or None if the type declares a slot that the instance lacks.
IValue slotValue(const Module& module, size_t slot);

// The submodule that holds the attribute at a dotted path, and the attribute's name there.
std::optional<std::pair<Module, std::string>> findAttribute(const Module& root, const std::string& path);

std::optional<Module> findSubmodule(const Module& root, const std::string& path);

// The attribute that a GetAttr or SetAttr node names, if its owner is known.
std::optional<Slot> slotOf(Node* access, const Module& root);

// What a constant or an attribute holds now, whether or not it can change.
std::optional<IValue> storedValue(Value* value, const Module& root);

// The instance that a chain of GetAttr from self names now.
std::optional<Module> moduleAt(Value* value, const Module& root);

// Whether a module is used other than by reading or setting one of its attributes.
bool isUsedAsValue(Value* module);

// Runs a method without the profiling runs and fusion, which cost more than a few calls save.
IValue callOnce(const Module& module, const std::string& method, std::vector<IValue> arguments = {});

}  // namespace jitquant
